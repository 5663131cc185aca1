"""The report's sections on `train` and `sft`. Runs share a figure only if they were given the same tasks and rules."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import stdev

from unstuck.analysis import training_figures as figures
from unstuck.analysis.curves import Recipe, curve, recipes, reflects
from unstuck.analysis.parts import Cell, Chart, Column, Section, Table, percent
from unstuck.analysis.published import beside_training, method_name
from unstuck.analysis.runs import Run
from unstuck.evaluation.metrics import mean
from unstuck.training.settings import SftSettings, TrainSettings

_RULES = {"env", "split", "protocol", "protocols", "max_steps", "labels", "kind"}
_OF_THE_LEARNER = {*TrainSettings.model_fields, *SftSettings.model_fields} - _RULES


def training_sections(runs: Sequence[Run]) -> Iterator[Section]:
    alike = defaultdict(list)
    for run in runs:
        if run.command != "eval" and (run.steps or run.evaluations):
            data = [run.config["versions"].get(key) for key in ("data", "held_out")]
            rules = {key: value for key, value in run.settings.items() if value and key not in _OF_THE_LEARNER}
            alike[json.dumps([run.command, data, rules], sort_keys=True)].append(run)
    for group in alike.values():
        s = group[0].settings
        if group[0].command == "sft":
            about = f"Examples from {group[0].config['sources'].get('data') or s['env']}."
            chart = Chart("Curves", "", partial(figures.curves, recipes(group), "step"))
            yield Section("SFT", about, [chart, _lessons(group)])
        else:
            about = f"{s['split']} split, {s['protocol']} protocol, at most {s['max_steps']} steps."
            yield Section(f"Training on {s['env']}", about, _parts(recipes(group)))


def total(run: Run, key: str) -> int | None:
    return sum(line[key] for line in run.steps) if all(key in line for line in run.steps) else None


def _parts(found: Sequence[Recipe]) -> list[Table | Chart | None]:
    runs, axes = [run for recipe in found for run in recipe.runs], ("step", "tokens")
    apart = "Thin lines are seeds, the thick one is their mean, and grey ones are the other panels' means."
    note = (
        "Base episodes are played without guidance. Tokens generated include reflections and retries. "
        "A mean of seeds goes as far as the shortest of them."
    )
    compared = len(runs) > 1 and any(run.evaluations for run in runs)
    return [
        Chart("Held-out success", apart, partial(figures.held_out, found)) if compared else None,
        _over_seeds(found) if len(found) < len(runs) else None,
        _results(runs),
        *(Chart("Curves", note, partial(figures.curves, found, axis), axis) for axis in axes),
        *(
            Chart(f"Base episodes of {recipe.label}", "", partial(figures.base_episodes, recipe, axis), axis)
            for recipe in found
            if any(run.steps for run in recipe.runs)
            for axis in axes
        ),
        _reflections(runs),
        beside_training(runs),
    ]


def _over_seeds(found: Sequence[Recipe]) -> Table | None:
    columns = [Column("recipe"), Column("finished seeds", ",")]
    columns += [Column(name, ".1f") for name in ("success before %", "success after %", "sd")]
    rows: list[list[Cell]] = []
    for recipe in found:
        runs = [run for run in recipe.runs if run.finished]
        rates = [list(points.values()) for run in runs if (points := curve(run, "held_out"))]
        before, after = [own[0] for own in rates], [own[-1] for own in rates]
        row: list[Cell] = [recipe.label, len(runs), mean(before), mean(after), stdev(after) if len(after) > 1 else None]
        rows.append([*row, mean(total(run, "tokens_generated") or 0 for run in runs)])
    note = "Means over the finished seeds, and the standard deviation of their success after training."
    return Table.of("Results over seeds", note, [*columns, Column("tokens generated", ",.0f")], rows)


def _results(runs: Sequence[Run]) -> Table | None:
    totals = {"episodes": "episodes", "errors": "errors", "tokens generated": "tokens_generated"}
    columns = [Column("run"), Column("model"), Column("method"), Column("steps", ","), Column("held-out tasks", ",")]
    columns += [Column(f"success {when} %", ".1f") for when in ("before", "after")] + [Column("at step", ",")]
    rows: list[list[Cell]] = []
    for run in runs:
        first, last = (run.evaluations[0], run.evaluations[-1]) if run.evaluations else ({}, {})
        row: list[Cell] = [run.name, run.model, method_name(run), len(run.steps), last.get("episodes")]
        row += [percent(first.get("success_rate")), percent(last.get("success_rate")), last.get("step")]
        rows.append(row + [total(run, key) for key in totals.values()])
    return Table.of("Results", "", columns + [Column(name, ",") for name in totals], rows)


def _reflections(runs: Sequence[Run]) -> Table | None:
    totals = {
        "reflections": "reviews",
        "valid": "valid_reflections",
        "failures called a success": "missed_failures",
        "successes retried": "retried_successes",
        "retries that diverged": "diverged",
    }
    rows: list[list[Cell]] = [
        [run.name, *(total(run, key) for key in totals.values())] for run in runs if reflects(run)
    ]
    return Table.of("Reflections", "", [Column("run"), *(Column(name, ",") for name in totals)], rows)


def _lessons(runs: Sequence[Run]) -> Table | None:
    columns = [Column("run"), Column("from"), Column("steps", ","), Column("first loss", ".3f")]
    rows: list[list[Cell]] = [
        [run.name, run.model, len(run.steps), run.steps[0]["loss"], run.steps[-1]["loss"]] for run in runs
    ]
    return Table.of("Results", "", [*columns, Column("last loss", ".3f")], rows)
