"""How far each way of estimating φ moves the policy.

Policy error is the mean total-variation distance between softmax(L·φ) from an estimator and from the reference:
192 masks, shared by the candidates, with a full pass each. States come from the expert's play with slips.
"""

import argparse
from dataclasses import replace
from itertools import count, islice
from random import Random

import numpy as np
import torch

import unstuck
from benchmarks import hardware
from unstuck.agent.selection import policy
from unstuck.agent.speaker import Question
from unstuck.envs.base import Briefing
from unstuck.models.scorer import MASKS, draw_masks, score
from unstuck.training.coach import Coach
from unstuck.training.demonstrations import Demonstrations


def states(agent, env, split):
    """A trained agent's own distinct proposals; for another model, the expert's action and 1 to 4 other valid ones."""
    rng, data = Random(0), Demonstrations(Coach([env], env.tasks(split), slips=0.15), goal_share=0, decoys=0)
    proposer = unstuck.Agent(agent.model, "uniform")
    for number in count():
        situation, advice = rng.choice(list(islice(data.moments(number), 8)))
        if agent.model.agent_defaults:
            candidates = proposer.decide_all([situation], [number])[0].candidates[:5]
        else:
            others = [action for action in situation.actions if action != advice.action]
            candidates = [advice.action, *rng.sample(others, 1 + number % 4)]
            # Without the rules, the example and the list of actions, the reference costs a fifth as much.
            situation = replace(situation, briefing=Briefing(), actions=())
        if len(candidates) > 1:
            yield situation, candidates


def plain_masks(length, count, seed):
    """LLaDA's: evenly spread sizes, and tokens drawn independently for each."""
    return np.random.default_rng(seed).permuted(draw_masks(length, count, seed), axis=1)


def estimate(network, queries, masks, seed, exact, shared=True):
    length = queries[0].masks.shape[1]
    tables = [draw_masks(length, masks, seed) if shared else plain_masks(length, masks, seed + i) for i in range(5)]
    queries = [replace(query, masks=table) for query, table in zip(queries, tables, strict=False)]
    phi = [result.phi for result in score(network, queries, exact)]
    return np.array(policy("reverse", [1] * len(phi), phi, length))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter-diffusion")
    parser.add_argument("--data", help="ALFWorld's folder; without it, household")
    parser.add_argument("--states", type=int, default=100)
    args = parser.parse_args()
    env, split = (
        (unstuck.make_env("alfworld", data=args.data), "valid_seen") if args.data else (unstuck.make_env(), "train")
    )
    agent = unstuck.Agent(args.model)
    network, errors, lengths = agent.model.network, {}, []
    print(f"{args.model}, {network.module.dtype}; {hardware()}")
    for number, (situation, candidates) in enumerate(islice(states(agent, env, split), args.states)):
        queries, seed = agent.speaker.queries(Question(situation, candidates, 0), "goal"), 100 * number
        lengths.append(len(queries[0].ids))
        reference = estimate(network, queries, 192, seed, exact=True)
        policies = {
            "no scoring": np.full(len(candidates), 1 / len(candidates)),
            "Algorithm 1: 64 masks anew for each candidate": estimate(
                network, queries, 64, seed + 10, True, shared=False
            ),
        } | {
            f"cached, {masks} shared masks" + " (default)" * (masks == MASKS): estimate(
                network, queries, masks, seed + 20, False
            )
            for masks in (8, 16, 32, 64)
        }
        for name, probabilities in policies.items():
            errors.setdefault(name, []).append(np.abs(probabilities - reference).sum() / 2)
        print(f"state {number + 1}:", *(f"{own[-1]:.3f}" for own in errors.values()), flush=True)
    print(f"{len(lengths)} states of {np.mean(lengths):.0f} tokens on average; mean ± standard error")
    for name, own in errors.items():
        print(f"  {name:48}{np.mean(own):.3f} ± {np.std(own) / len(own) ** 0.5:.3f}")


if __name__ == "__main__":
    main()
