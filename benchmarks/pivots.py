"""The four pivot rules on one fixed set of failed episodes, and on episodes with a planted mistake.

A failed episode is retried once under each rule and seed. A causal model's retry has its reflection as guidance under
every rule, and the reflection's tokens count. A planted episode is the expert's up to a random turn; from there it is
lost for four random turns, or slips once and is the expert's again for three.
"""

import argparse
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import get_args

import numpy as np

import unstuck
from unstuck.agent.decision import Decision
from unstuck.agent.episodes import EXPERT_POLICY, Episode, Script, play
from unstuck.agent.settings import Pivot
from unstuck.evaluation.players import retrier_for
from unstuck.seeds import derive_seed
from unstuck.training.coach import slip

SEEDS = (0, 1, 2)


def planted(env, tasks, wrong_turns):
    """Each episode with the turn of its first wrong step."""
    found = []
    for right in play(env, EXPERT_POLICY, [Episode(task, 0) for task in tasks], env.step_limit, 64):
        rng = Random(right.task.id)
        first = rng.randrange(len(right.decisions))

        def act(own, situation, rng=rng, first=first):
            decision = EXPERT_POLICY.act(own, situation)
            if first <= len(situation.history) < first + wrong_turns:
                return Decision(slip([action for action in situation.actions if action != decision.action], rng))
            return decision

        (episode,) = play(env, Script(act), [Episode(right.task, 0)], first + 4, 1)
        found += [(episode, first)] * (episode.end != "success")
    return found


def interval(values):
    """The mean with its 95% interval, from resampling episodes."""
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(1)
    return "{:.2f} [{:.2f}, {:.2f}]".format(fmean(values), *np.quantile(means, [0.025, 0.975]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="ALFWorld's folder; without it, household")
    parser.add_argument("--split", default="valid_seen")
    parser.add_argument("--model", default="starter-causal")
    args = parser.parse_args()
    env = unstuck.make_env("alfworld" if args.data else "household", data=args.data, protocol="r3l")
    tasks = list(env.tasks(args.split if args.data else "train")[:200])
    agent = unstuck.Agent(args.model, "sample", temperature=1.0)
    causal = agent.model.network.traits.causal

    def played(episodes):
        return list(play(env, agent.decide_all, episodes, env.step_limit, 256))

    bases = played(Episode(task, seed) for task in tasks for seed in SEEDS)
    failed = sorted((one for one in bases if one.end != "success"), key=lambda one: (one.task.id, one.seed))
    mistakes = {"lost": planted(env, tasks, 4), "slip": planted(env, tasks, 1)}
    print(f"{len(failed)} failed episodes; planted: {[len(own) for own in mistakes.values()]}")
    for rule in get_args(Pivot)[not causal :]:
        retrier, won, tokens = retrier_for(agent, rule), [], 0
        for seed in SEEDS:
            plans = retrier.plan([replace(one, seed=derive_seed(one.seed, seed)) for one in failed], must_fail=True)
            played(plan.retry for plan in plans)
            won.append([plan.retry.end == "success" for plan in plans])
            for review, retry, _ in plans:
                tokens += sum(len(one.reply) for one in [*retry.decisions[retry.own_turn :], *[review] * causal])
        print(
            f"{rule}: success {interval(np.mean(won, 0))}, {1000 * np.sum(won) / tokens:.1f} per 1,000 tokens", end=""
        )
        for name, own in mistakes.items():
            plans = retrier.plan([episode for episode, _ in own], must_fail=True)
            distances = [abs(plan.retry.own_turn - first) for plan, (_, first) in zip(plans, own, strict=True)]
            print(f"; distance, {name} {interval(distances)}", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
