"""The `alfworld` environment: the user's own game files."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from unstuck.envs.alfworld.env import Interpreter, Subgoals
from unstuck.envs.alfworld.game import Game
from unstuck.envs.alfworld.labels import assign
from unstuck.envs.alfworld.reader import read_game
from unstuck.envs.base import Task
from unstuck.envs.labels import labels_version, read_labels
from unstuck.errors import InputError, unknown

GAME_FILE = "game.tw-pddl"
_GAMES = f"*/*/{GAME_FILE}"


class AlfWorld(Interpreter):
    default_split = "valid_unseen"

    def __init__(self, protocol: str, max_steps: int | None, data: Path | None = None, labels: Path | None = None):
        super().__init__(protocol, max_steps)
        # The last is where alfworld-download puts the games when ALFWORLD_DATA is not set.
        root = Path(data or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()
        self._splits = _find_splits(root)
        if not self._splits:
            raise InputError(
                f"no ALFWorld games ({GAME_FILE}) {'under' if root.exists() else 'at the missing folder'} {root}; "
                "run alfworld-download, then name its folder with --data or ALFWORLD_DATA"
            )
        if len(self._splits) == 1:
            (self.default_split,) = self._splits
            self.training_split = self.default_split
        elif "train" not in self._splits and "valid_train" in self._splits:
            self.training_split = "valid_train"
        self.validation_split = "valid_seen" if "valid_seen" in self._splits else None
        self._labels = None if labels is None else read_labels(labels, "alfworld")
        self._subgoals: dict[str, Subgoals] = {}

    def tasks(self, split: str) -> list[Task]:
        """Solvable games in AgentBoard's order. Each is read in full, so that a bad one stops a run at its start."""
        if split not in self._splits:
            raise unknown("split", split, self._splits)
        tasks = []
        for path in sorted(self._splits[split].glob(_GAMES), key=Path.as_posix):
            task_id = "/".join(path.parts[-3:-1])
            # ALFWorld itself leaves out ALFRED's slicing and carry-in-a-bowl tasks.
            if "movable" not in task_id and "Sliced" not in task_id and (game := read_game(path)):
                digest = sha256(path.read_bytes()).hexdigest()[:16]
                tasks.append(Task(task_id, game.sentence, game.goal.kind, str(path), digest))
        if not tasks:
            raise InputError(f"no solvable game under {self._splits[split]}")
        tasks = [tasks[i] for i in np.random.RandomState(1234).permutation(len(tasks))]
        if self._labels is not None:
            self._subgoals.update(assign(self._labels, tasks))
        return tasks

    def load(self, task: Task) -> tuple[Game, Subgoals | None]:
        game = read_game(Path(task.source))
        if game is None:
            raise InputError(f"{task.source} is marked as unsolvable")
        if self._labels is not None and task.id not in self._subgoals:
            self.tasks(Path(task.source).parts[-4])  # the task was listed by another instance
        return game, self._subgoals.get(task.id)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"labels": labels_version(self._labels)}


def _find_splits(root: Path) -> dict[str, Path]:
    """Users name the download folder, the `json_2.1.1` in it, or one split's folder."""
    root = root.resolve()
    for folders in ([root], root.glob("json_2.1.1/*"), root.glob("*")):
        if splits := {folder.name: folder for folder in sorted(folders) if any(folder.glob(_GAMES))}:
            return splits
    return {}
