"""The report's sections on `train` and `sft`. Runs share a figure only if they were given the same tasks and rules."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from unstuck.analysis.evaluation_figures import end_shares
from unstuck.analysis.parts import Cell, Chart, Column, Section, Table, percent
from unstuck.analysis.published import beside_training, method_name
from unstuck.analysis.runs import Run
from unstuck.analysis.style import colour, legend, panels
from unstuck.evaluation.metrics import mean
from unstuck.training.settings import SftSettings, TrainSettings

_RULES = {"env", "split", "protocol", "protocols", "max_steps", "labels", "kind"}
_OF_THE_LEARNER = {*TrainSettings.model_fields, *SftSettings.model_fields} - _RULES
_TITLES = {
    "train": {
        "reward": "Reward of base episodes",
        "held_out": "Held-out success, %",
        "entropy": "Entropy, nats a token",
        "grad_norm": "Gradient norm",
        "validity": "Valid reflections, %",
        "retry_trigger_rate": "Retry trigger rate, %",
        "improvement_rate": "Retries that beat their base, %",
        "pivot": "Mean pivot, turn",
        "mean_steps": "Steps in a base episode",
    },
    "sft": {"loss": "Loss", "grad_norm": "Gradient norm", "lr": "Learning rate"},
}
_POINTS = 200  # a longer curve is drawn as the means of so many stretches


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
            yield Section("SFT", about, [Chart("Curves", "", partial(_curves, group, "step")), _lessons(group)])
            continue
        note = "Base episodes are played without guidance. Tokens generated include reflections and retries."
        axes = ("step", "tokens")
        charts = [Chart("Curves", note, partial(_curves, group, axis), axis) for axis in axes]
        charts += [
            Chart(f"Base episodes of {run.name}", "", partial(_failures, run, axis), axis)
            for run in group
            if run.steps
            for axis in axes
        ]
        about = f"{s['split']} split, {s['protocol']} protocol, at most {s['max_steps']} steps."
        yield Section(
            f"Training on {s['env']}", about, [_results(group), *charts, _reflections(group), beside_training(group)]
        )


def curve(run: Run, name: str) -> dict[int, float]:
    """A measure at each step that has it. Rates are in percent."""
    reflects = _reflects(run)
    points = {}
    for line in run.evaluations if name == "held_out" else run.steps:
        match name:
            case "held_out":
                value = percent(line.get("success_rate"))
            case "validity":
                value = 100 * line["valid_reflections"] / line["reviews"] if reflects and line["reviews"] else None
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


def _curves(runs: Sequence[Run], axis: str) -> Figure:
    titles = _TITLES[runs[0].command]
    curves = {name: [curve(run, name) for run in runs] for name in titles}
    shown = [name for name in titles if any(curves[name])] or list(titles)[:1]
    figure, axes = panels(len(shown), height=2.55)
    for ax, name in zip(axes, shown, strict=True):
        for number, (run, points) in enumerate(zip(runs, curves[name], strict=True)):
            at = places(run, axis)
            # A run that is being written may have an evaluation whose step was not yet there to read.
            if known := [(at[step], value) for step, value in points.items() if step in at]:
                x, y = np.transpose([part.mean(0) for part in np.array_split(known, min(len(known), _POINTS))])
                label = run.name if run.command == "sft" else f"{method_name(run)} · {run.name}"
                ax.plot(x, y, color=colour(number + 1), label=label, marker="o" * (len(x) < 25), clip_on=False)
        ax.set_title(titles[name])
        if titles[name].endswith("%"):
            ax.set_ylim(0, 100)
        _name_axis(ax, axis)
    legend(figure, axes)
    return figure


def _failures(run: Run, axis: str) -> Figure:
    at = places(run, axis)
    stretches = np.array_split(np.arange(len(run.steps)), min(len(run.steps), _POINTS // 4))
    edges = [0, *(at[run.steps[stretch[-1]]["step"]] for stretch in stretches)]
    ends: list[dict[str, int]] = [defaultdict(int) for _ in stretches]
    pivots = np.zeros((1 + max((p for line in run.steps for p in line["pivots"]), default=-1), len(stretches)))
    for column, stretch in enumerate(stretches):
        for line in (run.steps[i] for i in stretch):
            np.add.at(pivots[:, column], np.array(line["pivots"], int), 1)
            for end, count in line["ends"].items():
                ends[column][end] += count

    figure, axes = panels(2 if pivots.size else 1, height=2.9)
    below = np.zeros(len(stretches))
    for end, shade, shares in end_shares(ends):
        axes[0].stairs(below + shares, edges, baseline=below, fill=True, color=shade, label=end, linewidth=0)
        below = below + shares
    axes[0].set(title="How they end, %", ylim=(0, 100))
    if pivots.size:
        shares_of_retries = 100 * pivots / np.maximum(pivots.sum(0), 1)
        mesh = axes[1].pcolormesh(edges, np.arange(len(pivots) + 1) - 0.5, shares_of_retries, cmap="Blues", vmin=0)
        figure.colorbar(mesh, label="% of retries").outline.set_visible(False)
        axes[1].set(title="Where their retries begin", ylabel="pivot, turn")
        axes[1].yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    for ax in axes:
        ax.margins(x=0)
        ax.grid(False)
        _name_axis(ax, axis)
    legend(figure, axes)
    return figure


def _name_axis(ax: Axes, axis: str) -> None:
    ax.set_xlabel("step" if axis == "step" else "tokens generated")
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def _results(runs: Sequence[Run]) -> Table | None:
    totals = {"episodes": "episodes", "errors": "errors", "tokens generated": "tokens_generated"}
    columns = [Column("run"), Column("model"), Column("method"), Column("steps", ","), Column("held-out tasks", ",")]
    columns += [Column(f"success {when} %", ".1f") for when in ("before", "after")] + [Column("at step", ",")]
    rows: list[list[Cell]] = []
    for run in runs:
        first, last = (run.evaluations[0], run.evaluations[-1]) if run.evaluations else ({}, {})
        row: list[Cell] = [run.name, run.model, method_name(run), len(run.steps), last.get("episodes")]
        row += [percent(first.get("success_rate")), percent(last.get("success_rate")), last.get("step")]
        rows.append(row + [_total(run, key) for key in totals.values()])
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
        [run.name, *(_total(run, key) for key in totals.values())] for run in runs if _reflects(run)
    ]
    return Table.of("Reflections", "", [Column("run"), *(Column(name, ",") for name in totals)], rows)


def _lessons(runs: Sequence[Run]) -> Table | None:
    columns = [Column("run"), Column("from"), Column("steps", ","), Column("first loss", ".3f")]
    rows: list[list[Cell]] = [
        [run.name, run.model, len(run.steps), run.steps[0]["loss"], run.steps[-1]["loss"]] for run in runs
    ]
    return Table.of("Results", "", [*columns, Column("last loss", ".3f")], rows)


def _reflects(run: Run) -> bool:
    """A critique is free text, and so neither valid nor invalid."""
    return run.command == "train" and bool(run.config["method"]["explorer"].startswith("reflect"))


def _total(run: Run, key: str) -> int | None:
    return sum(line[key] for line in run.steps) if all(key in line for line in run.steps) else None
