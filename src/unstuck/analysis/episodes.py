"""Episodes as the page holds them: a short row for each, and their turns in compressed chunks.

The page reads the rows when it opens, and unpacks a chunk only to show or search it. page/report.js reads both forms.
"""

import json
import zlib
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any

from unstuck.runs.folder import Record

CHUNK = 32  # episodes
_UNMATCHED = 3  # replies shown for a turn, of those that gave no candidate


class Episodes:
    def __init__(self) -> None:
        self.rows: list[Record] = []
        self._chunks: list[str] = []
        self._waiting: list[Record] = []

    def add(self, run: str, record: Record, retries: Sequence[tuple[int, ...]]) -> None:
        row = {key: record[key] for key in ("select", "seed", "task", "kind", "retries")}
        row |= {key: record[key] for key in ("step", "group", "attempt", "role", "pivot") if key in record}
        end = record["reason"] or record["end"]
        self.rows.append(row | {"run": run, "goal": record["goal"][:160], "end": end, "marks": _marks(record, retries)})
        self._waiting.append(_details(record))
        if len(self._waiting) == CHUNK:
            self._chunks.append(_pack(self._waiting))
            self._waiting = []

    def chunks(self) -> list[str]:
        return [*self._chunks, _pack(self._waiting)]


def _marks(record: Record, retries: Sequence[tuple[int, ...]]) -> str:
    """A letter for each turn: in a (l)oop, (p)rogress, a (f)ault or a fatal action, or (n)one of these."""
    marks, reached = [], 0.0
    for turn in record["turns"]:
        progress = turn["progress"] or 0.0
        marks.append("p" if progress > reached else "f" if turn["fault"] else "n")
        reached = progress
    if record["success"] and marks:
        marks[-1] = "p"
    for retry in retries:
        for number in retry:
            marks[number] = "l"
    if record["reason"] and marks and marks[-1] != "l":
        marks[-1] = "f"
    return "".join(marks)


def _details(record: Record) -> Record:
    # The same actions come up turn after turn, so they are written once and named by number.
    numbers: dict[str, int] = defaultdict(count().__next__)
    turns = [
        {key: turn[key] for key in ("action", "observation", "thought", "fault", "votes")}
        | {
            "progress": _figure(turn["progress"]),
            "candidates": [numbers[action] for action in turn["candidates"]],
            "valid": [numbers[action] for action in turn["valid_actions"]],
            "scores": [f"{score:.3f}" for score in turn["scores"] or ()],
            "probabilities": [f"{p:.3f}" for p in turn["probabilities"]],
            "unmatched": _unmatched(turn),
        }
        for turn in record["turns"]
    ]
    details = {key: record.get(key) for key in ("goal", "opening", "error", "review", "trained_from", "diverged")}
    figures = {key: _figure(record.get(key)) for key in ("reward", "advantage")}
    return details | figures | {"actions": list(numbers), "turns": turns}


def _unmatched(turn: Record) -> list[tuple[str, int]]:
    if None not in turn["matches"]:
        return []
    replies = Counter(reply for reply, match in zip(turn["proposals"], turn["matches"], strict=False) if match is None)
    return replies.most_common(_UNMATCHED)


def _figure(value: float | None) -> str | None:
    """As text, which JSON can hold even if it is not finite."""
    return None if value is None else f"{value:.3g}"


def _pack(value: Any) -> str:
    return b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 4)).decode()
