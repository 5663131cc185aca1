"""Keeps the goal's text out of a context in which the goal is scored."""

import re
from dataclasses import replace
from functools import lru_cache

from unstuck.envs.base import Situation, Turn
from unstuck.errors import InputError


def goal_of(situation: Situation) -> str:
    if not (goal := situation.goal.strip()):
        raise InputError("the goal is empty")
    return goal


def hide(text: str, goal: str) -> str:
    return _copies_of(goal).sub("(the goal)", text)


def without_goal(situation: Situation) -> Situation:
    """Thoughts go, since they restate the goal, and so does every copy of its text outside the briefing."""
    goal = goal_of(situation)
    return replace(
        situation,
        goal=goal,
        opening=hide(situation.opening, goal),
        history=tuple(
            Turn(hide(turn.action, goal), hide(turn.observation, goal), choices=turn.choices)
            for turn in situation.history
        ),
        actions=tuple(hide(action, goal) for action in situation.actions),
        guidance=None,
    )


@lru_cache(maxsize=1024)
def _copies_of(goal: str) -> re.Pattern[str]:
    """Matches the goal in any letter case and spacing, with or without its closing punctuation."""
    words = (goal.rstrip(".!? ") or goal).split()
    return re.compile(r"(?<!\w)" + r"\s+".join(map(re.escape, words)) + r"(?!\w)", re.IGNORECASE)
