"""Reads AgentBoard's subgoal labels, from which the progress rate comes. Each environment matches them its own way."""

import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from unstuck.envs.tables import Row, read_rows
from unstuck.errors import InputError


class Label(NamedTuple):
    id: str
    goal: str
    subgoals: tuple[str, ...]
    row: Row
    """For the fields of one environment, such as `additional_info.var`, and for errors that name the line."""


def find_labels(folder: Path, env: str) -> Path | None:
    """`env`'s file in a folder of AgentBoard's data."""
    places = (folder / below / "test.jsonl" for below in (env, f"data/{env}", ""))
    return next((place for place in places if place.is_file()), None)


def read_labels(path: Path, env: str) -> list[Label]:
    """`path` is the file, or a folder in which `find_labels` finds it."""
    if not (file := find_labels(path, env) if path.is_dir() else path):
        raise InputError(f"{path} holds no {env}/test.jsonl, the labels in the data set hkust-nlp/agentboard")
    labels = []
    for row in read_rows(file, [["subgoals"]], "; labels are AgentBoard's test.jsonl"):
        if (task := row.text(row.get(["task"]) or env)).lower() != env:
            raise row.error(f"this is a label for {task}, not for {env}")
        number, goal = (row.text(row.get([name]) or "") for name in ("id", "goal"))
        labels.append(Label(number, goal, subgoals_of(row, "subgoals"), row))
    return labels


def subgoals_of(row: Row, field: str) -> tuple[str, ...]:
    """A list, or one text of lines that begin `Subgoal N:`."""
    subgoals = row.need([field])
    if isinstance(subgoals, str):
        subgoals = [re.sub(r"^Subgoal \d+: ?", "", line) for line in subgoals.splitlines() if line.strip()]
    if not isinstance(subgoals, list) or not all(isinstance(one, str) and one.strip() for one in subgoals):
        raise row.error("a subgoal is empty, or is no text")
    return tuple(subgoals)


def patterns(label: Label) -> tuple[re.Pattern[str], ...]:
    """For environments whose subgoals are regular expressions."""
    try:
        return tuple(map(re.compile, label.subgoals))
    except (re.error, RecursionError, OverflowError) as error:
        raise label.row.error(f"a subgoal is no regular expression ({error})") from None


def labels_version(labels: Sequence[Label] | None) -> str | None:
    if not labels:
        return None
    return sha256(repr(sorted(list(label.subgoals) for label in labels)).encode()).hexdigest()[:16]
