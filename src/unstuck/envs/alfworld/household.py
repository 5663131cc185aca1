"""The `household` environment: seeded rooms and goals of ALFWorld's six task types, with no download.

A task's id seeds everything. The goal is drawn first and the room is built around it, so every task can be won.
Half of the games use each of ALFWorld's two wordings.
"""

import re
from collections.abc import Sequence
from functools import cache, partial
from random import Random

from unstuck.envs.alfworld.env import Interpreter, Subgoals
from unstuck.envs.alfworld.furniture import FIXED, RECEPTACLES, ROOMS, TRAITS
from unstuck.envs.alfworld.game import NEW_WORDING, OLD_WORDING, TREATMENTS, Fact, Game, Goal, type_of
from unstuck.envs.alfworld.reader import build_game
from unstuck.envs.base import Generated, Task
from unstuck.errors import unknown

SPLITS = {"train": 1_000_000, "test": 200}

# ALFWorld's goal sentences, and the rooms in which each task type is set.
_KINDS = {
    "place": (("put a {} in {}.", "put some {} on {}."), ("kitchen", "living room", "bedroom", "bathroom")),
    "two": (
        ("put two {} in {}.", "find two {} and put them in {}."),
        ("kitchen", "living room", "bedroom", "bathroom"),
    ),
    "look": (("look at {} under the {}.", "examine the {} with the {}."), ("bedroom", "bedroom", "living room")),
    "clean": (("put a clean {} in {}.", "clean some {} and put it in {}."), ("kitchen", "kitchen", "bathroom")),
    "heat": (("put a hot {} in {}.", "heat some {} and put it in {}."), ("kitchen",)),
    "cool": (("put a cool {} in {}.", "cool some {} and put it in {}."), ("kitchen",)),
}


class Household(Interpreter):
    default_split = validation_split = "test"

    def tasks(self, split: str) -> Sequence[Task]:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return Generated(partial(_task, split), range(SPLITS[split]))

    def load(self, task: Task) -> tuple[Game, Subgoals]:
        rng = Random(task.id)
        room, goal, sentence = _draw_goal(rng)
        names, facts = _furnish(rng, room, goal)
        wording = rng.choice([OLD_WORDING, NEW_WORDING])
        return build_game(sentence, goal, wording, None, names, facts), _subgoals(goal)


def _task(split: str, number: int) -> Task:
    task_id = f"{split}/{number}"
    _, goal, sentence = _draw_goal(Random(task_id))
    return Task(task_id, sentence, goal.kind)


def _draw_goal(rng: Random) -> tuple[str, Goal, str]:
    kind = rng.choice(list(_KINDS))
    sentences, rooms = _KINDS[kind]
    room = rng.choice(rooms)
    (goal,) = rng.choices(*_goals(room, kind))
    return room, goal, rng.choice(sentences).format(goal.thing, goal.target)


@cache
def _goals(room_name: str, kind: str) -> tuple[list[Goal], list[float]]:
    """Every goal of a kind that makes sense in a room, and its odds."""
    room = ROOMS[room_name]
    appliance, able, _ = TREATMENTS.get(kind, ("", "", ""))
    goals, odds = [], []
    for thing in room.usual + room.occasional:
        if thing in FIXED or (able and thing not in TRAITS[able]):
            continue
        homes = _homes(room_name, thing)
        # The object has to start somewhere other than the target.
        targets = ["desklamp"] if kind == "look" else [r for r in homes if r != appliance and len(homes) > 1]
        for target in targets:
            goals.append(Goal(kind, thing, target))
            odds.append((1.0 if thing in room.usual else 0.4) / len(targets))
    return goals, odds


@cache
def _homes(room: str, thing: str) -> list[str]:
    return [r for r in ROOMS[room].receptacles if thing in RECEPTACLES[r].holds]


def _furnish(rng: Random, room_name: str, goal: Goal) -> tuple[list[str], list[Fact]]:
    """The names in listing order, and the opening facts."""
    room = ROOMS[room_name]
    counts = {
        r: round(rng.triangular(least - 0.49, most + 0.49, least))
        for r, (chance, least, most) in room.receptacles.items()
        if rng.random() < chance
    }
    things = {o: rng.randint(1, 3) for o in room.usual} | {
        o: rng.randint(1, 2) for o in room.occasional if rng.random() < 0.25
    }
    things[goal.thing] = rng.randint(2 if goal.kind == "two" else 1, 3)
    if goal.kind == "look":
        things[goal.target] = 1
    else:
        counts.setdefault(goal.target, 1)

    def homes(thing: str) -> list[str]:
        solved = goal.target if thing == goal.thing and goal.kind not in TREATMENTS else None
        return [r for r in _homes(room_name, thing) if r != solved]

    for needed in (goal.thing, goal.target):
        if needed in things and not counts.keys() & homes(needed):
            counts[rng.choice(homes(needed))] = 1

    receptacles = {r: [f"{r} {n}" for n in range(counts[r], 0, -1)] for r in sorted(counts)}
    names = [name for same in receptacles.values() for name in same]
    numbers = rng.sample(range(1, len(names) + 20), len(names))
    spots: dict[str, str] = {}
    for name, number in zip(names, numbers, strict=True):
        # As in real rooms, stacked drawers and the like are at times reached from one spot.
        neighbours = [other for other in receptacles[type_of(name)] if other in spots]
        stacked = len(neighbours) > 1 and rng.random() < 0.15
        spots[name] = spots[rng.choice(neighbours)] if stacked else f"loc {number}"
    facts: list[Fact] = [("atlocation", "agent", "the middle")]
    for name in names:
        facts += [("receptacletype", name, type_of(name)), ("receptacleatlocation", name, spots[name])]

    for thing, count in sorted(things.items()):
        places = [name for r in homes(thing) for name in receptacles.get(r, ())]
        if not places:
            continue
        facts += [("cancontain", r, thing) for r in _homes(room_name, thing)]
        count = 1 if thing in FIXED else count
        chosen = rng.choices(places, [RECEPTACLES[type_of(name)].pull for name in places], k=count)
        for n, place in zip(range(count, 0, -1), chosen, strict=True):
            name = f"{thing} {n}"
            names.append(name)
            facts += [
                ("objecttype", name, thing),
                ("inreceptacle", name, place),
                ("objectatlocation", name, spots[place]),
            ]
    facts += [(trait, name) for name in names for trait in _traits(type_of(name))]
    return names, facts


@cache
def _traits(kind: str) -> list[str]:
    movable = kind not in FIXED and kind not in RECEPTACLES
    return [trait for trait, kinds in TRAITS.items() if kind in kinds] + ["pickupable"] * movable


@cache
def _subgoals(goal: Goal) -> Subgoals:
    """Program-made labels after AgentBoard's pattern: see the object, take it, then the task type's own step."""
    kind, thing, target = goal
    patterns = [rf"\ba {thing} \d", rf"You pick up the {thing} \d"]
    if kind == "look":
        patterns.append(rf"\ba {target} \d")
    elif kind == "two":
        patterns.append(rf"You put the {thing} \d+ in/on the {target} \d")
    elif kind in TREATMENTS:
        patterns.append(rf"You {kind} the {thing} \d")
    return tuple(map(re.compile, patterns))
