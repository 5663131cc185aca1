"""What every environment offers: text in, text out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from inspect import signature
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar, overload

from unstuck.errors import InputError, unknown

NO_ACTION = "(no action)"
"""What an agent sends, at the cost of a step, when no reply could be read."""

Form = Literal["only action", "first action", "tagged answer", "any answer"]
"""What a protocol accepts as a causal model's reply: a thought and exactly one action; the first such pair; a thought
and an answer; or an answer in any of the usual forms."""

State = TypeVar("State")


@dataclass(frozen=True)
class Task:
    id: str
    goal: str
    """Empty where only a reset can tell."""
    kind: str = ""
    source: str = ""
    """Where the environment finds the task again, such as its file."""
    digest: str = ""
    """Changes when the task's data does."""


class Generated(Sequence[Task]):
    """Makes each task from its number, when it is asked for."""

    def __init__(self, make: Callable[[int], Task], numbers: range) -> None:
        self._make, self._numbers = make, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, task: object) -> bool:
        """A generated task's id ends in its number."""
        number = re.search(r"\d+$", task.id) if isinstance(task, Task) else None
        return number is not None and int(number[0]) in self._numbers and self._make(int(number[0])) == task

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | Sequence[Task]:
        if isinstance(index, slice):
            return Generated(self._make, self._numbers[index])
        return self._make(self._numbers[index])


@dataclass(frozen=True)
class Step:
    observation: str
    reward: float = 0.0
    """Of this step alone. An episode's reward is the sum."""
    progress: float | None = None
    """The share of subgoals reached so far; None where nothing defines them."""
    success: bool = False
    terminated: bool = False
    truncated: bool = False
    reason: str | None = None
    """The rule of the protocol that ended the episode early."""
    goal: str = ""
    """Of a reset whose task has none. If this is empty too, the observation is the goal."""


class Turn(NamedTuple):
    action: str
    observation: str
    thought: str = ""
    choices: tuple[str, ...] = ()
    """The valid actions from which it was chosen."""
    reply: tuple[int, ...] = ()
    """The tokens that were sampled for it."""


class Guidance(NamedTuple):
    """What a retry is told, from one turn on."""

    turn: int
    review: str
    """Empty for a retry that is told nothing."""
    advice: str
    """The part of the review that says what to do."""


@dataclass(frozen=True)
class Briefing:
    """What a model that was never trained on an environment is told about it."""

    rules: str = ""
    example_goal: str = ""
    example_opening: str = ""
    example: tuple[Turn, ...] = ()
    form: Form = "only action"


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

    protocols: ClassVar[Mapping[str, int | None]] = {"native": None}
    """Each with its step limit."""
    protocol = "native"
    default_split: str
    training_split = "train"
    validation_split: str | None = None
    """Held-out tasks on which training is watched."""
    step_limit: int | None = None
    remote = False
    """Whether a step waits on another process. Such steps run in threads, beside the model's work."""
    capacity: int | None = None
    """The most episodes that should be in play at once."""
    questions = False
    """Whether each step is a whole attempt at a question. Replies are then long, and the first is scored apart."""
    progress_name: Literal["subgoals", "score"] | None = "subgoals"
    """What `Step.progress` is a share of; None where no labels could give it."""
    _is_clone = False

    def __init__(self, protocol: str = "native", max_steps: int | None = None) -> None:
        if protocol not in self.protocols:
            raise unknown(f"{type(self).__name__.lower()} protocol", protocol, self.protocols)
        self.protocol, self.step_limit = protocol, max_steps or self.protocols[protocol]

    @property
    def takes_replies_as_they_are(self) -> bool:
        """Whether the protocol punishes bad replies, which choosing among several would hide."""
        return self.protocol == "r3l" and not self.questions

    @abstractmethod
    def tasks(self, split: str) -> Sequence[Task]:
        """The split's tasks, always in the same order."""

    @abstractmethod
    def reset(self, task: Task) -> Step: ...

    @abstractmethod
    def step(self, action: str) -> Step: ...

    @abstractmethod
    def actions(self) -> list[str]:
        """The valid actions, however long they take to find. Empty where they cannot be listed."""

    def choices(self) -> list[str]:
        """The actions that an agent is shown at each turn, and held to. Empty where it may write anything."""
        return self.actions()

    @abstractmethod
    def snapshot(self) -> Any: ...

    @abstractmethod
    def restore(self, saved: Any) -> None:
        """Also takes a clone's snapshot. Raises `DivergenceError` if it cannot reach the same state."""

    @abstractmethod
    def expert(self, situation: Situation) -> tuple[str, str]:
        """A scripted player's thought and action, for the episode in play. It leaves the episode as it is."""

    def require_expert(self, tasks: Sequence[Task]) -> None:  # noqa: B027 - most environments have one for every task
        """Raise `InputError` unless the expert can play these tasks."""

    def require_scores(self, tasks: Sequence[Task]) -> None:  # noqa: B027 - nearly all can score every task
        """Raise `InputError` unless a win can be told from a loss in these tasks."""

    def describe(self) -> dict[str, Any]:
        """The settings that a run's results depend on, besides its tasks."""
        return {"env": type(self).__name__.lower(), "protocol": self.protocol}

    def briefing(self) -> Briefing:
        """For the episode in play."""
        return Briefing()

    def out_of_steps(self, played: int) -> bool:
        return self.step_limit is not None and played >= self.step_limit

    def clone(self) -> Self:
        other = copy(self)
        other._is_clone = True
        return other

    def close(self) -> None:  # noqa: B027 - most environments hold nothing to release
        """Release what the environment holds. What clones share goes when the original closes."""


class Snapshotted(Env, Generic[State]):
    """Holds all of an episode in one value that is never changed in place, and so serves as its snapshot."""

    _episode: State | None = None

    def snapshot(self) -> State:
        return in_play(self._episode)

    def restore(self, saved: State) -> None:
        self._episode = saved


def refuse_extra(name: str, factory: Callable[..., Any], options: Iterable[str], remedy: str) -> None:
    """An environment takes the options for which its factory has parameters."""
    if extra := set(options) - signature(factory).parameters.keys():
        raise InputError(f"{name} takes no --{min(extra).replace('_', '-')}; {remedy}")


def in_play(state: State | None) -> State:
    if state is None:
        raise InputError("no episode is in play; call reset(task) first")
    return state


def one_line(action: str, most: int) -> str:
    """A model's text as a simulator can take it: one printable line of at most `most` characters."""
    return " ".join("".join(c if c.isprintable() else " " for c in action.strip()[:most]).split())
