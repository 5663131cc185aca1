"""The rules and one worked example for each task type, for models that were never trained here."""

from functools import cache

from unstuck.envs.alfworld.game import NEW_WORDING, TREATMENTS, Wording
from unstuck.envs.base import Briefing, Turn

_RULES = """\
You are in a room of a house, and you act by typing one command at a time. The commands are:
- go to RECEPTACLE: walk there and see what is on it
- open RECEPTACLE, close RECEPTACLE: a closed receptacle hides what it holds
- take OBJECT from RECEPTACLE: you can carry one object at a time
- {put}: set down what you carry
- clean OBJECT with sinkbasin 1, heat OBJECT with microwave 1, cool OBJECT with fridge 1: stand there, carrying it
- use LAMP: switch on a lamp where you stand
- examine THING, look, inventory: see things again{more}
Name each thing with its number, as in "drawer 2". "Nothing happens." means that the command was not possible."""

_OPENING = (
    "You are in the middle of a room. Looking quickly around you, you see a cabinet 1, a countertop 1, "
    "a fridge 1, a microwave 1, a sidetable 1, and a sinkbasin 1."
)


@cache
def briefing(kind: str, wording: Wording, protocol: str, step_limit: int | None) -> Briefing:
    more = "\n- check valid actions: list what is possible now" if protocol == "agentboard" else ""
    rules = _RULES.format(put=wording.put.format(o="OBJECT", r="RECEPTACLE"), more=more)
    if protocol == "r3l":  # whose agents get no example
        ends = "A command that is not valid ends the episode, and so does the same command three times in a row."
        return Briefing(f"{rules}\n{ends} You have {step_limit} steps.")

    def go(thought: str, r: str, view: str) -> Turn:
        arrival = f"{wording.arrive.format(r=r)} " if wording.arrive == NEW_WORDING.arrive else ""
        return Turn(f"go to {r}", arrival + view, thought)

    def take(thought: str, o: str, r: str) -> Turn:
        return Turn(f"take {o} from {r}", f"You pick up the {o} from the {r}.", thought)

    def deliver(o: str, view: str) -> list[Turn]:
        names = {"o": o, "r": "sidetable 1"}
        return [
            go("Now it has to get to the sidetable.", "sidetable 1", f"On the sidetable 1, you see {view}."),
            Turn(wording.put.format(**names), wording.did_put.format(**names), "This is the place."),
        ]

    counter = "On the countertop 1, you see a cup 2, a cup 1, and a fork 1."
    turns = [
        go("Cups are often left on a countertop.", "countertop 1", counter),
        take("There is a cup here.", "cup 1", "countertop 1"),
    ]
    if kind == "look":
        goal = "look at cup under the desklamp."
        turns.append(go("I still need a lamp.", "sidetable 1", "On the sidetable 1, you see a desklamp 1."))
        turns.append(Turn("use desklamp 1", "You turn on the desklamp 1.", "With the cup in hand, I switch it on."))
    elif kind in TREATMENTS:
        goal = f"{kind} some cup and put it in sidetable."
        r = f"{TREATMENTS[kind][0]} 1"
        view = f"On the {r}, you see nothing." if kind == "clean" else f"The {r} is closed."
        turns.append(go(f"To {kind} it I must stand at the {r}.", r, view))
        turns.append(Turn(f"{kind} cup 1 with {r}", f"You {kind} the cup 1 using the {r}.", "One command does it."))
        turns += deliver("cup 1", "nothing")
    else:
        goal = f"put {'two' if kind == 'two' else 'a'} cup in sidetable."
        turns += deliver("cup 1", "nothing")
    if kind == "two":
        turns.append(
            go("I saw another cup before.", "countertop 1", "On the countertop 1, you see a cup 2, and a fork 1.")
        )
        turns += [take("That is the second one.", "cup 2", "countertop 1"), *deliver("cup 2", "a cup 1")]

    return Briefing(rules, goal, _OPENING, tuple(turns))
