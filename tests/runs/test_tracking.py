import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from unstuck import InputError, evaluate, sft, train
from unstuck.runs import tracking
from unstuck.runs.folder import read_log

SMALL = {"steps": 2, "tasks": 2, "eval_tasks": 2, "max_steps": 3}


def scalars(run, tag):
    events = EventAccumulator(f"{run}/tensorboard", size_guidance={"tensors": 0})
    events.Reload()
    return [(event.step, float(make_ndarray(event.tensor_proto))) for event in events.Tensors(tag)]


def test_tensorboard_gets_the_logged_figures_and_is_off_by_default():
    train(**SMALL, track="TensorBoard", out="run")
    logged = [(line["step"], pytest.approx(line["entropy"])) for line in read_log(Path("run/metrics.jsonl"))]
    assert scalars("run", "train/entropy") == logged
    assert [step for step, _ in scalars("run", "held_out/success_rate")] == [0, 2]
    train(**SMALL, out="run")  # tracking is no part of what the run is

    sft(steps=2, batch=2, width=32, layers=1, track="tensorboard", out="taught")
    assert len(scalars("taught", "train/loss")) == 2
    evaluate(select="expert", limit=1, out="played")
    assert not Path("played/tensorboard").exists()


@pytest.mark.parametrize("name", ["wandb", "trackio"])
def test_the_real_libraries_store_the_figures_offline(name, tmp_path):
    key = "0123456789" * 4
    homes = {f"WANDB_{kind}": str(tmp_path / "w") for kind in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": key, "HF_HUB_OFFLINE": "1"}
    command = ["eval", "--select", "expert", "--limit", "2", "--track", name, "--out", "run"]
    env = os.environ | homes | offline | {"TRACKIO_DIR": str(tmp_path / "t")}
    done = subprocess.run([sys.executable, "-m", "unstuck", *command], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stored = b"".join(path.read_bytes() for path in Path(name[0]).rglob("*") if path.is_file())
    assert b"expert/success_rate" in stored
    assert not any(key in path.read_text() for path in Path("run").iterdir())


def test_a_tracker_that_fails_does_not_end_the_run(monkeypatch, caplog):
    monkeypatch.setattr(tracking, "_tensorboard", lambda _: (lambda *_: 1 / 0, lambda: 1 / 0))
    evaluate(select="expert", limit=1, track="tensorboard", out="run")
    assert json.loads(Path("run/summary.json").read_text())["results"][0]["episodes"] == 3
    assert "goes on without" in caplog.text


def test_a_missing_tracker_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install '\.\[wandb\]'"):
        train(track="wandb", out="run")
    assert not Path("run").exists()
