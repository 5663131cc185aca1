"""Episodes as the page holds them: a short row for each, and their turns in compressed chunks.

The page reads the rows when it opens, and unpacks a chunk only to show or search it. page/report.js reads both forms.
"""

import json
import zlib
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from unstuck.evaluation.metrics import retry_turns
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
        row |= {"run": run, "goal": record["goal"][:160], "end": ending(record), "marks": _marks(record, retries)}
        if later := list(_later(record)):
            verdict = {"success": "solved at", "error": "crashed at"}.get(later[-1]["end"], "unsolved after")
            row["verdict"] = f"{verdict} attempt {len(later) + 1}"
        self.rows.append(row)
        self._waiting.append(_details(record) | {"later": later})
        if len(self._waiting) == CHUNK:
            self._chunks.append(_pack(self._waiting))
            self._waiting = []

    def chunks(self) -> list[str]:
        return [*self._chunks, _pack(self._waiting)]


def ending(record: Record) -> str:
    """How the first attempt ended, unless any attempt crashed: such an episode is in no rate."""
    return str(record["reason"] or record["end"]) if record["error"] is None else "error"


def _later(record: Record) -> Iterator[Record]:
    """Each later attempt with all its turns. The log leaves out those that it took from the attempt before."""
    turns = record["turns"]
    for attempt in record.get("later", ()):
        turns = turns[: attempt["pivot"]] + attempt["turns"]
        whole, retries = attempt | {"turns": turns}, retry_turns(turn["action"] for turn in turns)
        yield _details(whole) | {"pivot": attempt["pivot"], "retries": len(retries), "marks": _marks(whole, retries)}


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
    details = {key: record.get(key) for key in ("goal", "opening", "review", "trained_from", "diverged")}
    # A record's error may be a later attempt's, and is shown there.
    details |= {
        "end": record["reason"] or record["end"],
        "error": record["error"] if record["end"] == "error" else None,
    }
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
