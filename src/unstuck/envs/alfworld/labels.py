"""Reads AgentBoard's subgoal labels for ALFWorld, from which the progress rate comes."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unstuck.envs.alfworld.env import Subgoals
from unstuck.envs.base import Task
from unstuck.errors import InputError

MAX_BYTES = 50_000_000  # AgentBoard's file has 0.05 MB


class Label(NamedTuple):
    task: str | None
    position: Any
    goal: str
    subgoals: Subgoals


def read_labels(path: Path) -> list[Label]:
    """The rows of a JSON Lines file or of one JSON list."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is too large to be a labels file (over {MAX_BYTES:,} bytes)")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the labels in {path}: {error}") from None
    labels, where = [], str(path)
    try:
        if text.lstrip().startswith("["):
            for number, row in enumerate(json.loads(text), 1):
                where = f"{path}, row {number}"
                labels.append(_label(row))
        else:
            for number, line in enumerate(text.split("\n"), 1):
                where = f"{path}, line {number}"
                if line.strip():
                    labels.append(_label(json.loads(line)))
    except KeyError as error:
        raise InputError(f"{where}: the field {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError, re.error) as error:
        raise InputError(f"{where}: not an AgentBoard label ({error})") from None
    if not labels:
        raise InputError(f"{path} holds no labels")
    return labels


def assign(labels: Sequence[Label], tasks: Sequence[Task]) -> dict[str, Subgoals]:
    """Subgoals by task id. Copies of the file that name no game are matched by position in play order, and goal."""
    found: dict[str, Subgoals] = {}
    by_position = {(str(i), _plain(task.goal)): task.id for i, task in enumerate(tasks)}
    for label in labels:
        task_id = label.task or by_position.get((str(label.position), _plain(label.goal)))
        if task_id and found.setdefault(task_id, label.subgoals) != label.subgoals:
            raise InputError(f"the labels give two different sets of subgoals for {task_id}")
    if missing := [task.id for task in tasks if task.id not in found]:
        raise InputError(
            f"the labels miss {len(missing)} of the {len(tasks)} games, such as {missing[0]}; "
            "AgentBoard labels valid_unseen only"
        )
    return found


def _label(row: dict[str, Any]) -> Label:
    row = {key.strip().lower(): value for key, value in row.items()}
    subgoals = row["subgoals"]
    if isinstance(subgoals, str):
        subgoals = [re.sub(r"^Subgoal \d+: ?", "", line) for line in subgoals.splitlines() if line.strip()]
    if not subgoals or not all(subgoals):
        raise ValueError("a subgoal is empty")
    task = (row.get("additional_info") or {}).get("description")
    patterns = tuple(re.compile(subgoal) for subgoal in subgoals)
    return Label(task.strip(), None, "", patterns) if task else Label(None, row["id"], row["goal"].strip(), patterns)


def _plain(goal: str) -> str:
    return goal.lower().strip(" .")
