"""Trains on `household` and ALFWorld's `valid_train` together, watched on `valid_seen`.

With --final, the starting and the trained model then play `valid_unseen`. Further words of the form key=value are
settings of `unstuck.train`.
"""

import argparse
from pathlib import Path
from time import perf_counter

import unstuck
from benchmarks import hardware
from unstuck.envs.alfworld.files import AlfWorld


class Mixed(AlfWorld):
    """One training task in eight is a real game. The 200 real ones alone would be learnt by heart."""

    def __init__(self, data):
        super().__init__("r3l", None, data and Path(data))
        self.training_split, self.household = "mixed", unstuck.make_env("household", protocol="r3l")

    def tasks(self, split):
        if split != "mixed":
            return super().tasks(split)
        return super().tasks("valid_train") * 20 + list(self.household.tasks("train")[:28_000])

    def load(self, task):
        return super().load(task) if task.source else self.household.load(task)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="ALFWorld's folder")
    parser.add_argument("--model", default="starter-causal")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--final", action="store_true")
    parser.add_argument("settings", nargs="*")
    args = parser.parse_args()
    env, started = Mixed(args.data), perf_counter()
    summary = unstuck.train(args.model, env, out=args.out, **dict(word.split("=") for word in args.settings))
    print(f"{hardware()}; {perf_counter() - started:.0f} s\n{summary}")
    for name, model in {"before": args.model, "after": args.out}.items() if args.final else ():
        (result,) = unstuck.evaluate(model, env, split="valid_unseen", out=args.out / name)["results"]
        print(f"valid_unseen {name}: {100 * result['success_rate']:.1f}%")


if __name__ == "__main__":
    main()
