"""Any object with `reset` and `step`, Gymnasium's and GEM's among them, as an environment."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from inspect import Parameter, signature
from math import isfinite
from typing import Any, NamedTuple, Self

from unstuck.envs.base import Briefing, Generated, Situation, Step, Task, in_play
from unstuck.envs.own.fence import Dice, deadline
from unstuck.envs.replay import Replayed, Trail
from unstuck.errors import CrashError, InputError, unknown

SEEDS = {"test": range(200), "validation": range(1000, 1200), "train": range(10_000, 1_010_000)}
SECONDS = 300


@dataclass(frozen=True)
class OwnTask(Task):
    seed: int = 0
    item: Any = field(default=None, compare=False)
    """As the user's `tasks` gave it."""


class Native(NamedTuple):
    trail: Trail
    state: Any
    dice: Dice


class Own(Replayed):
    default_split, progress_name = "test", None

    def __init__(
        self, protocol: str, max_steps: int | None, factory: Callable[[], Any], first: Any, about: dict[str, Any]
    ) -> None:
        super().__init__(protocol, max_steps or getattr(first, "max_steps", None))
        if missing := [name for name in ("reset", "step") if not hasattr(first, name)]:
            raise InputError(f"{about['env']} made a {type(first).__name__}, which has no {missing[0]} method")
        self._factory, self._first, self._about = factory, first, about
        self._made, self._spare = [first], [first]
        self._own: Any = None
        self._dice, self._seconds = Dice(0), getattr(first, "timeout", None) or SECONDS
        self.validation_split = "test" if hasattr(first, "tasks") else "validation"
        self._reset_takes = signature(first.reset).parameters

    def tasks(self, split: str) -> Sequence[Task]:
        if (listed := getattr(self._first, "tasks", None)) is None:
            if split not in SEEDS:
                raise unknown("split", split, SEEDS)
            return Generated(lambda seed: OwnTask(f"{split}/{seed}", "", seed=seed), SEEDS[split])
        try:
            if callable(listed):
                listed = listed(split) if signature(listed).parameters else listed()
            items: Iterable[Any] = listed[split] if isinstance(listed, Mapping) else listed
            tasks = [_task(number, item) for number, item in enumerate(items)]
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"{self._about['env']} has no tasks for the split {split}: {error!r}") from error
        if len({task.id for task in tasks}) < len(tasks):
            raise InputError(f"two tasks of the split {split} have the same id")
        return tasks

    def begin(self, task: Task) -> Step:
        if not isinstance(task, OwnTask):
            raise InputError(f"{task.id} is no task of this environment; take one from env.tasks(split)")
        if self._own is None:
            if not self._spare:
                self._made.append(self._factory())
                self._spare.append(self._made[-1])
            self._own = self._spare.pop()
        self._dice = Dice(task.seed)
        result = self._call("reset", **self._reset_arguments(task))
        if isinstance(result, Step):
            return result
        observation = result[0] if isinstance(result, tuple) else result
        goal = getattr(self._own, "goal", "")
        return Step(_text(observation), goal=goal if isinstance(goal, str) else "")

    def advance(self, action: str, trail: Trail) -> Step:
        result = self._call("step", action)
        if isinstance(result, Step):
            return result
        if not isinstance(result, tuple) or not 3 <= len(result) <= 5:
            raise CrashError("step must return (observation, reward, done), or Gymnasium's five values")
        observation, reward, terminated, *rest = result
        if not isfinite(reward := float(reward)):
            raise CrashError(f"step returned the reward {reward}")
        info = rest.pop() if rest and (len(rest) == 2 or isinstance(rest[-1], Mapping)) else None
        over, info = bool(terminated) or any(rest), info or {}
        total = round(reward + sum(step.reward for step in trail.steps), 9)
        said = [info[key] for key in ("success", "is_success", "won") if key in info]
        success = bool(said[0]) if said else over and max(reward, total) >= 1
        progress = None if info.get("progress") is None else float(info["progress"])
        return Step(_text(observation), reward, progress, success, bool(terminated), any(rest))

    def actions(self) -> list[str]:
        in_play(self._trail)
        return list(map(str, self._call("actions") or ())) if callable(getattr(self._own, "actions", None)) else []

    def snapshot(self) -> Any:
        trail = super().snapshot()
        if hasattr(self._own, "snapshot") and hasattr(self._own, "restore"):
            return Native(trail, self._call("snapshot"), self._dice.copy())
        return trail

    def restore(self, saved: Any) -> None:
        if isinstance(saved, Native):
            self.reset(saved.trail.task)
            self._call("restore", saved.state)
            self._trail, self._dice = saved.trail, saved.dice.copy()
        else:
            super().restore(saved)

    def require_expert(self, tasks: Sequence[Task]) -> None:
        if not hasattr(self._first, "expert"):
            raise InputError(f"{self._about['env']} has no expert method; add one, or teach from --transcripts")

    def expert(self, situation: Situation) -> tuple[str, str]:
        self.require_expert(())
        dice, advice = self._dice.copy(), self._call("expert")
        self._dice = dice  # a replay asks for no advice
        return (str(advice[0]), str(advice[1])) if isinstance(advice, tuple) else ("", str(advice))

    def briefing(self) -> Briefing:
        rules = getattr(self._own, "rules", "")
        return Briefing(rules if isinstance(rules, str) else "", form="first action")

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._about

    def clone(self) -> Self:
        other = super().clone()
        other._own = None
        return other

    def close(self) -> None:
        if self._own is not None:
            self._spare.append(self._own)
        self._own = self._trail = None
        while self._made and not self._is_clone:
            getattr(self._made.pop(), "close", lambda: None)()

    def _reset_arguments(self, task: OwnTask) -> dict[str, Any]:
        """`seed` gets the seed, and a first parameter of another name the task."""
        takes = self._reset_takes
        named = [name for name, one in takes.items() if one.kind == Parameter.POSITIONAL_OR_KEYWORD]
        open_ended = any(one.kind == Parameter.VAR_KEYWORD for one in takes.values())
        arguments: dict[str, Any] = {"seed": task.seed} if "seed" in takes or open_ended else {}
        if task.item is not None and named and (named[0] != "seed" or isinstance(task.item, int)):
            arguments[named[0]] = task.item
        elif named and named[0] != "seed" and takes[named[0]].default is Parameter.empty:
            arguments[named[0]] = task
        return arguments

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        call = partial(getattr(self._own, method), *arguments, **keywords)
        try:
            with deadline(self._seconds):
                return self._dice.run(call)
        except (Exception, SystemExit) as error:
            self._own = self._trail = None  # it is in no known state, so it serves no other episode
            if isinstance(error, SystemExit):
                raise CrashError(f"the environment called exit({error.code!r})") from None
            raise


def _task(number: int, item: Any) -> OwnTask:
    fields = item if isinstance(item, Mapping) else {"goal": item} if isinstance(item, str) else None
    name, goal, kind = (
        getattr(item, key, None) if fields is None else fields.get(key) for key in ("id", "goal", "kind")
    )
    # An object that shows only its address would be another task in every run.
    shown = "" if " at 0x" in ascii(item) else ascii(item)
    digest = sha256(shown.encode()).hexdigest()[:16]
    task_id = str(number if name is None else name)
    return OwnTask(task_id, str(goal or ""), str(kind or ""), digest=digest, seed=number, item=item)


def _text(observation: Any) -> str:
    if isinstance(observation, Mapping) and all(isinstance(one, str | int | float) for one in observation.values()):
        return "\n".join(f"{key}: {value}" for key, value in observation.items())
    if not isinstance(observation, str | None):
        raise CrashError(f"an observation must be text, and this one is a {type(observation).__name__}")
    return observation or ""
