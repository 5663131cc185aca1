"""Follows the simulator's gold path. After a detour it walks back to where it left the path, and goes on from there."""

import re
from collections.abc import Sequence

from unstuck.envs.replay import Trail

_ROOM = re.compile(r"(?:You (?:move|teleport) to|This (?:room|outside location) is called) the ([a-z ]+)\.")
_MENU = "Ambiguous request"
_DOORS = {
    "hallway": ("kitchen", "greenhouse", "art studio", "bedroom", "living room", "workshop"),
    "kitchen": ("hallway", "outside", "bathroom"),
    "outside": ("kitchen", "greenhouse", "foundry"),
    "greenhouse": ("hallway", "outside"),
    "art studio": ("hallway",),
    "bedroom": ("hallway",),
    "living room": ("hallway",),
    "workshop": ("hallway",),
    "bathroom": ("kitchen",),
    "foundry": ("outside",),
}
_THOUGHTS = {
    "open": "I need this open.",
    "go": "The next part of the task is elsewhere.",
    "look": "I should see what is here.",
    "examine": "I should check how it is doing.",
    "pick": "I will need this.",
    "focus": "This is what the task asks me to focus on.",
    "move": "It has to be moved.",
    "use": "I should take a reading.",
    "wait": "This takes time.",
    "wait1": "This takes time.",
}


def act(gold: Sequence[str], trail: Trail) -> tuple[str, str]:
    done, home = 0, _room(trail.steps[0].observation, "")
    room, asked = home, False
    for action, step in zip(trail.actions, trail.steps[1:], strict=True):
        # A menu that a detour brought up takes the next action as its answer.
        follows = done < len(gold) and action == gold[done] and room == home and not asked
        room, asked = _room(step.observation, room), step.observation.startswith(_MENU) and not follows
        if follows:
            done, home = done + 1, room
    if asked:
        return "None of these is what I want.", "look around"
    if done == len(gold):
        return "I have done all that I planned.", "wait1"
    if room != home:
        door = _towards(room, home)
        opened = trail.actions[-1] == f"open door to {door}"
        return f"I have to get back to the {home}.", f"go to {door}" if opened else f"open door to {door}"
    return _THOUGHTS.get(gold[done].partition(" ")[0], "This is the next step of the task."), gold[done]


def _room(observation: str, before: str) -> str:
    found = _ROOM.match(observation)
    return found[1] if found and found[1] in _DOORS else before


def _towards(start: str, end: str) -> str:
    """The first room on a shortest way."""
    near = [end]
    for room in near:
        if start in _DOORS[room]:
            break
        near += [other for other in _DOORS[room] if other not in near]
    return room
