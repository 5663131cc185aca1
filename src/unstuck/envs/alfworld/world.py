"""ALFWorld's rules, as pure functions of a game and a state.

The text matches the stock engine's to the letter, quirks included; `reader` admits only games with these rules.
"""

from collections.abc import Iterable, Sequence

from unstuck.envs.alfworld.game import TREATMENTS, Game, State

Command = tuple[str, str, str]
"""A verb, an object and a receptacle; "" where the verb takes none."""

NOTHING_HAPPENS = "Nothing happens."
_ROOM = "You are in the middle of a room. Looking quickly around you, you see {}."


def commands(game: Game, state: State) -> dict[str, Command]:
    """The admissible commands, by their text."""
    traits, held = game.traits, state.held
    found: dict[str, Command] = {"look": ("look", "", ""), "inventory": ("inventory", "", "")}
    if game.help is not None:
        found["help"] = ("help", "", "")
    for r, spot in game.spots.items():
        if spot != state.at:
            found[f"go to {r}"] = ("go", "", r)
            continue
        found[f"examine {r}"] = ("examine", "", r)
        closed = _closed(game, state, r)
        if ("openable", r) in traits:
            verb = "open" if closed else "close"
            found[f"{verb} {r}"] = (verb, "", r)
        for o in state.contents[r]:
            if ("toggleable", o) in traits:
                found[f"use {o}"] = ("use", o, r)
            if not held and not closed and ("pickupable", o) in traits:
                found[f"take {o} from {r}"] = ("take", o, r)
        if held:
            if not closed and ("cancontain", game.types[r], game.types[held]) in traits:
                found[game.wording.put.format(o=held, r=r)] = ("put", held, r)
            for verb, (appliance, able, _) in TREATMENTS.items():
                if game.types[r] == appliance and (able, held) in traits:
                    found[f"{verb} {held} with {r}"] = (verb, held, r)
    if held:
        found[f"examine {held}"] = ("examine", held, "")
        if game.types[held] in ("knife", "butterknife"):
            for o in state.nearby.get(state.at, ()):
                if ("sliceable", o) in traits:
                    found[f"slice {o} with {held}"] = ("slice", o, "")
    return found


def apply(game: Game, state: State, command: Command) -> tuple[State, str]:
    """The state after an admissible command, and the game's answer."""
    verb, o, r = command
    facts = state.facts
    match verb:
        case "go":
            arrival = game.wording.arrive.format(spot=game.spots[r], r=r)
            return state._replace(at=game.spots[r]), f"{arrival} {_receptacle(game, state, r)}"
        case "open":
            state = state._replace(facts=facts | {("opened", r)})
            return state, f"You open the {r}. {_receptacle(game, state, r)}"
        case "close":
            return state._replace(facts=facts - {("opened", r)}), f"You close the {r}."
        case "take":
            contents, nearby = _without(state.contents, r, o), _without(state.nearby, state.at, o)
            state = State(state.at, o, contents, nearby, facts | {("taken", o, r)})
            return state, f"You pick up the {o} from the {r}."
        case "put":
            contents, nearby = _with(game, state.contents, r, o), _with(game, state.nearby, state.at, o)
            state = State(state.at, None, contents, nearby, facts - {("taken", o, r)})
            return state, game.wording.did_put.format(o=o, r=r)
        case "clean" | "heat" | "cool":
            undone = set() if verb == "clean" else {("ishot", o), ("iscool", o)}
            state = state._replace(facts=facts - undone | {(TREATMENTS[verb][2], o)})
            return state, f"You {verb} the {o} using the {r}."
        case "use":
            return state._replace(facts=facts | {("istoggled", o)}), f"You turn on the {o}."
        case "slice":
            return state._replace(facts=facts | {("issliced", o)}), f"You sliced the {o} with the {state.held}."
        case "examine":
            return state, _object(game, state, o) if o else _receptacle(game, state, r)
        case "inventory":
            return state, f"You are carrying: a {state.held}." if state.held else "You are not carrying anything."
        case "help":
            return state, game.help or ""
        case _:
            return state, _look(game, state)


def won(game: Game, state: State) -> bool:
    kind, thing, target = game.goal
    types = game.types
    if kind == "look":
        in_reach = (o for r in _here(game, state) for o in state.contents[r])
        return (
            state.held is not None
            and types[state.held] == thing
            and any(types[o] == target and ("istoggled", o) in state.facts for o in in_reach)
        )
    for r, objects in state.contents.items():
        if types[r] == target:
            placed = [o for o in objects if types[o] == thing]
            if kind in TREATMENTS:
                _, able, done = TREATMENTS[kind]
                placed = [o for o in placed if (able, o) in game.traits and (done, o) in state.facts]
            if len(placed) >= (2 if kind == "two" else 1):
                return True
    return False


def opening(game: Game) -> str:
    return _look(game, game.start) if _here(game, game.start) else _ROOM.format(_some(game.spots))


def _look(game: Game, state: State) -> str:
    here = _here(game, state)
    if not here:
        return _ROOM.format("nothing")
    # The stock engine knows "not in r" only of objects taken from r, and lists one once for each such r.
    loose = [o for o in state.nearby.get(state.at, ()) for r in here if ("taken", o, r) in state.facts]
    return f"You are facing the {_listing(here)}. Next to it, you see {_some(loose)}."


def _here(game: Game, state: State) -> list[str]:
    return [r for r, spot in game.spots.items() if spot == state.at]


def _closed(game: Game, state: State, r: str) -> bool:
    return ("openable", r) in game.traits and ("opened", r) not in state.facts


def _with(game: Game, lists: dict[str, tuple[str, ...]], key: str, o: str) -> dict[str, tuple[str, ...]]:
    return lists | {key: tuple(sorted({*lists.get(key, ()), o}, key=game.rank.__getitem__))}


def _without(lists: dict[str, tuple[str, ...]], key: str, o: str) -> dict[str, tuple[str, ...]]:
    return lists | {key: tuple(other for other in lists.get(key, ()) if other != o)}


def _receptacle(game: Game, state: State, r: str) -> str:
    if _closed(game, state, r):
        return f"The {r} is closed."
    lead = f"The {r} is open. In it" if ("openable", r) in game.traits else f"On the {r}"
    return f"{lead}, you see {_some(state.contents[r])}."


def _object(game: Game, state: State, o: str) -> str:
    if ("isreceptacleobject", o) in game.traits:
        inner = [fact[1] for fact in game.traits if fact[0] == "inreceptacleobject" and fact[2] == o]
        return f"This is a normal {o}. In it, you see {_some(sorted(inner, key=game.rank.__getitem__))}."
    words = [word for word in ("hot", "cool", "clean") if (f"is{word}", o) in state.facts]
    sliced = ("issliced", o) in state.facts
    if words == ["cool"] and not sliced:
        words = ["cold"]
    if words or sliced:
        return " ".join(filter(None, ["This is a", " and ".join(words), "sliced" * sliced, f"{o}."]))
    if ("istoggled", o) in state.facts:
        return f"This {o} is on."
    return f"There's nothing special about {o}."


def _some(names: Iterable[str]) -> str:
    return _listing([f"a {name}" for name in names])


def _listing(items: Sequence[str]) -> str:
    if len(items) < 2:
        return items[0] if items else "nothing"
    return f"{', '.join(items[:-1])}, and {items[-1]}"
