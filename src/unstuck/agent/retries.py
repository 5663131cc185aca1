"""From an episode that went wrong to its retry: where to go back to, and with what guidance."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstuck.agent.episodes import Episode
from unstuck.agent.settings import Pivot
from unstuck.agent.speaker import Question, Speaker
from unstuck.envs.base import Guidance
from unstuck.errors import InputError
from unstuck.seeds import derive_seed

if TYPE_CHECKING:
    from unstuck.agent.reflection import Review, Reviewer


class Plan(NamedTuple):
    review: "Review | None"
    retry: Episode | None
    """None where the reflection saw no need for one, or was invalid."""
    tokens: int = 0
    """That went through the model for the evidence."""


@dataclass(frozen=True)
class Retrier:
    speaker: Speaker
    reviewer: "Reviewer | None"
    """Without one, every episode is retried, and with no guidance."""
    pivot: Pivot

    def __post_init__(self) -> None:
        if self.pivot == "reflection" and self.reviewer is None:
            raise InputError("only a local causal model writes reflections; choose another pivot")

    def plan(self, episodes: Sequence[Episode], must_fail: bool) -> list[Plan]:
        """With `must_fail`, the verdict is not the reflection's to give."""
        reviews = self.reviewer.reflect(episodes, must_fail) if self.reviewer else [None] * len(episodes)
        wanted = [
            i for i, one in enumerate(reviews) if one is None or (one.reflection and one.reflection.asks_for_retry)
        ]
        weighed = wanted if self.pivot == "evidence" else []
        found = dict(zip(weighed, evidence(self.speaker, [episodes[i] for i in weighed]), strict=True))
        plans = [Plan(review, None) for review in reviews]
        for i in wanted:
            episode, review, turn, tokens = episodes[i], reviews[i], 0, 0
            reflection = review and review.reflection
            if self.pivot == "reflection":
                assert reflection
                turn = reflection.retry_from_step or 0
            elif self.pivot == "evidence":
                turn, tokens = turning_point(found[i][0]), found[i][1]
            elif self.pivot == "random":
                turn = Random(derive_seed(episode.seed, episode.task.id, "pivot")).randrange(len(episode.decisions))
            guidance = reflection.guidance(turn) if reflection else Guidance(turn, "", "")
            plans[i] = Plan(review, episode.retry(guidance), tokens)
        return plans


def evidence(speaker: Speaker, episodes: Sequence[Episode]) -> list[tuple[list[float], int]]:
    """For each episode, the reverse score φ of every action that it played, and the tokens that this took."""
    questions = [
        # One seed for an episode, so that a diffusion model's masks are the same at all its turns.
        Question(situation, [decision.action], derive_seed(episode.seed, episode.task.id, "evidence"))
        for episode in episodes
        for situation, decision in zip(episode.situations, episode.decisions, strict=False)
    ]
    scores = iter(speaker.score(questions, "goal"))
    turns = [[next(scores) for _ in episode.decisions] for episode in episodes]
    return [([one.means[0] for one in own], sum(one.tokens for one in own)) for own in turns]


def turning_point(scores: Sequence[float]) -> int:
    """The turn at which the episode stopped explaining its goal: where φ fell furthest from the turn before."""
    return int(np.diff(scores, prepend=scores[0]).argmin())
