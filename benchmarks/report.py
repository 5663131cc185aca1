"""Building and opening the report of a large evaluation. It needs Linux, Chromium and 2 GB of temporary space.

The run is made up, and larger than a real one of as many episodes: each lasts all 30 turns, and each turn has 20
proposals with thoughts, 30 valid actions and up to 8 scored candidates. Text is random words, which compress worse
than a simulator's.
"""

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks import hardware
from tests.analysis.made import chromium, episode, evaluation, turn

# A child's ru_maxrss starts from its parent's, and VmHWM does not.
BUILD = """
import re, sys
from pathlib import Path
from unstuck.analysis.report import report
report(sys.argv[1], sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def episodes(count):
    rng = Random(0)
    words = ["".join(rng.choices(ascii_lowercase, k=rng.randint(2, 9))) for _ in range(400)]

    def text(length):
        return " ".join(rng.choices(words, k=length))

    for number in range(count):
        actions, turns = [text(4) for _ in range(45)], []
        for i in range(30):
            valid, thought = rng.sample(actions, 30), text(18)
            matches = rng.choices(valid[:8], k=20)
            if turns and rng.random() < 0.3:
                matches[0] = turns[-1]["action"]
            votes = Counter(matches)
            weights = [rng.random() for _ in votes]
            weighed = {"candidates": list(votes), "votes": list(votes.values()), "scores": [-w for w in weights]}
            weighed["probabilities"] = [w / sum(weights) for w in weights]
            proposed = {"proposals": [f"Thought: {thought}\nAction: {one}" for one in matches], "matches": matches}
            seen = {"thought": thought, "valid_actions": valid, "progress": i // 10 / 4}
            turns.append(turn(matches[0], text(25), **weighed, **proposed, **seen))
        played = {"select": ("one-pass", "reverse")[number % 2], "seed": (12, 22)[number // 2 % 2]}
        yield episode(f"task/{number // 4}", turns, rng.random() < 0.3, kind=f"type {number // 4 % 6}", **played)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    count = parser.parse_args().episodes
    with TemporaryDirectory() as scratch:
        run, out = evaluation(Path(scratch, "run"), episodes(count)), Path(scratch, "report.html")
        print(f"{hardware()}; {count:,} episodes, a log of {(run / 'episodes.jsonl').stat().st_size / 1e6:,.0f} MB")
        started = perf_counter()
        peak = 1024 * int(subprocess.check_output([sys.executable, "-c", BUILD, run, out]))
        print(f"build: {perf_counter() - started:.1f} s, {peak / 1e6:.0f} MB of memory")
        print(f"file: {out.stat().st_size / 1e6:.0f} MB")

        with chromium() as browser:
            page = browser.new_page()
            page.set_default_timeout(120_000)
            started = perf_counter()
            page.goto(out.as_uri(), wait_until="commit")
            page.click("nav >> text=Episodes")
            page.wait_for_selector("#list button")
            print(f"from opening, to the list of episodes after a click: {perf_counter() - started:.2f} s")
            page.wait_for_selector(".turn")
            print(f"from opening, to an episode's turns: {perf_counter() - started:.2f} s")
            for name, act, found in (
                ("filter", lambda: page.select_option("[data-key=select]", "reverse"), count // 2),
                ("unfilter", lambda: page.select_option("[data-key=select]", index=0), count),
                ("search of all text", lambda: page.fill("#search", "no such words"), 0),
            ):
                started = perf_counter()
                act()
                page.wait_for_selector(f"#count:text-is('{found:,} episodes')")
                print(f"{name}: {perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
