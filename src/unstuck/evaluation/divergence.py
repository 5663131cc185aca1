"""Finds, in a run, one state at which two selectors chose differently."""

from pathlib import Path
from typing import NamedTuple

from unstuck.runs.folder import Record, read_log


class Divergence(NamedTuple):
    episode: Record
    step: int
    other_action: str
    other_success: bool


def find_divergence(log: Path, select: str, baseline: str) -> Divergence | None:
    """Under one seed, selectors see the same proposals until they first part. A task that only `select` solved is
    preferred, so this is an illustration and no measurement."""
    others = {
        (record["seed"], record["task"]): ([turn["action"] for turn in record["turns"]], bool(record["success"]))
        for record in read_log(log)
        if record["select"] == baseline
    }
    best: tuple[tuple[bool, float], Divergence] | None = None
    for record in read_log(log):
        if record["select"] != select or (record["seed"], record["task"]) not in others:
            continue
        actions, success = others[record["seed"], record["task"]]
        for step, (turn, action) in enumerate(zip(record["turns"], actions, strict=False)):
            if turn["action"] != action:
                merit = (bool(record["success"]) and not success, -len(record["turns"]))
                if turn["scores"] and (best is None or merit > best[0]):
                    best = merit, Divergence(record, step, action, success)
                break
    return best[1] if best else None
