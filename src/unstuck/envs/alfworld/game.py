"""A game as plain data. Things go by the names that the player sees, such as "mug 2"."""

from dataclasses import dataclass
from typing import NamedTuple

Fact = tuple[str, ...]
"""A lower-cased PDDL predicate and its arguments."""

TREATMENTS = {
    # verb: the appliance, what an object must be to take it, what it is afterwards
    "clean": ("sinkbasin", "cleanable", "isclean"),
    "heat": ("microwave", "heatable", "ishot"),
    "cool": ("fridge", "coolable", "iscool"),
}


class Wording(NamedTuple):
    """The phrases that ALFWorld 0.4 changed. They live in each game file, not in the package."""

    arrive: str
    put: str
    did_put: str


OLD_WORDING = Wording("You arrive at {spot}.", "put {o} in/on {r}", "You put the {o} in/on the {r}.")
NEW_WORDING = Wording("You arrive at {r}.", "move {o} to {r}", "You move the {o} to the {r}.")


class Goal(NamedTuple):
    kind: str
    """place, two, look, clean, heat or cool."""
    thing: str
    target: str
    """The type of receptacle, or of lamp."""


class State(NamedTuple):
    """All that play changes. A step copies what it alters, so a state is its own snapshot."""

    at: str
    held: str | None
    contents: dict[str, tuple[str, ...]]
    """Receptacle -> objects, in listing order. An object can lie in two receptacles that overlap."""
    nearby: dict[str, tuple[str, ...]]
    """Spot -> objects, in listing order; this includes objects in no receptacle."""
    facts: frozenset[Fact]


@dataclass(frozen=True)
class Game:
    sentence: str
    goal: Goal
    wording: Wording
    help: str | None
    rank: dict[str, int]
    """Listings follow this order."""
    types: dict[str, str]
    spots: dict[str, str]
    """Receptacle -> the spot to stand at, in listing order. Receptacles can share one."""
    traits: frozenset[Fact]
    """Facts that never change."""
    start: State


def type_of(name: str) -> str:
    return name.partition(" ")[0]
