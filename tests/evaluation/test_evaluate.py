import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from unstuck import InputError, evaluate, make_env
from unstuck.envs.alfworld.household import Household
from unstuck.models.locate import STARTERS
from unstuck.runs.folder import open_run, read_log

SETTINGS = {"select": "one-pass,reverse", "seeds": "1,2", "limit": 12, "batch": 3, "device": "cpu"}
COMMAND = [
    sys.executable,
    "-m",
    "unstuck",
    "eval",
    "--out=run",
    *(f"--{key}={value}" for key, value in SETTINGS.items()),
]


def episodes(folder):
    """By key, without what rounding, the clock and the batch may change."""
    records = list(read_log(Path(folder) / "episodes.jsonl"))
    for turn in (turn for record in records for turn in record["turns"]):
        del turn["cost"]["seconds"], turn["cost"]["proposal_tokens"], turn["probabilities"], turn["scores"]
    return sorted(records, key=lambda record: (record["select"], record["seed"], record["task"]))


def rates(folder):
    summary = json.loads((Path(folder) / "summary.json").read_text())
    costs = dict.fromkeys(["seconds_per_decision", "tokens_per_decision"])
    return [result | costs for result in summary["results"]], summary["differences"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return evaluate(**SETTINGS | {"batch": 100}, out=tmp_path_factory.mktemp("unbroken"))["folder"]


def test_the_run_folder(unbroken):
    config = json.loads(Path(unbroken, "config.json").read_text())
    assert (config["format"], config["settings"]["prompt"], config["settings"]["split"]) == (1, "compact", "test")
    assert all(config["versions"].values())
    assert len(episodes(unbroken)) == 48
    for result in rates(unbroken)[0]:
        own = [record for record in episodes(unbroken) if record["select"] == result["select"]]
        assert (result["episodes"], result["errors"]) == (24, 0)
        assert result["success_rate"] == pytest.approx(sum(record["success"] for record in own) / 24)
        assert result["progress_rate"] == pytest.approx(sum(record["progress"] for record in own) / 24)
        assert result["retry_rate"] == pytest.approx(sum(record["retries"] for record in own) / 24 / 30)


@pytest.mark.parametrize("mishap", ["kill", "ctrl-c", "full disk"])
def test_a_broken_run_keeps_its_episodes_and_resumes_to_the_same_result(unbroken, mishap):
    log = Path("run/episodes.jsonl")

    def prepare():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if mishap == "full disk":  # the write that passes the limit is cut short, and the next fails
            resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    with subprocess.Popen(COMMAND, stderr=subprocess.PIPE, text=True, preexec_fn=prepare) as process:
        while mishap != "full disk" and process.poll() is None and not (log.exists() and log.stat().st_size > 100_000):
            time.sleep(0.005)
        if mishap != "full disk":
            process.send_signal(signal.SIGKILL if mishap == "kill" else signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == {"kill": -9, "ctrl-c": 130, "full disk": 1}[mishap]
    assert "Traceback" not in errors
    finished = log.read_bytes().rpartition(b"\n")[0]
    assert 0 < len(episodes("run")) < 48

    evaluate(**SETTINGS, out="run")
    assert log.read_bytes().startswith(finished)
    assert episodes("run") == episodes(unbroken)
    assert rates("run") == rates(unbroken)


def test_other_settings_or_another_model_are_refused_and_nothing_is_touched(unbroken, tmp_path):
    shutil.copytree(unbroken, "run")
    shutil.copytree(STARTERS["starter-diffusion"], "model")
    before = Path("run/episodes.jsonl").read_bytes()
    evaluate("model", **SETTINGS, out="run")  # the same model, moved
    with pytest.raises(InputError, match=r"temperature was 0\.9, and is now 0\.5"):
        evaluate(**SETTINGS, out="run", temperature=0.5)
    with Path("model/config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(InputError, match="model was"):
        evaluate("model", **SETTINGS, out="run")
    assert Path("run/episodes.jsonl").read_bytes() == before


def test_a_folder_that_is_not_ours_or_is_in_use_is_refused():
    Path("notes").mkdir()
    Path("notes/todo.txt").touch()
    with pytest.raises(InputError, match="other files"):
        evaluate(select="expert", out="notes")
    assert [path.name for path in Path("notes").iterdir()] == ["todo.txt"]
    with open_run(Path("run"), "eval", {}, {}), pytest.raises(InputError, match="another process"):
        open_run(Path("run"), "eval", {}, {}).__enter__()


def test_a_crash_is_counted_apart_and_played_again_on_resume(monkeypatch):
    step = Household.step

    def fragile(self, action):
        if self.snapshot().game.goal.kind == "heat":
            raise RuntimeError("the oven broke")
        return step(self, action)

    settings = {"select": "expert", "seeds": 1, "limit": 30, "out": "run"}
    heat = sum(task.kind == "heat" for task in make_env().tasks("test")[:30])
    monkeypatch.setattr(Household, "step", fragile)
    (result,) = evaluate(**settings)["results"]
    assert (result["episodes"], result["errors"], result["success_rate"]) == (30, heat, 1.0)
    assert {record["error"] for record in episodes("run")} == {None, "RuntimeError: the oven broke"}
    monkeypatch.setattr(Household, "step", step)
    assert evaluate(**settings)["results"][0]["errors"] == 0
    assert len(episodes("run")) == 30


def test_the_starter_plays_real_alfworld(starter, games, labels):
    env = make_env("alfworld", data=games)
    (result,) = evaluate(starter, env, split="valid_seen", seeds=1, limit=40)["results"]
    assert result["success_rate"] >= 0.6
    assert result["progress_rate"] is None
    (result,) = evaluate(env="alfworld", data=games, labels=labels, select="expert", seeds=1, max_steps=3)["results"]
    assert result["episodes"] == 134
    assert result["success_rate"] < result["progress_rate"] < 0.75
