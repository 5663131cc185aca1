"""Reads a `game.tw-pddl` file: JSON that holds a PDDL domain, a PDDL problem and a text grammar.

`world` has the rules built in. So the domain, the grammar and the goal's form are recognised by fingerprint,
after setting aside the few parts that vary between ALFWorld's releases, and any other game is refused.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from unstuck.envs.alfworld.game import NEW_WORDING, OLD_WORDING, Fact, Game, Goal, State, Wording
from unstuck.errors import InputError

MAX_BYTES = 10_000_000  # the largest real games have about 0.15 MB

_DOMAIN = "12f8e07eea75ef3b"
_GRAMMAR = "f7cc147a0b832a3b"
_GOALS = {
    "a78e61c2f6f321a8": "clean",
    "b58e6008a1004b4b": "cool",
    "4f08d51e773a9133": "heat",
    "ef63e48994df346b": "look",
    "9b579bb51818e983": "place",
    "489cf48cada234b7": "two",
}
_CHANGING = {"opened", "isclean", "ishot", "iscool", "issliced", "istoggled"}
_SENTENCE = re.compile(r'"Your task is to: ((?:[^"\\]|\\.)*)"')
# Downloaded games write the help text in place; games made by the package put it in a rule of its own.
_HELP = re.compile(r'action help \{.*?"((?:\\n|\n)Available commands:[^"{}\[\]#]*)".*\}\s*$', re.DOTALL)
_HELP_ACTION = "(:actionhelp:parameters(?a-agent):precondition():effect(and(checked?a)))"


def read_game(path: Path) -> Game | None:
    """The game in a file, or None if the file marks it as unsolvable."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES:,} bytes")
        data = json.loads(path.read_bytes())
        if not data.get("solvable", True):
            return None
        return _parse(data["pddl_domain"], data["grammar"], data["pddl_problem"])
    except InputError as error:
        raise InputError(f"cannot play {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is cut short or is no ALFWorld game ({error!r}); download it again") from None


def build_game(
    sentence: str, goal: Goal, wording: Wording, help: str | None, names: Iterable[str], facts: Iterable[Fact]
) -> Game:
    """A game from its opening facts. `names` gives the listing order."""
    rank = {name: i for i, name in enumerate(names)}
    by_predicate: defaultdict[str, list[Fact]] = defaultdict(list)
    for fact in facts:
        by_predicate[fact[0]].append(fact)

    def pairs(predicate: str) -> list[tuple[str, str]]:
        return sorted({(a, b) for _, a, b in by_predicate.pop(predicate, ())}, key=lambda pair: rank[pair[0]])

    def group(predicate: str) -> dict[str, tuple[str, ...]]:
        groups: dict[str, tuple[str, ...]] = {}
        for thing, place in pairs(predicate):
            groups[place] = (*groups.get(place, ()), thing)
        return groups

    if "holds" in by_predicate:
        raise InputError("the player starts with something in hand, which ALFWorld's games never do")
    ((_, _, at),) = by_predicate.pop("atlocation")
    spots = dict(pairs("receptacleatlocation"))
    types = dict(pairs("objecttype") + pairs("receptacletype"))
    if "sink" in map(types.__getitem__, spots):
        raise InputError("it has a receptacle of type Sink, on whose use ALFWorld's releases disagree")
    contents = dict.fromkeys(spots, ()) | group("inreceptacle")
    changing = frozenset(fact for predicate in _CHANGING for fact in by_predicate.pop(predicate, ()))
    start = State(at, None, contents, group("objectatlocation"), changing)
    traits = frozenset(fact for same in by_predicate.values() for fact in same)
    return Game(sentence, goal, wording, help, rank, types, spots, traits, start)


def _parse(domain: str, grammar: str, problem: str) -> Game:
    sentence = _SENTENCE.search(grammar)
    if sentence is None or sentence[1].strip(" .") in ("", "UNKNOWN GOAL"):
        raise InputError("its goal sentence is empty")
    wording, help = _dialect(domain, grammar[: sentence.start()] + grammar[sentence.end() :])

    problem = _strip_comments(problem).lower()
    init, _, goal = problem[problem.index("(:init") :].partition("(:goal")
    if not goal or problem.count("(") != problem.count(")"):
        raise ValueError("its problem ends early")
    atoms = [atom.split() for atom in re.findall(r"\(([^()]+)\)", init)]
    atoms = [atom for atom in atoms if atom[0] not in ("distance", "total-cost")]
    names = _names({identifier for atom in atoms for identifier in atom[1:]})
    facts = [
        (atom[0], names[atom[1]], names[atom[2]]) if len(atom) > 2 else (atom[0], names[atom[1]]) for atom in atoms
    ]
    return build_game(json.loads(f'"{sentence[1]}"'), _goal(goal), wording, help, names.values(), facts)


def _names(identifiers: set[str]) -> dict[str, str]:
    """What the player calls each identifier, in listing order. Within a type, the first gets the highest number."""
    kinds = {i: i.partition("_bar_")[0] + "basin" * ("basin" in i) for i in identifiers if "_bar_" in i}
    left = Counter(kinds.values())
    names = {}
    for identifier in sorted(identifiers):
        if kind := kinds.get(identifier):
            names[identifier] = f"{kind} {left[kind]}"
            left[kind] -= 1
        else:
            names[identifier] = identifier.removesuffix("type")
    return names


def _goal(text: str) -> Goal:
    type_name = re.compile(r"(\w+)type\s*\)")
    kind = _GOALS.get(_fingerprint(type_name.sub(")", text)))
    types = list(dict.fromkeys(type_name.findall(text)))
    if kind is None or len(types) != 2:
        raise InputError("its goal is not one of ALFWorld's six task types")
    return Goal(kind, types[1], types[0]) if kind == "look" else Goal(kind, types[0], types[1])


@lru_cache(maxsize=8)  # all the games of a release share these two texts
def _dialect(domain: str, grammar: str) -> tuple[Wording, str | None]:
    rules = "".join(_strip_comments(domain).lower().split())
    help = _HELP.search(grammar)
    known = (_HELP_ACTION in rules) == bool(help)
    # No game has a Sink (see `build_game`), so whether one can clean makes no difference.
    rules = rules.replace(_HELP_ACTION, "").replace("(receptacletype?rsinktype)", "")
    if not known or _fingerprint(rules) != _DOMAIN:
        raise InputError("its rules (pddl_domain) are not ALFWorld's, and only those are built in")

    grammar = _HELP.sub("", grammar)
    phrases = []
    for old, new, fields in zip(OLD_WORDING, NEW_WORDING, ("{%s.name}", "{%s}", "{%s.name}"), strict=True):
        slots = {"o": fields % "o", "r": fields % "r", "spot": fields % "lend"}
        phrases.append(new if new.format(**slots) in grammar else old)
        grammar = grammar.replace(new.format(**slots), old.format(**slots))
    if _fingerprint(grammar) != _GRAMMAR:
        raise InputError("its wording (grammar) is not that of any ALFWorld release")
    return Wording(*phrases), help[1].replace("\\n", "\n").lstrip() if help else None


def _strip_comments(pddl: str) -> str:
    return re.sub(r";[^\n]*", "", pddl) if ";" in pddl else pddl


def _fingerprint(text: str) -> str:
    return sha256("".join(text.split()).encode()).hexdigest()[:16]
