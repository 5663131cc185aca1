"""The papers' figures, beside runs with the same model, environment, protocol, split and selector or method."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache
from math import isnan
from pathlib import Path, PurePath
from typing import Any

from unstuck.analysis.arms import Arm
from unstuck.analysis.parts import Cell, Column, Table, percent
from unstuck.analysis.runs import Run
from unstuck.runs.folder import Record

_TITLE = "Beside the paper"


def beside_evaluations(arms: Sequence[Arm], runs: Sequence[Run]) -> Table | None:
    """R3L's figures are of trained models: an evaluation has one if the run that trained its model is among `runs`."""
    selected: list[list[Cell]] = []
    trained: list[list[Cell]] = []
    trainings = {path: run for run in runs if run.command == "train" for path in (run.folder, run.folder / "final")}
    for arm in arms:
        run, s = arm.run, arm.run.settings
        if found := _find("reflect-reverse", run.model, arm.select, s, s["split"]):
            (success, progress), departures = found
            ours = [percent(arm.result[f"{rate}_rate"]) for rate in ("success", "progress")]
            if run.config.get("progress_name", "subgoals") != "subgoals" or ours[1] is None:
                ours[1], departures = None, [*departures, "no subgoal labels"]
            selected.append([arm.label, ours[0], success, ours[1], progress, ", ".join(departures + _cut(run))])
        training = trainings.get(Path(run.model).expanduser().resolve()) if run.model else None
        if arm.select != "sample" or (training and not _trained_as_published(training, s["env"])):
            continue
        model, method = (training.model, method_name(training)) if training else (run.model, "untrained")
        if found := _find("r3l", model, method, s, s["split"]):
            departures = found[1] + _cut(run) + (_changes(training) if training else [])
            trained.append([arm.label, method, arm.result["reward"], found[0], ", ".join(departures)])
    if not selected:
        return _rewards(trained)
    names = ("success %", "paper's success %", "progress %", "paper's progress %")
    columns = [Column("selector"), *(Column(name, ".2f") for name in names), Column("this run has")]
    note = f"{_papers()['reflect-reverse']['source']}: means over two temperatures and three seeds."
    return Table.of(_TITLE, note, columns, selected)


def beside_training(runs: Sequence[Run]) -> Table | None:
    rows: list[list[Cell]] = []
    for run in runs:
        s, method = run.settings, method_name(run)
        found = _find("r3l", run.model, method, s, s["eval_split"])
        if found and run.evaluations and _trained_as_published(run, s["env"]):
            last = run.evaluations[-1]
            departures = [f"{last['step']} training steps", f"{last['episodes']} held-out tasks", *found[1]]
            rows.append([run.name, method, last["reward"], found[0], ", ".join(departures + _changes(run))])
    return _rewards(rows)


def method_name(run: Run) -> str:
    without = " and ".join(part for part in ("reflect", "credit", "positive") if not run.settings[part])
    return f"{run.settings['method']}{without and ' without '}{without}"


@cache
def _papers() -> Record:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def _find(name: str, model: str, row: str, s: Record, split: str | None) -> tuple[Any, list[str]] | None:
    """The paper's figure, and how the run's rules depart from the paper's. A model is told by its id's or folder's
    last part."""
    paper, benchmark = _papers()[name], s.get("benchmark") if s["env"] == "math" else s["env"]
    rows = {known.lower(): own for known, own in paper["models"].items()}.get(PurePath(model).name.lower(), {})
    if row not in rows or benchmark not in paper["benchmarks"] or s["protocol"] != paper["protocol"]:
        return None
    column = paper["benchmarks"].index(benchmark)
    figure = rows[row][column]
    if not re.fullmatch(paper["splits"][column], split or "") or (isinstance(figure, float) and isnan(figure)):
        return None
    departures = {
        f"a budget of {s['max_steps']} steps": s["max_steps"] != paper["max_steps"][column],
        f"{s.get('products')} products": benchmark == "webshop" and s.get("products", 0) < 1_000_000,
        "its own 300 problems": benchmark == "dapo",
    }
    return figure, [departure for departure, holds in departures.items() if holds]


def _trained_as_published(training: Run, env: str) -> bool:
    s = training.settings
    if (s["env"], s["protocol"]) != (env, "r3l"):
        return False
    return bool(s.get("benchmark") == "dapo" if env == "math" else s["split"] in ("train", "r3l_train"))


def _cut(run: Run) -> list[str]:
    limit = run.settings["limit"]
    return [f"--limit {limit}"] * bool(limit) + ["not finished"] * (not run.finished)


def _changes(training: Run) -> list[str]:
    papers = {"lora": None, "tasks": 96, "group": 8, "lr": 1e-6, "alpha": 3.0, "sync": 1}
    papers |= {"pivot": None, "repeat_penalty": None}
    return [
        f"--{key.replace('_', '-')} {own}"
        for key, value in papers.items()
        if (own := training.settings.get(key)) != value
    ]


def _rewards(rows: Sequence[Sequence[Cell]]) -> Table | None:
    columns = [Column("run"), Column("method"), Column("reward", ".3f"), Column("paper's reward", ".3f")]
    note = f"{_papers()['r3l']['source']}: one run each. Untrained models' are from the authors' replies to reviewers."
    return Table.of(_TITLE, note, [*columns, Column("this run has")], rows)
