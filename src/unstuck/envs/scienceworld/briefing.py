"""The rules and a worked example, for models that were never trained here."""

from functools import cache

from unstuck.envs.base import Briefing, Turn

LIST_ACTIONS = "check valid actions"

_RULES = """\
You carry out a science task in and around a house, by typing one command at a time. A hallway joins the kitchen, \
bedroom, living room, art studio, workshop and greenhouse. The bathroom is off the kitchen, the outside lies beyond \
the kitchen and the greenhouse, and the foundry is reached from outside. The commands are:
- look around, look at THING, look in CONTAINER, read THING, inventory, task: see things
- go to PLACE: walk through an open door{travel}
- open THING, close THING: a container, or a door as in "open door to kitchen"
- pick up THING, put down THING, move THING to CONTAINER
- pour THING in CONTAINER, dunk CONTAINER in LIQUID, mix CONTAINER
- activate DEVICE, deactivate DEVICE: a stove heats what is on it, and a sink fills what is in it
- use TOOL on THING: as in "use thermometer on water"
- connect THING to THING, disconnect THING: only in tasks about electricity
- eat THING, flush THING
- wait, wait1: let ten moments pass, or one
- focus on THING: give it as your answer. Focusing on anything that the task does not ask for fails it.{more}
"No known action matches that input." means that the command or a name in it is wrong, or that the thing is not here. \
If you are shown a numbered list of meanings, answer with the number alone."""

_GOAL = "Find something that is not alive, focus on it, and then move it to the red box in the kitchen."
_OPENING = """\
This room is called the hallway. In it, you see:
\tthe agent
\ta substance called air
\ta picture
You also see:
\tA door to the kitchen (that is {door})"""


@cache
def briefing(protocol: str, step_limit: int | None) -> Briefing:
    travel = "\n- teleport to PLACE: get to any place at once" if protocol == "r3l" else ""
    more = f"\n- {LIST_ACTIONS}: list the commands" if protocol == "agentboard" else ""
    rules = _RULES.format(travel=travel, more=more)
    if protocol == "r3l":  # whose agents get no example
        ends = f"The same command three times in a row ends the episode. You have {step_limit} steps."
        return Briefing(f"{rules}\n{ends}", form="first action")

    turns = [
        Turn("focus on picture", "You focus on the picture.", "A picture is not alive, so it will do."),
        Turn("pick up picture", "You move the picture to the inventory.", "I have to carry it to the kitchen."),
        Turn("go to kitchen", "You move to the kitchen.", "The box is in the kitchen."),
        Turn("move picture to red box", "You move the picture to the red box.", "This is the box that the task names."),
    ]
    if protocol == "native":
        turns.insert(2, Turn("open door to kitchen", "The door is now open.", "The door is closed."))
    opening = _OPENING.format(door="closed" if protocol == "native" else "open")
    return Briefing(rules, _GOAL, opening, tuple(turns), "first action")
