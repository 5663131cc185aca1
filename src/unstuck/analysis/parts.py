"""What a report is made of: sections of tables and figures, each of which can be saved by itself."""

import csv
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import StringIO
from typing import NamedTuple

from matplotlib.figure import Figure

from unstuck.analysis.style import render, styled
from unstuck.envs.base import one_line

Cell = str | int | float | None
_LONGEST_CELL = 300  # characters


class Column(NamedTuple):
    name: str
    form: str = ""
    """How its numbers are shown. Empty for a column of text."""


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]

    @classmethod
    def of(cls, title: str, note: str, columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> "Table | None":
        """Without its empty columns, and None without rows."""
        kept = [i for i in range(len(columns)) if any(row[i] not in (None, "") for row in rows)]
        return cls(title, note, [columns[i] for i in kept], [[row[i] for i in kept] for row in rows]) if rows else None

    def shown(self) -> list[list[str]]:
        return [[_show(cell, column.form) for cell, column in zip(row, self.columns, strict=True)] for row in self.rows]

    def csv(self) -> str:
        """Numbers keep 12 digits. The byte order mark tells a spreadsheet that this is UTF-8."""
        file = StringIO()
        rows = [[column.name for column in self.columns], *self.rows]
        csv.writer(file).writerows([_for_spreadsheet(cell) for cell in row] for row in rows)
        return "\ufeff" + file.getvalue()

    def markdown(self) -> str:
        names = [column.name for column in self.columns]
        head, *body = (
            [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell) for cell in row] for row in (names, *self.shown())
        )
        rule = ["---:" if column.form else "---" for column in self.columns]
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    draw: Callable[[], Figure]
    axis: str = ""
    """Of a figure that comes both by "step" and by "tokens"."""

    def render(self, forms: Sequence[str]) -> dict[str, bytes]:
        with styled():
            figure = self.draw()
            return {form: render(figure, form) for form in forms}


class Section(NamedTuple):
    title: str
    about: str
    parts: Sequence[Table | Chart | None]


def percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def shorten(text: str, most: int) -> str:
    """One printable line, which says so if it was cut."""
    return one_line(text, most) + "…" * (len(text.strip()) > most)


def _show(cell: Cell, form: str) -> str:
    if cell is None:
        return "–"
    return shorten(cell, _LONGEST_CELL) if isinstance(cell, str) else format(cell, form)


def _for_spreadsheet(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return float(f"{cell:.12g}") if isinstance(cell, float) else cell
    text = shorten(cell, _LONGEST_CELL)
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text  # or it would be run as a formula
