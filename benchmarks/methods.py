"""R3L, its ablations, its pivot rules, GRPO and RAFT, each from starter-causal and with the same generated tokens.

Finished runs in --out are kept, so the command can be stopped and repeated. It prints a table, and draws the curves
into methods.svg there. Intervals are Student's, over training seeds.
"""

import argparse
from itertools import chain
from pathlib import Path

import numpy as np

import unstuck
from benchmarks import hardware, interval
from benchmarks.learning import Mixed
from unstuck.analysis import style
from unstuck.runs.folder import read_log

ARMS = {
    "r3l": {},
    "no reflection": {"reflect": False},
    "no credit": {"credit": False},
    "no amplification": {"positive": False},
    "grpo": {"method": "grpo"},
    "raft": {"method": "raft"},
    "pivot evidence": {"pivot": "evidence"},
    "pivot random": {"pivot": "random"},
    "pivot start": {"pivot": "start"},
}
PANELS = {
    "Methods": ["grpo", "r3l", "raft"],
    "Ablations": ["r3l", "no reflection", "no credit", "no amplification"],
    "Pivots": ["r3l", "pivot evidence", "pivot random", "pivot start"],
}
SEEDS = (0, 1, 2)
SPLITS = ("valid_seen", "valid_unseen")


def success(model, env, out):
    """Percent, on each split."""
    found = (unstuck.evaluate(model, env, split=split, out=out / split)["results"][0] for split in SPLITS)
    return [100 * result["success_rate"] for result in found]


def run(env, out, tokens, **settings):
    unstuck.train(env=env, out=out, tokens=tokens, steps=10_000, eval_every=15, **settings)
    steps, watched = list(read_log(out / "metrics.jsonl")), list(read_log(out / "evaluations.jsonl"))
    spent = np.cumsum([0, *(line["tokens_generated"] for line in steps)])
    points = spent[[line["step"] for line in watched]], [100 * line["success_rate"] for line in watched]
    improved = [line["improvement_rate"] for line in steps if line["improvement_rate"] is not None]
    return {
        "success": success(out, env, out),
        "curve": np.interp(np.linspace(0, tokens, 7), *points),
        "improved": 100 * np.mean(improved) if improved else None,
        "computed": sum(line["tokens_computed"] for line in steps) / 1e6,
    }


def draw(runs, tokens):
    colours = {arm: style.colour(i) for i, arm in enumerate(dict.fromkeys(chain(*PANELS.values())))}
    with style.styled():
        figure, axes = style.panels(len(PANELS), height=3.4, sharey=True)
        for ax, (title, arms) in zip(axes, PANELS.items(), strict=True):
            for arm in arms:
                curves = np.array([one["curve"] for one in runs[arm]])
                x = np.linspace(0, tokens / 1e3, curves.shape[1])
                ax.plot(x, curves.mean(0), color=colours[arm], label=arm)
                ax.fill_between(x, curves.min(0), curves.max(0), color=colours[arm], alpha=0.12, linewidth=0)
            ax.set(title=title, xlabel="Thousands of generated tokens")
            ax.legend(loc="lower right")
        axes[0].set_ylabel("Success on valid_seen, %")
        return style.render(figure, "svg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="ALFWorld's folder")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=400_000)
    args = parser.parse_args()
    env = Mixed(args.data)
    print(hardware(), "\nBefore:", *(f"{rate:.1f}" for rate in success("starter-causal", env, args.out / "before")))
    runs = {}
    for arm, settings in ARMS.items():
        runs[arm] = own = [run(env, args.out / arm / str(seed), args.tokens, seed=seed, **settings) for seed in SEEDS]
        seen, unseen = np.transpose([one["success"] for one in own])
        gap = "" if arm == "r3l" else interval(seen - [one["success"][0] for one in runs["r3l"]], sign=True)
        improved = "" if own[0]["improved"] is None else f"{np.mean([one['improved'] for one in own]):.0f}"
        computed = f"{np.mean([one['computed'] for one in own]):.1f}"
        print(f"| {arm} | {interval(seen)} | {gap} | {interval(unseen)} | {improved} | {computed} |", flush=True)
    (args.out / "methods.svg").write_bytes(draw(runs, args.tokens))


if __name__ == "__main__":
    main()
