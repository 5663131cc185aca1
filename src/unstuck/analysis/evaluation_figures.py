"""The figures of an evaluation. Rates are drawn in percent."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from unstuck.analysis.arms import Arm, Difference
from unstuck.analysis.parts import shorten
from unstuck.analysis.style import BAD, GOOD, INK, LOOP, MUTED, legend, panels
from unstuck.evaluation.metrics import RATES

_ENDS = {
    "success": GOOD,
    "out of steps, in a loop": LOOP,
    "repetition": "#b45f06",
    "out of steps": "#98a2b3",
    "out of context": "#5f6b7c",
    "invalid action": BAD,
    "bad format": "#b8489e",
    "cut off": "#6b4fc8",
    "failure": "#8f2730",
    "error": INK,
}


def rates(arms: Sequence[Arm]) -> Figure:
    shown = _known(arms)
    figure, axes = panels(len(shown), height=_height(len(arms)), sharey=True)
    for ax, rate in zip(axes, shown, strict=True):
        for row, arm in enumerate(arms):
            if (mean := arm.result[f"{rate}_rate"]) is not None:
                seeds = [100 * value for value in arm.result[f"{rate}_by_seed"].values()]
                ax.barh(row, 100 * mean, 0.62, color=arm.colour)
                ax.plot(seeds, [row] * len(seeds), "o", color="white", markeredgecolor=INK, clip_on=False)
                place = (max(seeds), row)
                ax.annotate(f"{100 * mean:.1f}", place, (7, 0), textcoords="offset points", va="center", weight="bold")
        _scale(ax, rate)
        _name_rows(ax, [arm.label for arm in arms])
    return figure


def ends(arms: Sequence[Arm]) -> Figure:
    figure, (ax,) = panels(1, height=_height(len(arms)))
    left = np.zeros(len(arms))
    for end, colour, shares in end_shares([arm.tally.ends for arm in arms]):
        bars = ax.barh(range(len(arms)), shares, 0.62, left=left, color=colour, label=end)
        labels = [f"{share:.0f}%" if share >= 3.5 else "" for share in shares]
        ax.bar_label(bars, labels, label_type="center", color="white", weight="bold")
        left += shares
    ax.set(xlim=(0, 100), xticks=[])
    _name_rows(ax, [arm.label for arm in arms])
    legend(figure, [ax])
    return figure


def end_shares(counts: Sequence[Mapping[str, int]]) -> list[tuple[str, str, list[float]]]:
    """Each way to end that occurs, with its colour and its percentage of each of the `counts`."""
    found = {end for own in counts for end in own}
    return [
        (shorten(end, 40), _ENDS.get(end, MUTED), [100 * own.get(end, 0) / (sum(own.values()) or 1) for own in counts])
        for end in [*(end for end in _ENDS if end in found), *sorted(found - _ENDS.keys())]
    ]


def step_curves(arm: Arm, steps: int) -> dict[str, NDArray[np.float64]]:
    """Percentages after 1 to `steps` steps."""
    tally, finished = arm.tally, [one for one in arm.tally.outcomes if not one.crashed]
    solved, gained, looping, playing = (
        np.array([counts.get(turn, 0) for turn in range(steps)], float)
        for counts in (tally.solved, tally.gained, tally.looping, tally.playing)
    )
    measured = sum(one.rates["progress"] is not None for one in finished)
    return {
        "Solved, %": 100 * solved.cumsum() / (len(finished) or np.nan),
        "Progress, %": 100 * gained.cumsum() / (measured or np.nan),
        "In a loop, %": 100 * looping / np.where(playing, playing, np.nan),
    }


def by_step(arms: Sequence[Arm]) -> Figure:
    steps = max(1, *(len(arm.tally.playing) for arm in arms))
    curves = [step_curves(arm, steps) for arm in arms]
    titles = [title for title in curves[0] if title != "Progress, %" or "progress" in _known(arms)]
    figure, axes = panels(len(titles), height=2.9)
    for ax, title in zip(axes, titles, strict=True):
        for arm, own in zip(arms, curves, strict=True):
            marker = "o" if steps < 10 else ""
            ax.plot(range(1, steps + 1), own[title], color=arm.colour, label=arm.label, marker=marker, clip_on=False)
        ax.set(title=title, xlabel="steps taken", ylim=(0, 100))
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    legend(figure, axes)
    return figure


def by_attempt(arms: Sequence[Arm]) -> Figure:
    figure, (ax,) = panels(1, height=2.9)
    for arm in arms:
        within = 100 * np.array(arm.result["success_within"], float)
        ax.plot(range(1, arm.attempts + 1), within, "o-", color=arm.colour, label=arm.label, clip_on=False)
    ax.set(title="Solved, %", xlabel="attempts allowed", ylim=(0, 100))
    ax.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    legend(figure, [ax])
    return figure


def differences(pairs: Sequence[Difference]) -> Figure:
    shown = [rate for rate in RATES if any(pair.rates[rate] for pair in pairs)]
    figure, axes = panels(len(shown), height=_height(len(pairs), 0.42), sharey=True)
    for ax, rate in zip(axes, shown, strict=True):
        ax.axvline(0, color=MUTED, linewidth=1)
        for row, pair in enumerate(pairs):
            if found := pair.rates[rate]:
                ax.plot([100 * found["low"], 100 * found["high"]], [row, row], color=pair.ours.colour, linewidth=2.5)
                ax.plot(100 * found["mean"], row, "o", color=pair.ours.colour, markersize=8)
        ax.set_title(f"{rate.capitalize()}, points")
        _name_rows(ax, [f"{pair.ours.label}\nminus {pair.theirs.label}" for pair in pairs])
    return figure


def by_kind(arms: Sequence[Arm], kinds: Sequence[str]) -> Figure:
    shown, thickness = _known(arms), 0.8 / len(arms)
    figure, axes = panels(len(shown), height=_height(len(kinds), 0.1 + 0.1 * len(arms)) + 0.3, sharey=True)
    for ax, rate in zip(axes, shown, strict=True):
        for number, arm in enumerate(arms):
            values = np.array([arm.kinds.get(kind, {}).get(f"{rate}_rate") for kind in kinds], float)
            rows = np.arange(len(kinds)) - 0.4 + (number + 0.5) * thickness
            ax.barh(rows, 100 * values, thickness, color=arm.colour, label=arm.label)
        _scale(ax, rate)
        _name_rows(ax, [shorten(kind, 40) for kind in kinds])
    legend(figure, axes)
    return figure


def by_temperature(arms: Sequence[Arm]) -> Callable[[], Figure] | None:
    """None unless some agent was run at two temperatures."""
    alike = defaultdict(list)
    for arm in arms:
        alike[arm.select, arm.beta, arm.agent(but="temperature")].append(arm)
    lines = [own for own in alike.values() if len({arm.temperature for arm in own}) > 1]
    return partial(_by_temperature, lines) if lines else None


def _by_temperature(lines: Sequence[Sequence[Arm]]) -> Figure:
    shown = _known([arm for line in lines for arm in line])
    figure, axes = panels(len(shown))
    for ax, rate in zip(axes, shown, strict=True):
        for line in lines:
            ordered = sorted(line, key=lambda arm: arm.temperature or 0)
            x, y = np.array([(arm.temperature, arm.result[f"{rate}_rate"]) for arm in ordered], float).T
            label = f"{line[0].select} · {', '.join(arm.run.name for arm in ordered)}"
            ax.plot(x, 100 * y, "o-", color=line[0].colour, label=shorten(label, 80), clip_on=False)
        ax.set(title=f"{rate.capitalize()}, %", xlabel="temperature", ylim=(0, None if rate == "retry" else 100))
    legend(figure, axes)
    return figure


def _known(arms: Sequence[Arm]) -> list[str]:
    return [
        rate for rate in RATES if rate != "progress" or any(arm.result["progress_rate"] is not None for arm in arms)
    ]


def _height(rows: int, each: float = 0.32) -> float:
    return 0.65 + each * rows


def _scale(ax: Axes, rate: str) -> None:
    """Past the longest bar there is room for its number."""
    top = max(1.2 * ax.get_xlim()[1], 1) if rate == "retry" else 116
    ax.set(title=f"{rate.capitalize()}, %", xlim=(0, top))
    if rate != "retry":
        ax.set_xticks(range(0, 101, 25))


def _name_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", labelcolor=INK, length=0)
    ax.grid(False, axis="y")
