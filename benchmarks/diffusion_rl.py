"""starter-diffusion before and after recipes/diffusion-rl.toml, with and without its penalty on repeats.

Each model plays ALFWorld's `valid_unseen` with one seed, and the starter with all three. The diagnostic tests every
model on the states in which the starter repeated itself. Finished runs in --out are kept.
"""

import argparse
import tomllib
from pathlib import Path

import unstuck
from benchmarks import hardware, interval

RECIPE = Path(__file__).parents[1] / "recipes/diffusion-rl.toml"
ARMS = {"RL with the penalty": {}, "RL": {"repeat_penalty": 0}}
SEEDS = {0: 12, 1: 22, 2: 32}  # for training, and for playing


def measure(model, seed, data, out, states):
    played = unstuck.evaluate(model, "alfworld", data=data, select="sample,reverse", seeds=seed, out=out / "played")
    (found,) = unstuck.diagnose(states, model=str(model), states=100, out=out / "diagnosis")["models"]
    rates = [100 * result[rate] for result in played["results"] for rate in ("success_rate", "retry_rate")]
    return [*rates, found["sigma"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="ALFWorld's folder")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    recipe, states = tomllib.loads(RECIPE.read_text("utf-8")), args.out / "before/0/played"
    print(hardware(), "\n| | sample: success | retry | reverse: success | retry | sigma |")
    for arm in ["before", *ARMS]:
        rows = []
        for seed, playing in SEEDS.items():
            out, model = args.out / arm / str(seed), recipe["model"]
            if arm in ARMS:
                model = unstuck.train(**recipe | ARMS[arm], seed=seed, out=out / "trained")["folder"]
            rows.append(measure(model, playing, args.data, out, states))
        *rates, sigma = zip(*rows, strict=True)
        print(f"| {arm} | {' | '.join(map(interval, rates))} | {interval(sigma, digits=2)} |", flush=True)


if __name__ == "__main__":
    main()
