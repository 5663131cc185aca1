"""Going back, for a simulator that has no snapshot: reset it, repeat the actions, and compare what it answers."""

from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple, Self

from unstuck.envs.base import Env, Step, Task, in_play
from unstuck.errors import DivergenceError


class Trail(NamedTuple):
    task: Task
    actions: tuple[str, ...]
    steps: tuple[Step, ...]
    """The reset, then the result of each action."""


class Replayed(Env):
    _trail: Trail | None = None

    @abstractmethod
    def begin(self, task: Task) -> Step: ...

    @abstractmethod
    def advance(self, action: str, trail: Trail) -> Step:
        """`trail` is the episode before this action. The step limit is applied afterwards."""

    def comparable(self, step: Step) -> object:
        """What must be equal for a replayed step to count as the same."""
        return step

    def reset(self, task: Task) -> Step:
        self._trail = None
        step = self.begin(task)
        self._trail = Trail(task, (), (step,))
        return step

    def step(self, action: str) -> Step:
        trail, self._trail = in_play(self._trail), None  # a simulator that raises is in no known state
        step = self.advance(action, trail)
        if self.out_of_steps(len(trail.steps)) and not step.terminated:
            step = replace(step, truncated=True)
        self._trail = Trail(trail.task, (*trail.actions, action), (*trail.steps, step))
        return step

    def snapshot(self) -> Trail:
        return in_play(self._trail)

    def restore(self, saved: Trail) -> None:
        if saved is self._trail:
            return
        for number, (action, old) in enumerate(zip((None, *saved.actions), saved.steps, strict=True)):
            new = self.reset(saved.task) if action is None else self.step(action)
            if self.comparable(new) != self.comparable(old):
                self._trail = None
                raise DivergenceError(
                    f"replaying {saved.task.id} diverged at step {number}: "
                    f"{new.observation[:200]!r} in place of {old.observation[:200]!r}"
                )
        self._trail = saved

    def clone(self) -> Self:
        other = super().clone()
        other._trail = None
        return other
