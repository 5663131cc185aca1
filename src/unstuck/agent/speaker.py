"""What a decision needs of a model, whatever its kind: replies, and scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from unstuck.agent.layouts import Reply
from unstuck.agent.settings import AgentSettings, Pivot
from unstuck.envs.base import Situation

if TYPE_CHECKING:
    from unstuck.agent.reflection import Reviewer

Span = Literal["goal", "action"]
SPANS: dict[str, Span] = {"reverse": "goal", "forward": "action"}
"""What each selector scores."""


class Proposal(NamedTuple):
    text: str
    reply: Reply | None
    """None if the text cannot be read as one."""
    finished: bool
    """False if it was cut off at the limit."""
    ids: tuple[int, ...] = ()
    """From a model that can be trained on them."""
    log_probs: tuple[float, ...] = ()
    """From a causal one."""


class Proposals(NamedTuple):
    each: list[Proposal]
    """Empty if the context has no room for a reply."""
    tokens: int = 0


class Question(NamedTuple):
    situation: Situation
    candidates: Sequence[str]
    seed: int


class Scores(NamedTuple):
    means: list[float]
    """For each candidate, the mean log-probability of the span's tokens: φ or ψ."""
    lengths: list[int]
    """Of the spans."""
    tokens: int


class Speaker(ABC):
    settings: AgentSettings
    usual_pivot: ClassVar[Pivot]

    @abstractmethod
    def propose(
        self, situations: Sequence[Situation], seeds: Sequence[Sequence[int]], shorten: bool
    ) -> list[Proposals]:
        """A reply for each of a situation's seeds. With `shorten`, old turns may go to make room."""

    @abstractmethod
    def score(self, questions: Sequence[Question], span: Span) -> list[Scores]: ...

    @abstractmethod
    def check(self, goal: str) -> None:
        """Raise `InputError` if no decision could be made for this goal."""

    def reviewer(self, limit: int | None, temperature: float, fresh: bool) -> "Reviewer | None":
        """None for a model that writes no reflections."""
        return None
