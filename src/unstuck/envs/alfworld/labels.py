"""Gives each ALFWorld game its subgoals from AgentBoard's labels."""

from collections.abc import Sequence

from unstuck.envs.alfworld.env import Subgoals
from unstuck.envs.base import Task
from unstuck.envs.labels import Label, patterns
from unstuck.errors import InputError


def assign(labels: Sequence[Label], tasks: Sequence[Task]) -> dict[str, Subgoals]:
    """Subgoals by task id. Copies of the file that name no game are matched by position in play order, and goal."""
    found: dict[str, Subgoals] = {}
    by_position = {(str(i), _plain(task.goal)): task.id for i, task in enumerate(tasks)}
    for label in labels:
        named, subgoals = label.row.text(label.row.get(["additional_info.description"]) or ""), patterns(label)
        task_id = named or by_position.get((label.id, _plain(label.goal)))
        if task_id and found.setdefault(task_id, subgoals) != subgoals:
            raise InputError(f"the labels give two different sets of subgoals for {task_id}")
    if missing := [task.id for task in tasks if task.id not in found]:
        raise InputError(
            f"the labels miss {len(missing)} of the {len(tasks)} games, such as {missing[0]}; "
            "AgentBoard labels valid_unseen only"
        )
    return found


def _plain(goal: str) -> str:
    return goal.lower().strip(" .")
