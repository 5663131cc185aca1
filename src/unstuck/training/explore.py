"""Builds each task's group: base episodes, then the method's reviews and retries. All groups advance together."""

from collections.abc import Sequence
from dataclasses import dataclass

from unstuck.agent.episodes import Episode, Policy, play
from unstuck.agent.reflection import Review
from unstuck.agent.retries import Plan, Retrier
from unstuck.envs.base import Env, Guidance, Task
from unstuck.seeds import derive_seed
from unstuck.training.methods import Method


@dataclass
class Attempt:
    """A base episode, and what came of it."""

    base: Episode
    review: Review | None = None
    retry: Episode | None = None
    evidence_tokens: int = 0

    @property
    def episodes(self) -> list[Episode]:
        return [self.base] if self.retry is None else [self.base, self.retry]

    @property
    def pivot(self) -> int | None:
        """Of a retry that was played to its end."""
        retry = self.retry
        return retry.guidance.turn if retry and retry.guidance and retry.error is None else None

    @property
    def improved(self) -> bool:
        return self.retry is not None and self.retry.error is None and self.retry.reward > self.base.reward


Group = list[Attempt]


@dataclass(frozen=True)
class Explorer:
    env: Env
    policy: Policy
    retrier: Retrier
    method: Method
    group: int
    max_steps: int
    check_reward: bool
    width: int

    def explore(self, tasks: Sequence[tuple[int, Task]], seed: int) -> list[Group]:
        """Each task comes with its slot in the step, on which its episodes' seeds depend."""
        kind = self.method.explorer
        count = self.group // 2 if kind == "reflect-retry" else self.group
        groups = [[Attempt(Episode(task, derive_seed(seed, slot, i))) for i in range(count)] for slot, task in tasks]
        self._play([attempt.base for group in groups for attempt in group])
        if kind == "bases":
            return groups

        every_base = kind == "reflect-retry" and self.retrier.reviewer and not self.check_reward
        chosen = [
            attempt
            for group in groups
            for attempt in group[count // 2 if kind == "reflect-restart" else 0 :]
            if attempt.base.error is None and attempt.base.decisions and (every_base or attempt.base.reward < 1)
        ]
        bases = [attempt.base for attempt in chosen]
        plans = self._critiques(bases) if kind == "critique" else self.retrier.plan(bases, self.check_reward)
        for attempt, plan in zip(chosen, plans, strict=True):
            attempt.review, attempt.retry, attempt.evidence_tokens = plan
        self._play([attempt.retry for attempt in chosen if attempt.retry])
        return groups

    def _critiques(self, bases: Sequence[Episode]) -> list[Plan]:
        assert self.retrier.reviewer is not None
        return [
            Plan(review, base.retry(Guidance(0, review.text, review.text)) if review.reply else None)
            for base, review in zip(bases, self.retrier.reviewer.criticise(bases), strict=True)
        ]

    def _play(self, episodes: Sequence[Episode]) -> None:
        for _ in play(self.env, self.policy, episodes, self.max_steps, self.width):
            pass
