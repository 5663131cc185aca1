"""A scripted player that sees only what an agent sees: the goal, the transcript and the valid actions.

It searches the likeliest places first, by general knowledge of homes. It keeps no state of its own, so it can
take over any episode at any step, whoever played before.
"""

import re
from collections.abc import Iterable

from unstuck.envs.alfworld.furniture import RECEPTACLES, TRAITS
from unstuck.envs.alfworld.game import TREATMENTS, Goal, type_of
from unstuck.envs.base import Situation, Turn
from unstuck.errors import InputError

_NAME = re.compile(r"[a-z]+ \d+")
_VIEW = re.compile(r"(?:On the (\w+ \d+)|The (\w+ \d+) is open\. In it), you see (.*)")
_DEED = re.compile(r"You (pick up|put|move|clean|heat|cool) the (\w+ \d+) \S+ the (\w+ \d+)")
_SENTENCE = re.compile(
    r"(put|find|look at|examine|clean|heat|cool)(?: (a|some|the|two))?(?: (clean|hot|cool))? (\w+) "
    r"(?:and put \w+ in|in|on|under the|with the) (\w+)\.?"
)


class _Memory:
    def __init__(self, history: Iterable[Turn]) -> None:
        self.seen: dict[str, list[str]] = {}
        self.held: str | None = None
        self.treated: set[tuple[str, str]] = set()
        for action, observation, *_ in history:
            # AgentBoard's `look` repeats an old view.
            if action != "look" and (view := _VIEW.search(observation)):
                self.seen[view[1] or view[2]] = _NAME.findall(view[3])
            elif deed := _DEED.match(observation):
                verb, o, r = deed.groups()
                if verb == "pick up":
                    self.held = o
                    if r in self.seen:
                        self.seen[r] = [other for other in self.seen[r] if other != o]
                elif verb in TREATMENTS:
                    self.treated -= set() if verb == "clean" else {("heat", o), ("cool", o)}
                    self.treated.add((verb, o))
                else:
                    self.held = None
                    self.seen.setdefault(r, []).append(o)

    def count(self, r: str, thing: str) -> int:
        return sum(type_of(o) == thing for o in self.seen.get(r, ()))


def act(situation: Situation) -> tuple[str, str]:
    """A thought and a valid action."""
    kind, thing, target = _read_goal(situation.goal)
    memory, actions = _Memory(situation.history), situation.actions
    held = memory.held
    here = [name for a in actions if a.startswith("examine ") and (name := a.removeprefix("examine ")) != held]
    everywhere = here + [a.removeprefix("go to ") for a in actions if a.startswith("go to ")]
    everywhere.sort(key=lambda r: (r not in here, type_of(r), len(r), r))

    def offered(*starts: str, end: str = "") -> str | None:
        return next((a for a in actions if a.startswith(starts) and a.endswith(end)), None)

    def reach(r: str) -> str:
        return next(a for a in (f"go to {r}", f"open {r}", f"examine {r}") if a in actions)

    def search(wanted: str, leave: str | None = None) -> tuple[str, str]:
        places = [r for r in everywhere if r != leave]
        if known := [r for r in places if memory.count(r, wanted)]:
            return f"I saw a {wanted} at {known[0]}.", reach(known[0])
        best = max(places, key=lambda r: (r not in memory.seen, promise(r, wanted)))
        return f"I have not found a {wanted} yet. It may be at {best}.", reach(best)

    def promise(r: str, wanted: str) -> float:
        """The odds of finding `wanted` in r, for each step that looking takes."""
        pull, holds = RECEPTACLES.get(type_of(r), (1.0, frozenset()))
        # A task that only moves an object would be over already if the object were at its target.
        unlikely = wanted not in holds or (type_of(r) == target and kind not in TREATMENTS)
        if r in here and type_of(r) not in TRAITS["openable"]:
            return 0.0  # its contents show among the valid actions
        return pull * (0.02 if unlikely else 1.0) / ((r not in here) + (type_of(r) in TRAITS["openable"]))

    targets = [r for r in everywhere if type_of(r) == target]
    # Both objects of a pair must end in the same receptacle.
    goal_place = max(targets, key=lambda r: memory.count(r, thing) * (kind == "two"), default=None)

    if held is None:
        leave = goal_place if kind == "two" else None
        for action in actions:
            if action.startswith(f"take {thing} ") and not action.endswith(f" {leave}"):
                return f"Here is a {thing}.", action
        return search(thing, leave)
    if type_of(held) != thing:
        fitting = (r for r in everywhere if r not in here and type_of(held) in RECEPTACLES.get(type_of(r), (0, ()))[1])
        closed = offered("open ")
        return f"I do not need the {held}.", offered("put ", "move ") or closed or reach(next(fitting, everywhere[-1]))
    if kind == "look":
        lamp = offered(f"use {target} ")
        return (f"I have the {thing}, and the lamp is here.", lamp) if lamp else search(target)
    if kind in TREATMENTS and (kind, held) not in memory.treated:
        appliance = next(r for r in everywhere if type_of(r) == TREATMENTS[kind][0])
        return f"I must {kind} the {thing} with the {appliance}.", offered(f"{kind} ") or reach(appliance)
    assert goal_place is not None  # a solvable game has its target
    return f"The {thing} belongs in the {target}.", offered("put ", "move ", end=f" {goal_place}") or reach(goal_place)


def _read_goal(sentence: str) -> Goal:
    match = _SENTENCE.fullmatch(sentence.strip().lower())
    if match is None:
        raise InputError(f"the expert knows only ALFWorld's templated goals, not {sentence!r}")
    verb, amount, state, thing, target = match.groups()
    if verb in ("look at", "examine"):
        return Goal("look", thing, target)
    if verb in TREATMENTS or state:
        return Goal("heat" if state == "hot" else state or verb, thing, target)
    return Goal("two" if amount == "two" else "place", thing, target)
