"""What training runs are compared by: the seeds of one recipe, and their curves."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unstuck.analysis.parts import percent, shorten
from unstuck.analysis.published import method_name
from unstuck.analysis.runs import Run
from unstuck.analysis.style import colour
from unstuck.evaluation.metrics import mean
from unstuck.runs.folder import Record

Line = NDArray[np.float64]
"""[points, 2]: x in rising order, and y."""

_IN_METHOD_NAME = ("method", "reflect", "credit", "positive")


class Recipe(NamedTuple):
    """Runs that differ in their seed alone."""

    runs: list[Run]
    label: str
    colour: str


def recipes(runs: Sequence[Run]) -> list[Recipe]:
    """Several seeds are named by the settings that set them apart from the others, and a lone run by its folder."""
    alike, seen = defaultdict(list), Counter[str]()
    for run in runs:
        own = run.settings | {"model": f"{run.model} {str(run.config['versions']['model'])[:6]}"}
        seen[key := json.dumps(own, sort_keys=True)] += 1
        own |= {"seed": None, "repeat": seen[key] if seen[key] > 1 else None}  # one seed twice is not two seeds
        alike[json.dumps(own, sort_keys=True)].append(run)
    settings: list[Record] = [json.loads(key) for key in alike]
    found: list[Recipe] = []
    for own, seeds in zip(settings, alike.values(), strict=True):
        name = [method_name(seeds[0]) if seeds[0].command == "train" else "sft"]
        name += [
            f"{key} {value}"
            for key, value in own.items()
            if len(seeds) > 1 and value is not None and key not in _IN_METHOD_NAME
            if any(other.get(key) != value for other in settings)
        ]
        label = f"{', '.join(name)} · {f'{len(seeds)} seeds' if len(seeds) > 1 else seeds[0].name}"
        found.append(Recipe(seeds, shorten(label, 160), colour(len(found) + 1)))
    return found


def reflects(run: Run) -> bool:
    """A critique is free text, and so neither valid nor invalid."""
    return run.command == "train" and bool(run.config["method"]["explorer"].startswith("reflect"))


def curve(run: Run, name: str) -> dict[int, float]:
    """A measure at each step that has it. Rates are in percent."""
    reflected = reflects(run)
    points = {}
    for line in run.evaluations if name == "held_out" else run.steps:
        match name:
            case "held_out":
                value = percent(line.get("success_rate"))
            case "validity":
                value = 100 * line["valid_reflections"] / line["reviews"] if reflected and line["reviews"] else None
            case "pivot":
                value = mean(line["pivots"])
            case "retry_trigger_rate" | "improvement_rate":
                value = percent(line[name]) if run.config["method"]["explorer"] != "bases" else None
            case _:
                value = line.get(name)
        if value is not None and np.isfinite(value):
            points[line["step"]] = value
    return points


def places(run: Run, axis: str) -> dict[int, int]:
    """Where each step lies on the axis: at its number, or at the tokens generated up to its end."""
    steps = [line["step"] for line in run.steps]
    ends = steps if axis == "step" else accumulate(line["tokens_generated"] for line in run.steps)
    return {0: 0} | dict(zip(steps, ends, strict=True))


def seed_lines(recipe: Recipe, name: str, axis: str) -> list[Line]:
    """A measure, for each seed that has it."""
    lines = []
    for run in recipe.runs:
        at = places(run, axis)
        # A run that is being written may have an evaluation whose step was not yet there to read.
        if known := [(at[step], value) for step, value in curve(run, name).items() if step in at]:
            lines.append(np.array(known, float))
    return lines


def mean_line(lines: Sequence[Line]) -> Line:
    """Seeds reach their steps after different numbers of tokens, so each is interpolated. The mean spans only what all
    of them span, or it would jump where one ends."""
    start, end = max((line[0, 0] for line in lines), default=1), min((line[-1, 0] for line in lines), default=0)
    if start > end:
        return np.empty((0, 2))
    x = np.unique(max(lines, key=len)[:, 0].clip(start, end))
    return np.column_stack([x, np.mean([np.interp(x, line[:, 0], line[:, 1]) for line in lines], 0)])
