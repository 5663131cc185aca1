"""The rules and one worked example, for models that were never trained here."""

from unstuck.envs.base import Briefing, Turn

GOAL = "Play the story to its end, and score as many points as you can."

_RULES = """\
You are playing a text adventure, and you act by typing one short command at a time. Most games know these:
- north, south, east, west, northeast and so on, up, down, in, out: move
- look, inventory, examine THING, read THING, search THING: see things
- take THING, drop THING, put THING in THING, put THING on THING, wear THING
- open THING, close THING, unlock THING with THING, push THING, pull THING, turn on THING
- ask PERSON about TOPIC, give THING to PERSON, show THING to PERSON
- wait: let time pass{more}
Use the words that the game uses. If it does not understand a command, try a simpler one. You cannot save or restore."""

_OPENING = "Boathouse Oars hang on the walls. A tackle box stands by the door to the east, which is locked."
_EXAMPLE = (
    Turn("open box", "You open the tackle box, and find a brass key.", "The key may be hidden nearby."),
    Turn("take key", "Taken.", "That should fit the door."),
    Turn("unlock door with key", "You unlock the door, and it swings open.", "Now I can try it."),
    Turn("east", "Jetty A rowing boat bobs at the end of the planks.", "The way is free."),
)


def briefing(protocol: str) -> Briefing:
    more = "\n- check valid actions: list the commands that change something now" if protocol == "agentboard" else ""
    return Briefing(_RULES.format(more=more), "Get out of the boathouse.", _OPENING, _EXAMPLE, form="first action")
