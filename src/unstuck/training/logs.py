"""What a training step leaves in the run folder."""

from collections import Counter
from collections.abc import Iterator, Sequence

from unstuck.evaluation.metrics import mean
from unstuck.evaluation.records import episode_record
from unstuck.runs.folder import Record
from unstuck.training.credit import Credit
from unstuck.training.explore import Group


def rollout_metrics(groups: Sequence[Group]) -> Record:
    """Rewards are the bases': what the policy reaches with no help."""
    everything = [attempt for group in groups for attempt in group]
    attempts = [attempt for attempt in everything if attempt.base.error is None]
    retried = [attempt for attempt in attempts if attempt.pivot is not None]
    reviews = [attempt.review for attempt in attempts if attempt.review]
    verdicts = [(a.review.reflection, a.base.reward >= 1) for a in attempts if a.review and a.review.reflection]
    episodes = [episode for attempt in everything for episode in attempt.episodes]
    decisions = [decision for episode in episodes for decision in episode.decisions[episode.own_turn :]]
    return {
        "reward": mean(attempt.base.reward for attempt in attempts),
        "success_rate": mean(attempt.base.end == "success" for attempt in attempts),
        "episodes": len(episodes),
        "errors": sum(episode.error is not None for episode in episodes),
        "ends": dict(Counter(attempt.base.reason or attempt.base.end for attempt in attempts)),
        "mean_steps": mean(len(attempt.base.decisions) for attempt in attempts),
        "entropy": mean(-p for attempt in attempts for decision in attempt.base.decisions for p in decision.log_probs),
        "reviews": len(reviews),
        "valid_reflections": len(verdicts),
        "missed_failures": sum(not won and not reflection.asks_for_retry for reflection, won in verdicts),
        "retried_successes": sum(attempt.base.reward >= 1 for attempt in retried),
        "retry_trigger_rate": mean(attempt.retry is not None for attempt in attempts),
        "improvement_rate": mean(attempt.improved for attempt in retried),
        "diverged": sum(episode.diverged for episode in episodes),
        "pivots": [attempt.pivot for attempt in retried],
        "tokens_generated": sum(len(one.reply) for one in decisions) + sum(len(one.reply) for one in reviews),
        "tokens_computed": sum(one.cost.proposal_tokens for one in decisions) + sum(one.tokens for one in reviews),
    }


def episode_lines(step: int, groups: Sequence[Group], credit: Credit) -> Iterator[Record]:
    """The step's first group, and every episode that crashed. All groups would be gigabytes."""
    members = {id(member.episode): member for member in credit.members(groups[0])}
    for slot, group in enumerate(groups):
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
