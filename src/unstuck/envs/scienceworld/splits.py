"""Which tasks there are. A task is a type and the number of a variation, so listing them needs no simulator."""

from itertools import zip_longest
from pathlib import Path

from unstuck.envs.labels import Label, read_labels
from unstuck.errors import unknown

Key = tuple[str, int]

# How many variations each type has, for the types that R3L trains on and for those that it tests on.
_SEEN = {
    "boil": 30,
    "melt": 30,
    "change-the-state-of-matter-of": 30,
    "use-thermometer": 540,
    "measure-melting-point-known-substance": 436,
    "power-component": 20,
    "test-conductivity": 900,
    "find-living-thing": 300,
    "find-plant": 300,
    "grow-plant": 126,
    "chemistry-mix": 32,
    "chemistry-mix-paint-secondary-color": 36,
    "lifespan-shortest-lived": 125,
    "identify-life-stages-2": 10,
    "inclined-plane-determine-angle": 168,
    "inclined-plane-friction-named-surfaces": 1386,
    "mendelian-genetics-known-plant": 120,
}
_UNSEEN = {
    "freeze": 30,
    "measure-melting-point-unknown-substance": 300,
    "power-component-renewable-vs-nonrenewable-energy": 20,
    "test-conductivity-of-unknown-substances": 600,
    "find-non-living-thing": 300,
    "find-animal": 300,
    "grow-fruit": 126,
    "chemistry-mix-paint-tertiary-color": 36,
    "lifespan-longest-lived": 125,
    "lifespan-longest-lived-then-shortest-lived": 125,
    "identify-life-stages-1": 14,
    "inclined-plane-friction-unnamed-surfaces": 162,
    "mendelian-genetics-unknown-plant": 480,
}
VARIATIONS = _SEEN | _UNSEEN

# In AgentBoard's order.
_AGENTBOARD = (
    ("lifespan-longest-lived", (5, 6, 7)),
    ("lifespan-longest-lived-then-shortest-lived", (5, 6, 7)),
    ("lifespan-shortest-lived", (5, 6, 7)),
    ("measure-melting-point-known-substance", (5, 6, 7)),
    ("measure-melting-point-unknown-substance", (5, 6, 7)),
    ("use-thermometer", (5, 6, 7)),
    ("freeze", (6,)),
    ("identify-life-stages-1", (6, 7)),
    ("chemistry-mix-paint-tertiary-color", (5, 6, 7)),
    ("find-animal", (5, 6, 7)),
    ("find-living-thing", (5, 6, 7)),
    ("find-non-living-thing", (5, 6, 7)),
    ("boil", (5, 6, 7, 8)),
    ("change-the-state-of-matter-of", (5, 6, 7, 8)),
    ("chemistry-mix", (5, 6, 7)),
    ("chemistry-mix-paint-secondary-color", (5, 6, 7)),
    ("use-thermometer", (0, 1, 2)),
    ("lifespan-longest-lived", (0, 1, 2)),
    ("lifespan-longest-lived-then-shortest-lived", (0, 1, 2)),
    ("lifespan-shortest-lived", (0, 1, 2)),
    ("measure-melting-point-known-substance", (0, 1, 2)),
    ("measure-melting-point-unknown-substance", (0, 1, 2)),
    ("identify-life-stages-1", (0, 1, 2)),
    ("find-animal", (20, 21, 22)),
    ("find-living-thing", (20, 21, 22)),
    ("find-non-living-thing", (20, 21, 22)),
    ("lifespan-longest-lived", (20, 21, 22)),
    ("lifespan-longest-lived-then-shortest-lived", (20, 21, 22)),
    ("lifespan-shortest-lived", (20, 21, 22)),
    ("measure-melting-point-known-substance", (20, 21)),
    ("use-thermometer", (21, 22)),
)


def _mixed(variations: dict[str, range]) -> list[Key]:
    """The types take turns, so that the first few tasks of a split are a sample of it."""
    rounds = zip_longest(*([(kind, number) for number in numbers] for kind, numbers in variations.items()))
    return [key for keys in rounds for key in keys if key]


SPLITS = {
    "agentboard": [(kind, number) for kind, numbers in _AGENTBOARD for number in numbers],
    "train": _mixed({kind: range(count // 2) for kind, count in _SEEN.items()}),
    "validation": _mixed({kind: range(count // 2, count) for kind, count in _SEEN.items()}),
    "test": _mixed({kind: range(count // 2) for kind, count in _UNSEEN.items()}),
}
# Half of AgentBoard's tasks are in R3L's training split, and the defaults must not evaluate on what they trained on.
SPLITS["train_apart"] = [key for key in SPLITS["train"] if key not in SPLITS["agentboard"]]


def labelled_tasks(path: Path) -> dict[Key, Label]:
    labels: dict[Key, Label] = {}
    for label in read_labels(path, "scienceworld"):
        row = label.row
        kind, number = (row.text(row.need([f"additional_info.{name}", name])).lower() for name in ("env_name", "var"))
        if kind not in VARIATIONS:
            raise row.error(str(unknown("task type", kind, VARIATIONS)))
        numbers = {str(one): one for one in range(VARIATIONS[kind])}
        if (variation := numbers.get(number.removesuffix(".0"))) is None:
            raise row.error(f"{kind} has variations 0 to {len(numbers) - 1}, and no {number[:20]!r}")
        if (kind, variation) in labels:
            raise row.error(f"variation {variation} of {kind} is labelled twice; keep one row")
        labels[kind, variation] = label
    return labels
