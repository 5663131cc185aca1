"""The one reader of task and label files: JSON Lines, JSON, CSV, TSV and Parquet.

Numbers keep the spelling that the file gave them, so `007` and `27.0` arrive as those texts.
"""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from unstuck.errors import InputError, first_line, require

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_BYTES = 2_000_000_000
_TITLE_ROWS = 20  # that may stand above a header
_GAP = re.compile(r"[\s,]*")

Names = Sequence[str]
"""What one column may be called, the likeliest name first."""


class Row(NamedTuple):
    where: str
    """The file and the line, for messages."""
    cells: dict[str, Any]

    def get(self, names: Names) -> Any:
        """The first of these cells that holds something. A dot leads into a nested object."""
        for name in map(_key, names):
            outer, _, inner = name.partition(".")
            value = self.cells.get(name)
            if value is None and isinstance(nested := self.cells.get(outer), dict) and inner:
                value = self.inner(nested).cells.get(inner)
            if (value.strip() if isinstance(value, str) else value) not in (None, "", []):
                return value
        return None

    def need(self, names: Names) -> Any:
        if (value := self.get(names)) is None:
            name = next((name for name in names if _key(name) in self.cells), names[0])
            raise self.error(f"the field {name!r} is missing or empty")
        return value

    def text(self, value: Any) -> str:
        """A cell that must be one text or number."""
        if isinstance(value, dict | list | bytes):
            raise self.error(f"expected text, and found {str(value)[:60]}")
        return str(value).strip()

    def inner(self, cells: dict[str, Any]) -> "Row":
        """An object within this row."""
        return _row(self.where, cells)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")


def read_rows(path: Path, columns: Sequence[Names], remedy: str = "") -> list[Row]:
    return list(iter_rows(path, columns, remedy))


def iter_rows(path: Path, columns: Sequence[Names], remedy: str = "") -> Iterator[Row]:
    """The rows that are not blank. `columns` must be there; `remedy` ends the message if they are not."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is too large (over {MAX_BYTES:,} bytes)")
        if (suffix := path.suffix.lower()) == ".parquet":
            rows = _parquet(path)
        else:
            text = path.read_text(encoding="utf-8-sig")
            is_json = "json" in suffix or (suffix not in (".csv", ".tsv") and text.lstrip()[:1] in "[{")
            rows = _json(path, text) if is_json else _delimited(path, text, columns, remedy)
        if not (first := list(islice(rows, 1000))):
            raise InputError(f"{path} holds no rows")
        found = list(dict.fromkeys(name for row in first for name in row.cells))
        if missing := _missing(found, columns):
            raise _no_column(path, missing[0], found, remedy)
        yield from first
        yield from rows
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV or JSON Lines in UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or first_line(error)}") from None


def _json(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, bare or in a list."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
    text = text.rstrip()
    listed = text.lstrip().startswith("[")
    at, line, counted = text.index("[") + 1 if listed else 0, 1, 0
    while (at := _after_gap(text, at)) < len(text) - (listed and text.endswith("]")):
        line, counted = line + text.count("\n", counted, at), at
        where = f"{path}, line {line}"
        try:
            value, at = decoder.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{where}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')})") from None
        if not isinstance(value, dict):
            raise InputError(f"{where}: expected an object with named fields, and found {str(value)[:60]}")
        if line == 1 and at == len(text) and (inner := _wrapped(value)):
            yield from (_row(f"{path}, row {number}", row) for number, row in enumerate(inner, 1))
        elif value:
            yield _row(where, value)
    if listed and not text.endswith("]"):
        raise InputError(f"{path}, line {line}: the list is cut short")


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    assert gap is not None
    return gap.end()


def _wrapped(value: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a file such as {"data": [...]}."""
    cells = {_key(name): own for name, own in value.items()}
    for name in ("data", "rows", "examples", "tasks", "problems", "questions"):
        if isinstance(inner := cells.get(name), list) and all(isinstance(row, dict) for row in inner):
            return inner
    return []


def _delimited(path: Path, text: str, columns: Sequence[Names], remedy: str) -> Iterator[Row]:
    """The separator and the header are those under which the wanted columns appear."""
    if not text.strip():
        return
    heads = []
    for separator in ",\t;|":
        reader = csv.reader(StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        heads += [(separator, reader.line_num, list(map(_key, cells))) for cells in islice(reader, _TITLE_ROWS + 1)]
    separator, above, header = min(heads, key=lambda head: (len(_missing(head[2], columns)), head[1], -len(head[2])))
    if missing := _missing(header, columns):
        raise _no_column(path, missing[0], header, remedy)
    if twice := [name for names in columns for name in map(_key, names) if header.count(name) > 1]:
        raise InputError(f"{path}, line {above}: two columns are called {twice[0]!r}")
    width = max(i for i, name in enumerate(header, 1) if name)

    lines = islice(StringIO(text), above, None)
    reader, end = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), above
    try:
        for cells in reader:
            where, end = f"{path}, line {end + 1}", above + reader.line_num
            if "".join(cells[width:]).strip():
                raise InputError(f"{where}: more cells than the header has; quote a value that holds {separator!r}")
            if "".join(cells).strip() and [_key(cell) for cell in cells] != header:
                yield Row(where, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{path}, line {end + 1}: a quoted cell is broken or too long ({error})") from None


def _parquet(path: Path) -> Iterator[Row]:
    require("math", "pyarrow")
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            # NaN, which pandas writes for an empty cell, is the one value that differs from itself.
            cells = {name: value if value == value else None for name, value in row.items()}
            if any(value is not None for value in cells.values()):
                yield _row(f"{path}, row {number}", cells)
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None


def _row(where: str, cells: dict[str, Any]) -> Row:
    return Row(where, {_key(name): value for name, value in cells.items()})


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").replace("\ufeff", "").split())


def _missing(found: Sequence[str], columns: Sequence[Names]) -> list[Names]:
    return [names for names in columns if not any({key, key.partition(".")[0]} & {*found} for key in map(_key, names))]


def _no_column(path: Path, names: Names, found: Sequence[str], remedy: str) -> InputError:
    has = ", ".join(found)[:200]
    return InputError(f"{path} has no column called {' or '.join(names[:3])} (it has: {has}){remedy}")
