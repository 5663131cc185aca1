"""Runs that commit dc8385f left unfinished, in format 1: an eval, a train and an sft, in their default folders."""

import tarfile
from pathlib import Path

import pytest

import unstuck
from unstuck.runs.folder import read_log

COMMANDS = {
    "eval": lambda: unstuck.evaluate(select="one-pass", limit=3, seeds=0, max_steps=3),
    "train": lambda: unstuck.train("model", steps=2, tasks=1, group=2, eval_tasks=1, max_steps=2, device="cpu"),
    "sft": lambda: unstuck.sft(width=32, layers=1, batch=2, steps=4, device="cpu"),
}


@pytest.mark.parametrize(
    ("command", "log", "kept", "lines"),
    [("eval", "episodes.jsonl", 2, 3), ("train", "metrics.jsonl", 1, 2), ("sft", "metrics.jsonl", 2, 4)],
)
def test_a_released_run_is_reported_and_goes_on_where_it_stopped(command, log, kept, lines):
    with tarfile.open(Path(__file__).parents[1] / "data/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    (folder,) = Path("runs").glob(f"{command}-*")
    assert unstuck.report([folder]).stat().st_size
    before = list(read_log(folder / log))
    COMMANDS[command]()
    after = list(read_log(folder / log))
    assert (after[:kept], len(after), len(list(Path("runs").iterdir()))) == (before[:kept], lines, 3)
    if command == "sft":  # its third step was logged and not saved, so it has been done again from the same state
        assert after[2]["loss"] == pytest.approx(before[2]["loss"], rel=0.02)
