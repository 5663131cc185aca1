"""The `babyai` environment.

Both protocols have the same text and actions. Under `native`, minigrid's verdict on the mission ends an episode.
`agentboard` has 30 steps and one more command, and ends a labelled task by its subgoals.
"""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from unstuck.envs.babyai.briefing import briefing
from unstuck.envs.babyai.expert import Expert
from unstuck.envs.babyai.level import LEVELS, Errand, Level
from unstuck.envs.babyai.scene import Move, Scene, look, moves, narrate, refusal
from unstuck.envs.babyai.subgoals import Subgoal, by_number, remaining, subgoals
from unstuck.envs.base import Briefing, Generated, Situation, Snapshotted, Step, Task, one_line
from unstuck.envs.labels import labels_version, read_labels
from unstuck.errors import InputError, unknown

LIST_ACTIONS = "check available actions"
_TEST = [(level, seed) for level in LEVELS for seed in range(1234, 1238)]
_SEEDS = {"validation": range(2016, 2016 + 4 * len(LEVELS)), "train": range(28_000, 1_028_000)}
"""The levels take turns: each seed belongs to one."""
_MINIGRID = version("minigrid")


class Episode(NamedTuple):
    origin: tuple[str, int]
    """The level and the seed."""
    played: bytes
    """minigrid's actions so far, from which the level can be built again."""
    scene: Scene
    moves: dict[str, Move]
    errands: list[Errand]
    seen: frozenset[int]
    left: tuple[Subgoal, ...] = ()
    steps: int = 0


class BabyAI(Snapshotted[Episode]):
    protocols: ClassVar = {"native": None, "agentboard": 30}
    default_split = "test"
    validation_split = "validation"
    _level: Level | None = None
    """At the state of `_episode`, or None until a step needs it."""

    def __init__(self, protocol: str, max_steps: int | None, data: Path | None = None, labels: Path | None = None):
        super().__init__(protocol, max_steps)
        if tuple(map(int, re.findall(r"\d+", _MINIGRID)[:2])) > (3, 2):
            raise InputError(f"minigrid {_MINIGRID} lacks three of the levels; run: pip install 'minigrid<=3.2.0'")
        path = labels or data
        self._labels = by_number(read_labels(path, "babyai"), [level for level, _ in _TEST]) if path else []
        self._subgoals = dict(zip(_TEST, map(subgoals, self._labels), strict=False))
        self._briefing = briefing(protocol)

    def tasks(self, split: str) -> Sequence[Task]:
        if split == "train":  # too long to build each level for its goal
            return Generated(lambda seed: _task(*_origin(seed)), _SEEDS[split])
        if split == "validation":
            return [self._with_goal(_origin(seed)) for seed in _SEEDS[split]]
        if split != "test":
            raise unknown("split", split, ["test", *_SEEDS])
        tasks = list(map(self._with_goal, _TEST))
        for task, label in zip(tasks, self._labels, strict=False):
            if label.goal and _unordered(label.goal) != _unordered(task.goal):
                raise label.row.error(f"the label is for {label.goal!r}, and the goal of {task.id} is {task.goal!r}")
        return tasks

    def reset(self, task: Task) -> Step:
        name, _, seed = task.id.partition("/")
        if name not in LEVELS or not seed.isdecimal():
            raise InputError(f"babyai has no task {task.id!r}; an id is a level and a seed, as in {LEVELS[0]}/1234")
        origin = name, int(seed)
        self._level = Level(*origin)
        episode, text = _observe(origin, self._level, frozenset())
        self._episode = episode._replace(left=self._subgoals.get(origin, ()))
        return Step(text, progress=self._progress(), goal=self._goal(origin, self._level))

    def step(self, action: str) -> Step:
        old = self.snapshot()
        action, agentboard = one_line(action, 200).lower(), self.protocol == "agentboard"
        by_labels = agentboard and old.origin in self._subgoals
        episode, verdict = old, None
        if agentboard and "check" in action:
            text = f"You can take the following actions: {', '.join(self.actions())}"
        elif action not in old.moves:
            text = refusal(old.scene, look(old.scene, old.scene.pose), action)
        elif not old.moves[action].steps:
            text = "No change in state."
        else:
            level, self._level = self._level or _rebuild(old), None  # one that raises is in no known state
            verdict = level.play(old.moves[action].steps, decisive=not by_labels)
            episode, text = _observe(old.origin, level, old.seen)
            episode, self._level = episode._replace(left=remaining(old.left, text)), level
        self._episode = episode._replace(steps=old.steps + 1)

        progress = self._progress()
        over, success = verdict is not None, verdict == "success"
        if by_labels and progress is not None:
            over = success = progress == 1 or (over and progress > 0.5)
        if agentboard and success:
            text += "\n The task is completed."
        return Step(text, float(success), progress, success, over, self.out_of_steps(old.steps + 1) and not over)

    def actions(self) -> list[str]:
        return [*self.snapshot().moves] + [LIST_ACTIONS] * (self.protocol == "agentboard")

    def restore(self, saved: Episode) -> None:
        if saved is not self._episode:
            self._episode, self._level = saved, None

    def clone(self) -> Self:
        other = super().clone()
        other._level = None
        return other

    def expert(self, situation: Situation) -> tuple[str, str]:
        episode = self.snapshot()
        return Expert(episode.scene, episode.moves, episode.seen).act(episode.errands)

    def briefing(self) -> Briefing:
        return self._briefing

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"minigrid": _MINIGRID, "labels": labels_version(self._labels)}

    def _with_goal(self, origin: tuple[str, int]) -> Task:
        return _task(*origin, self._goal(origin, Level(*origin)))

    def _goal(self, origin: tuple[str, int], level: Level) -> str:
        """AgentBoard's wording hides an order that minigrid checks, so it is kept to AgentBoard's own tasks."""
        return _unordered(level.mission) if self.protocol == "agentboard" and origin in _TEST else level.mission

    def _progress(self) -> float | None:
        episode = self.snapshot()
        count = len(self._subgoals.get(episode.origin, ()))
        return (count - len(episode.left)) / count if count else None


def _task(level: str, seed: int, goal: str = "") -> Task:
    return Task(f"{level}/{seed}", goal, level, digest=_MINIGRID)


def _origin(seed: int) -> tuple[str, int]:
    return LEVELS[seed % len(LEVELS)], seed


def _unordered(mission: str) -> str:
    return re.sub("then|after you", "and", mission)


def _observe(origin: tuple[str, int], level: Level, seen: frozenset[int]) -> tuple[Episode, str]:
    scene = level.scene()
    view = look(scene, scene.pose)
    seen = seen if seen.issuperset(view) else seen.union(view)
    return Episode(origin, level.played, scene, moves(scene, view), level.errands(), seen), narrate(scene, view)


def _rebuild(episode: Episode) -> Level:
    level = Level(*episode.origin)
    level.play(episode.played, decisive=False)
    return level
