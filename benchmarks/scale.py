"""Every command on each environment, and the other public functions, at a usual size and at ten times that.

A command is timed from start to exit, with its peak memory; its function is timed in this process, which has made its
imports. Each environment gets a causal model of its own from the larger `sft`, which `eval` and `train` then use.
"""

import argparse
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import unstuck
from benchmarks import hardware, seconds
from benchmarks.environments import OWN

SIZES = (1, 10)
FUNCTIONS = {"eval": "evaluate", "train": "train", "sft": "sft", "diagnose": "diagnose", "report": "report"}


# A child counts its parent's memory as its own, so a small process stands between.
STOPWATCH = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"{time.perf_counter() - started:.1f} s, {peak / 1e3:,.0f} MB", end="")
"""


def command(name, *words, typed="", **settings):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    whole = [sys.executable, "-c", STOPWATCH, sys.executable, "-m", "unstuck", name, *map(str, words), *flags]
    return subprocess.run(whole, input=typed, stdout=subprocess.PIPE, text=True, check=True).stdout


def row(title, name, folder, job):
    """`job` gives the arguments and the settings at a size."""
    cells = []
    for size in SIZES:
        words, settings = job(size)
        cells.append(command(name, *words, **settings, out=folder / f"{name}-{size}"))
    words, settings = job(1)
    function = getattr(unstuck, FUNCTIONS[name])
    words = [words] if name == "report" else words
    alone = seconds(lambda: function(*words, **settings, out=folder / f"{name}-function"))
    print(f"| {title} | `{name}` | {alone:.1f} s | {' | '.join(cells)} |", flush=True)


def commands(name, data, folder):
    title, world = name.rpartition(":")[2], {"env": name} | ({"data": data} if data else {})
    with closing(unstuck.make_env(name, data=data)) as env:
        count = len(env.tasks(env.default_split))

    def episodes(number):
        return {"limit": min(number, count), "seeds": ",".join(map(str, range(-(-number // count))))}

    row(title, "sft", folder, lambda size: ((), world | {"kind": "causal", "layers": 2, "steps": 4 * size, "batch": 2}))
    played = world | {"model": folder / "sft-10", "max_steps": 10}
    row(title, "eval", folder, lambda size: ((), played | episodes(10 * size)))
    row(title, "train", folder, lambda size: ((), played | {"steps": 1, "tasks": size, "eval_tasks": size}))
    typed = (command("play", typed="look\n/undo\n" * 30 * size, **world) for size in SIZES)
    print(f"| {title} | `play` | | {' | '.join(typed)} |", flush=True)


def analyses(folder):
    """Neither depends on the environment."""
    for size in SIZES:
        unstuck.evaluate("starter-causal", select="one-pass", limit=20 * size, out=folder / str(size))
    row("household", "report", folder, lambda size: ([folder / str(size)], {}))
    row("household", "diagnose", folder, lambda size: ([folder / "10"], {"states": 10 * size}))


def functions():
    rng, env = Random(0), unstuck.make_env("household")
    task = env.tasks("test")[0]
    env.reset(task)
    history = [(action := rng.choice(env.actions()), env.step(action).observation) for _ in range(100)]
    actions = env.actions()
    jobs = {"count_retries, 100,000 actions": lambda size: unstuck.count_retries(actions[:4] * 25_000 * size)}
    rewards = [rng.random() for _ in range(10_000)]
    jobs["advantages, 1,000 rewards"] = lambda size: unstuck.advantages(rewards[: 1000 * size])
    for name in ("starter-diffusion", "starter-causal"):
        print(f"| `load_model`, {name} | {1e3 * seconds(lambda name=name: unstuck.load_model(name), 3):.0f} ms | |")
        agent = unstuck.Agent(name, "reverse")
        jobs[f"Agent.decide, {name}, 10 turns"] = lambda size, agent=agent: agent.decide(
            f"{task.goal} {rng.random()}", history[: 10 * size], actions
        )
    for title, job in jobs.items():
        cells = (f"{1e3 * seconds(lambda size=size, job=job: job(size), 5):.0f} ms" for size in SIZES)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="functions, analyses, NAME or NAME=DATA")
    args = parser.parse_args()
    print(hardware())
    unstuck.Agent("starter-causal").decide("make the imports")
    for word in args.parts or ["functions", "analyses", "household", "babyai", "countdown", "own"]:
        name, _, data = word.partition("=")
        with TemporaryDirectory() as folder:
            if name == "functions":
                functions()
            elif name == "analyses":
                analyses(Path(folder))
            else:
                commands(OWN if name == "own" else name, data or None, Path(folder))


if __name__ == "__main__":
    main()
