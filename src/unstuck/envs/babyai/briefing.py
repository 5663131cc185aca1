"""The rules and one worked example, for models that were never trained here."""

from unstuck.envs.base import Briefing, Turn

_RULES = """\
You are on a grid of rooms, joined by doors, that hold balls, boxes and keys. You see up to 6 steps ahead and 3 to \
each side, and not through walls or shut doors. You act by typing one command at a time. The commands are:
- turn left, turn right, move forward
- go to THING: walk up to a thing that you see, and face it
- pickup THING: walk up to it and take it; you can carry one thing at a time
- drop: set down what you carry, on the free cell ahead
- toggle: open the door that you face; a locked door opens if you carry a key of its colour
- go through DOOR: walk into an open doorway
- toggle and go through DOOR: walk up to a shut door, open it, and step into the doorway{more}
Name each thing as the last view did, with its number, as in "red ball 1" or "blue closed door 2"."""


def _view(things: list[str], wall: int | None, carrying: str = "not carrying anything") -> str:
    seen = "".join(f"There is a {thing}.  " for thing in things)
    facing = f"You are facing a wall {wall} steps away. " if wall else ""
    return (
        f"In front of you in this room, you can see several objects: {seen}"
        f"The room has walls around you. {facing}You are {carrying}."
    )


def briefing(protocol: str) -> Briefing:
    more = "\n- check available actions: list what is possible now" if protocol == "agentboard" else ""
    door = "grey closed door 1"
    turns = (
        Turn(
            "turn right",
            _view([f"{door} 3 steps in front of you and 1 steps to your left"], 3),
            "I see no blue key, so I look around.",
        ),
        Turn(
            f"toggle and go through {door}",
            _view(["blue key 1 2 steps in front of you and 2 steps to your right"], 5),
            "The key may be behind this door.",
        ),
        Turn("pickup blue key 1", _view([], 3, "carrying a blue key"), "There it is."),
    )
    goal = "pick up the blue key in the next room"
    return Briefing(_RULES.format(more=more), goal, _view([], 1), turns, form="first action")
