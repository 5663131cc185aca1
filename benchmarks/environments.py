"""Steps a second, restore time and memory of each environment, beside its bare simulator.

Both sides play the expert's actions under the native protocol, after a round to warm up, in turns and in one process.
Our step includes what the episode loop asks at each turn: the actions to show, and a snapshot. A restore goes to the
middle of an episode, on a clone, and includes the next step. Memory is that of a fresh process and its children after
it has played the same tasks.
"""

import argparse
import multiprocessing
from contextlib import closing
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil

import unstuck
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play

BARE = ("scienceworld", "babyai", "jericho", "math")
OWN = f"{Path(__file__).parents[1] / 'examples/guess.py'}:Guess"


def scripts(env, count):
    tasks = env.tasks(env.default_split)
    tasks = [tasks[i] for i in range(0, len(tasks), max(len(tasks) // count, 1))][:count]
    episodes = play(env, EXPERT_POLICY, [Episode(task, 0) for task in tasks], 30, 1)
    return [(one.task, [decision.action for decision in one.decisions]) for one in episodes]


def spoilt(played, number):
    """For math. A right answer would be told at a glance, and a repeated one from sympy's caches."""
    return [(task, [f"${answer} + {number + 1}$" for answer in answers]) for task, answers in played]


class Wrapped:
    def __init__(self, env):
        self.env, self.reset, self.close = env, env.reset, env.close

    def step(self, action):
        if not self.env.step(action).terminated:
            self.env.choices()
            self.env.snapshot()


def side(name, data, bare):
    if bare:
        return import_module(f"benchmarks.bare.{name}").Bare(data)
    return Wrapped(unstuck.make_env(name, data=data, protocol="native"))


def seconds_per_step(player, played):
    total = 0.0
    for task, actions in played:
        player.reset(task)
        started = perf_counter()
        for action in actions:
            player.step(action)
        total += perf_counter() - started
    return total / sum(len(actions) for _, actions in played)


def restore_seconds(env, played):
    times = []
    with closing(env.clone()) as other:
        for task, actions in played * 2:
            env.reset(task)
            for action in actions[: len(actions) // 2]:
                env.step(action)
            saved, started = env.snapshot(), perf_counter()
            other.restore(saved)
            other.step(actions[len(actions) // 2])
            times.append(perf_counter() - started)
    return median(times[len(played) :])


def resident(name, data, bare, played):
    with closing(side(name, data, bare)) as player:
        seconds_per_step(player, played)
        return sum(one.memory_info().rss for one in [psutil.Process(), *psutil.Process().children(recursive=True)])


def measure(name, data, count, rounds):
    kinds = (False, True) if name in BARE else (False,)
    players = [side(name, data, bare) for bare in kinds]
    played = scripts(players[0].env, count)
    plays = [spoilt(played, number) if name == "math" else played for number in range(rounds + 1)]
    times = [[seconds_per_step(player, own) for player in players] for own in plays][1:]
    played = plays[0]
    ours, *theirs = map(median, zip(*times, strict=True))
    restore = restore_seconds(players[0].env, played)
    for player in players:
        player.close()
    memory = []
    for bare in kinds:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            memory.append(f"{pool.apply(resident, (name, data, bare, played)) / 1e6:.0f}")
    beside = f" (bare {1 / theirs[0]:,.0f}; {ours / theirs[0]:.2f}x its time)" if theirs else ""
    title = name.rpartition(":")[2]
    print(
        f"{title}: {1 / ours:,.0f} steps/s{beside}; restore {1e3 * restore:.3g} ms; {' and '.join(memory)} MB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["household", "scienceworld", "babyai", "countdown", OWN])
    parser.add_argument("--tasks", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for word in args.envs:  # NAME or NAME=DATA
        name, _, data = word.partition("=")
        measure(OWN if name == "own" else name, Path(data) if data else None, args.tasks, args.rounds)


if __name__ == "__main__":
    main()
