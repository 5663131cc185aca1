"""Jericho's interpreter in this process, with no worker, snapshot or guard."""

from pathlib import Path

from jericho import FrotzEnv

from unstuck.envs.base import Task


class Bare:
    def __init__(self, data: Path | None) -> None:
        self._games: dict[str, FrotzEnv] = {}

    def reset(self, task: Task) -> None:
        if task.source not in self._games:
            self._games[task.source] = FrotzEnv(task.source)
        self._game = self._games[task.source]
        self._game.reset()

    def step(self, action: str) -> None:
        self._game.step(action)

    def close(self) -> None:
        self._games.clear()  # each shuts its interpreter down as it goes
