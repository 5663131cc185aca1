"""What a training step leaves in the run folder. Each rank gives its own groups, and gets the whole step's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from unstuck.evaluation.metrics import mean
from unstuck.evaluation.records import episode_record
from unstuck.runs.folder import Record
from unstuck.runs.ranks import ALONE, Ranks
from unstuck.training.credit import Credit
from unstuck.training.explore import Group

_MEANS = ("reward", "success_rate", "mean_steps", "retry_trigger_rate", "improvement_rate")


def rollout_metrics(groups: Sequence[Group], ranks: Ranks = ALONE) -> Record:
    """Rewards are the bases': what the policy reaches with no help."""
    facts = ranks.collect([_facts(group) for group in groups])
    values = {name: [value for own in facts for value in own[name]] for name in facts[0]}
    ends, pivots, surprise, sampled = map(values.pop, ("ends", "pivots", "surprise", "sampled"))
    metrics: Record = {name: (mean if name in _MEANS else sum)(own) for name, own in values.items()}
    entropy = sum(surprise) / sum(sampled) if sum(sampled) else None
    return metrics | {"ends": dict(Counter(ends)), "entropy": entropy, "pivots": pivots}


def _facts(group: Group) -> dict[str, list[Any]]:
    attempts = [attempt for attempt in group if attempt.base.error is None]
    retried = [attempt for attempt in attempts if attempt.pivot is not None]
    reviews = [attempt.review for attempt in attempts if attempt.review]
    verdicts = [(a.review.reflection, a.base.reward >= 1) for a in attempts if a.review and a.review.reflection]
    episodes = [episode for attempt in group for episode in attempt.episodes]
    decisions = [decision for episode in episodes for decision in episode.decisions[episode.own_turn :]]
    log_probs = [p for attempt in attempts for decision in attempt.base.decisions for p in decision.log_probs]
    return {
        "reward": [attempt.base.reward for attempt in attempts],
        "success_rate": [attempt.base.end == "success" for attempt in attempts],
        "episodes": [len(episodes)],
        "errors": [episode.error is not None for episode in episodes],
        "ends": [attempt.base.reason or attempt.base.end for attempt in attempts],
        "mean_steps": [len(attempt.base.decisions) for attempt in attempts],
        "surprise": [-sum(log_probs)],
        "sampled": [len(log_probs)],
        "reviews": [len(reviews)],
        "valid_reflections": [len(verdicts)],
        "missed_failures": [not won and not reflection.asks_for_retry for reflection, won in verdicts],
        "retried_successes": [attempt.base.reward >= 1 for attempt in retried],
        "retry_trigger_rate": [attempt.retry is not None for attempt in attempts],
        "improvement_rate": [attempt.improved for attempt in retried],
        "diverged": [episode.diverged for episode in episodes],
        "pivots": [attempt.pivot for attempt in retried],
        "tokens_generated": [*(len(one.reply) for one in decisions), *(len(one.reply) for one in reviews)],
        "tokens_computed": [
            *(one.cost.proposal_tokens for one in decisions),
            *(one.tokens for one in reviews),
            *(attempt.evidence_tokens for attempt in attempts),
        ],
    }


def episode_lines(step: int, groups: Sequence[Group], credit: Credit, ranks: Ranks) -> list[Record]:
    """The step's first group, and every episode that crashed. All groups would be gigabytes."""
    own = [list(_lines(step, ranks.place(i), group, credit)) for i, group in enumerate(groups)]
    return [line for lines in ranks.collect(own) for line in lines]


def _lines(step: int, slot: int, group: Group, credit: Credit) -> Iterator[Record]:
    members = {id(member.episode): member for member in credit.members(group)} if slot == 0 else {}
    for number, attempt in enumerate(group):
        for episode in attempt.episodes:
            if slot == 0 or episode.error:
                member = members.get(id(episode))
                yield {
                    "step": step,
                    "group": slot,
                    "attempt": number,
                    "role": "retry" if episode.guidance else "base",
                    "pivot": attempt.pivot,
                    "review": attempt.review and attempt.review.text,
                    "advantage": member and member.advantage,
                    "trained_from": member and member.first,
                } | episode_record("sample", episode)
