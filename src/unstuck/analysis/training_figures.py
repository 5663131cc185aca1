"""The figures of `train` and `sft`, by "step" or by "tokens"."""

from collections import Counter
from collections.abc import Sequence
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from unstuck.analysis.curves import Line, Recipe, mean_line, places, seed_lines
from unstuck.analysis.evaluation_figures import end_shares
from unstuck.analysis.style import legend, panels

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
_POINTS = 200  # in a panel, shared among its curves: a longer curve is drawn as the means of stretches
_FEWEST_POINTS = 25
_STRETCHES = 50
_OTHERS = "#d0d5dd"


def curves(recipes: Sequence[Recipe], axis: str) -> Figure:
    titles = _TITLES[recipes[0].runs[0].command]
    means = {name: [mean_line(seed_lines(recipe, name, axis)) for recipe in recipes] for name in titles}
    shown = [name for name in titles if any(map(len, means[name]))] or list(titles)[:1]
    figure, axes = panels(len(shown), height=2.55)
    for ax, name in zip(axes, shown, strict=True):
        for recipe, line in zip(recipes, means[name], strict=True):
            if len(line):
                x, y = _thinned(line, max(_POINTS // len(recipes), _FEWEST_POINTS)).T
                marker = "o" * (len(x) < _FEWEST_POINTS)
                ax.plot(x, y, color=recipe.colour, label=recipe.label, marker=marker, clip_on=False)
        ax.set_title(titles[name])
        if titles[name].endswith("%"):
            ax.set_ylim(0, 100)
        _name_axis(ax, axis)
    legend(figure, axes)
    return figure


def held_out(recipes: Sequence[Recipe]) -> Figure:
    """A panel for each recipe, all on one scale."""
    seeds = [seed_lines(recipe, "held_out", "tokens") for recipe in recipes]
    means = [mean_line(lines) for lines in seeds]
    figure, axes = panels(len(recipes), height=2.55, sharey=True)
    for ax, recipe, lines, mean in zip(axes, recipes, seeds, means, strict=True):
        for other in means:
            ax.plot(*other.T, color=_OTHERS, linewidth=1)
        for line in lines:
            ax.plot(*line.T, color=recipe.colour, linewidth=0.9, alpha=0.6, marker=".")
        ax.plot(*mean.T, color=recipe.colour, linewidth=2.6)
        ax.set_title(fill(recipe.label, 36))
        ax.sharex(axes[0])
        _name_axis(ax, "tokens")
    figure.supylabel("held-out success, %", size="medium")
    return figure


def base_episodes(recipe: Recipe, axis: str) -> Figure:
    """Its seeds are counted together, in stretches of the one that got furthest."""
    placed = [(places(run, axis), run.steps) for run in recipe.runs]
    furthest = max(([at[line["step"]] for line in steps] for at, steps in placed if steps), key=max)
    edges = [0, *(stretch[-1] for stretch in np.array_split(furthest, min(len(furthest), _STRETCHES)))]
    lines = [(np.searchsorted(edges[1:], at[line["step"]]), line) for at, steps in placed for line in steps]
    ends = [Counter[str]() for _ in edges[1:]]
    pivots = np.zeros((1 + max((p for _, line in lines for p in line["pivots"]), default=-1), len(ends)))
    for column, line in lines:
        np.add.at(pivots[:, column], np.array(line["pivots"], int), 1)
        ends[column].update(line["ends"])

    figure, axes = panels(2 if pivots.size else 1, height=2.9)
    below = np.zeros(len(ends))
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


def _thinned(line: Line, most: int) -> Line:
    return np.array([stretch.mean(0) for stretch in np.array_split(line, min(len(line), most))])


def _name_axis(ax: Axes, axis: str) -> None:
    ax.set_xlabel("step" if axis == "step" else "tokens generated")
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
