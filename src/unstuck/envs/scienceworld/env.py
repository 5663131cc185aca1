"""Episodes of ScienceWorld, under a protocol.

`native` is the simulator as it comes, rewarded by its score. `r3l` adds the `easy` simplifications and 30 steps, and
ends an episode with nothing at an unreadable reply or at the third of one action in a row. `agentboard` has its own
simplifications, 30 steps and one more command; there a task's labelled subgoals take the place of the score.
"""

from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

from unstuck.envs.base import NO_ACTION, Briefing, Situation, Step, Task, in_play, one_line
from unstuck.envs.labels import labels_version, patterns
from unstuck.envs.replay import Replayed, Trail
from unstuck.envs.scienceworld import expert
from unstuck.envs.scienceworld.briefing import LIST_ACTIONS, briefing
from unstuck.envs.scienceworld.simulator import Simulator, World, capacity, java_command
from unstuck.envs.scienceworld.splits import SPLITS, VARIATIONS, Key, labelled_tasks
from unstuck.envs.workers import Pool
from unstuck.errors import InputError, unknown

_LONGEST_ACTION = 500
_SIMPLIFICATIONS = {"native": "", "r3l": "easy", "agentboard": "selfWateringFlowerPots,openContainers,openDoors"}


class ScienceWorld(Replayed):
    protocols: ClassVar = {"native": None, "agentboard": 30, "r3l": 30}
    training_split, validation_split = "train_apart", "validation"
    remote = True
    _simulator: Simulator | None = None
    """Taken from the pool at the first reset, and kept until `close`."""
    _reached: frozenset[int] = frozenset()
    """The subgoals seen in the episode in play. A replay finds them again."""

    def __init__(self, protocol: str, max_steps: int | None, data: Path | None = None, labels: Path | None = None):
        super().__init__(protocol, max_steps)
        path = labels or data
        self._labels = labelled_tasks(path) if path else {}
        self._subgoals = {key: patterns(label) for key, label in self._labels.items()}
        self.default_split = "test" if protocol == "r3l" and not path else "agentboard"
        self.progress_name = "subgoals" if path else "score"
        self.capacity, self._version = capacity(), version("scienceworld")
        self._pool = Pool(partial(Simulator, java_command()))
        self._gold: dict[World, tuple[str, ...]] = {}

    def tasks(self, split: str) -> list[Task]:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        labels = self._labels if split == "agentboard" else {}
        tasks = []
        for kind, variation in labels or SPLITS[split]:
            label = labels.get((kind, variation))
            digest = sha256(repr((self._version, label and label.subgoals)).encode()).hexdigest()[:16]
            tasks.append(Task(f"{kind}/{variation}", label.goal if label else "", kind, split, digest))
        return tasks

    def begin(self, task: Task) -> Step:
        world = self._world(task)
        if self._simulator is None or not self._simulator.alive():
            self._give_back()
            self._simulator = self._pool.take()
        goal, text = self._simulator.load(world), self._simulator.step("look around").text
        if self.protocol == "agentboard":
            text = f"{text}\n{self._simulator.inventory()}"
        self._reached = frozenset()
        measured = not self._labels or self._is_labelled(task)
        return Step(text, progress=0.0 if measured else None, goal="" if task.goal else goal)

    def advance(self, action: str, trail: Trail) -> Step:
        simulator, action = in_play(self._simulator), one_line(action, _LONGEST_ACTION)
        progress, earned = trail.steps[-1].progress, sum(step.reward for step in trail.steps)
        if reason := self._broken_rule(action, trail):
            return Step(f"The episode ends here: {reason}.", 0.0 - earned, progress, terminated=True, reason=reason)
        if self.protocol == "agentboard" and action == LIST_ACTIONS:
            forms = [form for form in simulator.forms() if "reset" not in form]
            return Step(f"Choose an action from these valid actions: {', '.join([*forms, action])}", 0.0, progress)

        text, score, completed = simulator.step(action)
        total, over = max(score, 0) / 100, completed or score < 0
        if self._is_labelled(trail.task):
            subgoals = self._subgoals[_key(trail.task)]
            self._reached |= {i for i, subgoal in enumerate(subgoals) if subgoal.search(text)}
            progress = len(self._reached) / len(subgoals)
            if self.protocol == "agentboard":
                total, over = progress, False
        elif progress is not None:
            progress = max(progress, total)
        won = total >= 1
        if won and progress is not None:  # the simulator may accept another way than the labelled one
            progress = 1.0
        return Step(text, round(total - earned, 9) or 0.0, progress, won, over or won)

    def actions(self) -> list[str]:
        self.snapshot()  # refuses if no episode is in play
        return sorted(set(in_play(self._simulator).actions())) + [LIST_ACTIONS] * (self.protocol == "agentboard")

    def choices(self) -> list[str]:
        """There are over a thousand valid actions, and neither paper shows them or maps a reply to one."""
        return []

    def expert(self, situation: Situation) -> tuple[str, str]:
        trail = self.snapshot()
        if (world := self._world(trail.task)) not in self._gold:
            # The simulator finds the path by playing it, so the episode has to be brought back afterwards.
            self._trail = None
            self._gold[world] = in_play(self._simulator).gold_path(world)
            self.restore(trail)
        thought, action = expert.act(self._gold[world], trail)
        if self._broken_rule(action, trail):
            return "I must not do the same three times in a row.", "inventory"
        return thought, action

    def briefing(self) -> Briefing:
        return briefing(self.protocol, self.step_limit)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"package": self._version, "labels": labels_version([*self._labels.values()])}

    def clone(self) -> Self:
        other = super().clone()
        other._simulator = None
        return other

    def close(self) -> None:
        self._trail = None
        self._give_back()
        if not self._is_clone:
            self._pool.close()

    def _give_back(self) -> None:
        simulator, self._simulator = self._simulator, None
        if simulator is not None:
            self._pool.give(simulator)

    def _world(self, task: Task) -> World:
        kind, variation = _key(task)
        simplifications = _SIMPLIFICATIONS[self.protocol]
        # AgentBoard has no electrical tasks, which could not be done without these actions.
        if self.protocol == "agentboard" and not kind.startswith(("power-component", "test-conductivity")):
            simplifications += ",noElectricalAction"
        return World(kind, variation, simplifications)

    def _is_labelled(self, task: Task) -> bool:
        """R3L's splits share some tasks with AgentBoard's, and keep the simulator's goal and score for them."""
        return task.source == "agentboard" and _key(task) in self._labels

    def _broken_rule(self, action: str, trail: Trail) -> str | None:
        if self.protocol != "r3l":
            return None
        if action == NO_ACTION:
            return "bad format"
        return "repetition" if [one_line(old, _LONGEST_ACTION) for old in trail.actions[-2:]] == [action] * 2 else None


def _key(task: Task) -> Key:
    kind, _, number = task.id.partition("/")
    if not number.isdecimal() or int(number) >= VARIATIONS.get(kind, 0):
        raise InputError(f"scienceworld has no task {task.id!r}; take one from tasks(split)")
    return kind, int(number)
