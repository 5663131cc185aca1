"""ScienceWorld's steps beside the model's work, against taking turns with it. The model has one thread."""

from contextlib import closing
from statistics import median

import torch

import unstuck
from benchmarks import hardware, seconds
from unstuck.agent.episodes import Episode, play


def main():
    torch.set_num_threads(1)
    agent, times = unstuck.Agent("starter-causal", "one-pass", turns=2), {False: [], True: []}
    with closing(unstuck.make_env("scienceworld")) as env:
        tasks = env.tasks("agentboard")[:8]

        def run():
            agent.model.engine.forget()
            return list(play(env, agent.decide_all, [Episode(task, 0) for task in tasks], 30, 4))

        for _ in range(4):  # the first round starts and warms the JVMs
            for env.remote, own in times.items():
                own.append(seconds(run))
    in_turn, beside = (median(own[1:]) for own in times.values())
    print(f"{hardware()}\nin turn {in_turn:.1f} s, beside {beside:.1f} s, {in_turn / beside:.2f}x")


if __name__ == "__main__":
    main()
