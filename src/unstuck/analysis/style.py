"""One look for every figure. Figures are made without pyplot, so they need no screen and leave no global state."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, RULE = "#1c2430", "#667085", "#e4e7ec"
GOOD, LOOP, BAD = "#23966b", "#e8820c", "#cf3f4a"
_COLOURS = ("#7a8699", "#2563c9", "#b8489e", "#129aa8", "#c79a12", "#6b4fc8", "#8c5a3c", "#5d9732", "#e2725b", INK)

_STYLE: dict[str, Any] = {
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "text.color": INK,
    "text.parse_math": False,  # a $ in a task's name is a $
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": MUTED,
    "axes.edgecolor": RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlepad": 8,
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.07,
    "grid.color": RULE,
    "xtick.color": RULE,
    "ytick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
    "legend.frameon": False,
    "savefig.dpi": 200,
    "svg.fonttype": "none",  # text stays text, which an editor can change
    "svg.hashsalt": "unstuck",  # the same figure gives the same bytes
}


@contextmanager
def styled() -> Iterator[None]:
    """Make and render a figure inside this. The user's own matplotlib settings have no part in it."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser draws an SVG's text in its own fonts
        yield


def colour(number: int) -> str:
    """Of a figure's series. The first, a baseline as a rule, is grey."""
    return _COLOURS[number % len(_COLOURS)]


def panels(
    count: int, *, columns: int = 3, width: float = 11.0, height: float = 2.7, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """`height` is a row's, in inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def legend(figure: Figure, axes: Iterable[Axes]) -> None:
    """One for all the panels, below them."""
    handles = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    if handles:
        columns = max(1, int(12 * figure.get_figwidth()) // (max(map(len, handles)) + 8))
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=columns)


def render(figure: Figure, form: str) -> bytes:
    """As "svg" or "png"."""
    file = BytesIO()
    figure.savefig(file, format=form, metadata={"Date": None} if form == "svg" else None)
    return file.getvalue()
