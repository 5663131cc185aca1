"""What every environment offers: text in, text out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


@dataclass(frozen=True)
class Task:
    id: str
    goal: str
    kind: str = ""
    source: str = ""
    """Where the environment finds the task again, such as its file."""
    digest: str = ""
    """Changes when the task's data does."""


@dataclass(frozen=True)
class Step:
    observation: str
    reward: float = 0.0
    progress: float | None = None
    """The share of subgoals reached so far; None where nothing defines them."""
    success: bool = False
    terminated: bool = False
    truncated: bool = False
    reason: str | None = None
    """The rule of the protocol that ended the episode early."""


class Turn(NamedTuple):
    action: str
    observation: str
    thought: str = ""
    choices: tuple[str, ...] = ()
    """The valid actions from which it was chosen."""
    reply: tuple[int, ...] = ()
    """The tokens that a causal model sampled for it."""


class Guidance(NamedTuple):
    """What a retry is told, from one turn on."""

    turn: int
    review: str
    advice: str
    """The part of the review that says what to do."""


@dataclass(frozen=True)
class Briefing:
    """What a model that was never trained on an environment is told about it."""

    rules: str = ""
    example_goal: str = ""
    example_opening: str = ""
    example: tuple[Turn, ...] = ()


@dataclass(frozen=True)
class Situation:
    """All that an agent can see when it acts."""

    goal: str
    opening: str = ""
    history: tuple[Turn, ...] = ()
    actions: tuple[str, ...] = ()
    """The valid actions; empty where the environment lists none."""
    briefing: Briefing = Briefing()
    guidance: Guidance | None = None


class Env(ABC):
    """Plays one episode at a time. `clone` gives another that can play beside it, in any thread."""

    default_split: str
    training_split = "train"
    validation_split: str | None = None
    """Held-out tasks on which training is watched."""
    step_limit: int | None = None

    @abstractmethod
    def tasks(self, split: str) -> Sequence[Task]:
        """The split's tasks, always in the same order."""

    @abstractmethod
    def reset(self, task: Task) -> Step: ...

    @abstractmethod
    def step(self, action: str) -> Step: ...

    @abstractmethod
    def actions(self) -> list[str]: ...

    @abstractmethod
    def snapshot(self) -> Any: ...

    @abstractmethod
    def restore(self, saved: Any) -> None: ...

    @abstractmethod
    def expert(self, situation: Situation) -> tuple[str, str]:
        """A scripted player's thought and action."""

    def describe(self) -> dict[str, Any]:
        """The settings that a run's results depend on, besides its tasks."""
        return {"env": type(self).__name__.lower()}

    def briefing(self) -> Briefing:
        """For the episode in play."""
        return Briefing()

    def clone(self) -> Self:
        return copy(self)

    def close(self) -> None:  # noqa: B027 - most environments hold nothing to release
        """Release what the environment holds."""
