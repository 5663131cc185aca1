"""AgentBoard's labels for BabyAI, and how an observation earns one."""

from collections.abc import Sequence

from unstuck.envs.labels import Label, subgoals_of
from unstuck.errors import InputError

Subgoal = tuple[str, ...]
"""Patterns, of which any one will do."""


def by_number(labels: Sequence[Label], levels: Sequence[str]) -> list[Label]:
    """The label of each test task, whose levels are given. A row's id is its task's position."""
    found: dict[int, Label] = {}
    numbers = {str(number): number for number in range(len(levels))}
    for position, label in enumerate(labels):
        number = numbers.get(label.id.removesuffix(".0") or str(position))
        if number is None or number in found:
            raise label.row.error(f"the ids must be 0 to {len(levels) - 1}, once each; found {label.id or position}")
        level = f"BabyAI-{levels[number]}-v0"
        if (named := label.row.text(label.row.get(["additional_info.subtask"]) or level)) != level:
            raise label.row.error(f"AgentBoard's task {number} is of {level}, and this label is for {named}")
        found[number] = label
    if missing := set(numbers.values()) - found.keys():
        raise InputError(
            f"{labels[-1].row.where}: the labels end without task {min(missing)}; "
            f"give AgentBoard's whole babyai/test.jsonl, which has {len(levels)} rows"
        )
    return [found[number] for number in range(len(levels))]


def subgoals(label: Label) -> tuple[Subgoal, ...]:
    """A second list, `subgoals_1`, gives another way to earn the subgoal at each position."""
    others = subgoals_of(label.row, "subgoals_1") if label.row.get(["subgoals_1"]) else label.subgoals
    if len(others) != len(label.subgoals):
        raise label.row.error("subgoals and subgoals_1 differ in length")
    return tuple(tuple(dict.fromkeys(pair)) for pair in zip(label.subgoals, others, strict=True))


def remaining(left: tuple[Subgoal, ...], observation: str) -> tuple[Subgoal, ...]:
    """Without the first that the observation earns. A pattern's pieces, between stars, must share a sentence."""
    sentences = observation.split(".")
    for i, subgoal in enumerate(left):
        for pattern in subgoal:
            pieces = [piece.strip(".") for piece in pattern.strip().split("**" if "**" in pattern else "*")]
            if any(all(piece in sentence for piece in pieces) for sentence in sentences):
                return left[:i] + left[i + 1 :]
    return left
