"""Loading and stepping ALFWorld games, beside the stock engine (`make oracle` installs it).

Both sides load each game from its file and reset it, then play the same random actions. A step includes the list of
valid actions and the test for a win. The stock engine keeps one instance, which is its fastest use.
"""

import argparse
from functools import partial
from random import Random
from statistics import fmean

import unstuck
from benchmarks import hardware, seconds
from tests.stock import StockEngine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="ALFWorld's folder")
    parser.add_argument("--games", type=int, default=20)
    args = parser.parse_args()
    env, stock, rng = unstuck.make_env("alfworld", data=args.data, protocol="native"), StockEngine(), Random(0)
    times = {"load": ([], []), "step": ([], [])}

    def play(step, actions):
        for action in actions:
            step(action)

    for task in env.tasks("valid_unseen")[: args.games]:
        times["load"][0].append(seconds(partial(stock.reset, task.source)))
        times["load"][1].append(seconds(partial(env.reset, task)))
        start, actions = env.snapshot(), []
        for _ in range(30):
            actions.append(rng.choice(env.actions()))
            env.step(actions[-1])
        env.restore(start)
        times["step"][0].append(seconds(partial(play, stock.step, actions)) / 30)
        times["step"][1].append(seconds(partial(play, lambda action: (env.step(action), env.actions()), actions)) / 30)
    print(f"{hardware()}; means over {args.games} games")
    for name, (theirs, ours) in times.items():
        slow, fast = 1e3 * fmean(theirs), 1e3 * fmean(ours)
        print(f"{name}: stock {slow:.1f} ms, unstuck {fast:.3f} ms, {slow / fast:.0f}x")


if __name__ == "__main__":
    main()
