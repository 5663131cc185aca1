import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.agent.test_conversation import Talker
from tests.tiny import stock_log_probs, write_causal
from unstuck import InputError, evaluate, load_model, make_env, train
from unstuck.envs.base import Step, Task
from unstuck.errors import CrashError
from unstuck.runs.folder import read_log
from unstuck.training.losses import Objective
from unstuck.training.methods import METHODS
from unstuck.training.settings import TrainSettings
from unstuck.training.trainer import Trainer

SMALL = {"tasks": 3, "eval_tasks": 4, "eval_every": 2, "save_every": 1, "device": "cpu"}


class Lottery(Talker):
    """One turn, and five tasks. Rewards depend on the reply, so that even random weights get a gradient."""

    def __init__(self):
        super().__init__("a", "b")

    def tasks(self, split):
        return [Task(str(i), f"win {i}") for i in range(5)]

    def step(self, action):
        return Step("over", len(action) % 3 / 2, terminated=True)


def log(folder, name="metrics"):
    lines = read_log(Path(folder) / f"{name}.jsonl")
    return [{key: value for key, value in line.items() if "seconds" not in key and key != "turns"} for line in lines]


def weights(folder):
    (path,) = Path(folder, "final").glob("*.safetensors")
    return path.read_bytes()


def tiny(**options):
    """A checkpoint whose replies are bare actions."""
    stock = write_causal("model", **options)
    model = load_model("model", dtype=str(stock.dtype).removeprefix("torch."))
    model.agent_defaults = {"prompt": "compact", "reply_tokens": 6}
    model.save("model")
    return stock


@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_and_leaves_a_stock_model(causal_starter, method):
    summary = train(**SMALL | {"tasks": 6}, method=method, steps=2, out="run")
    assert [(line["step"], line["errors"]) for line in log("run")] == [(1, 0), (2, 0)]
    assert all(0 <= line["reward"] <= 1 and line["tokens_computed"] > line["tokens_generated"] for line in log("run"))
    assert any(line["pivots"] for line in log("run")) == (METHODS[method].explorer != "bases")
    assert (summary["before"]["step"], summary["after"]["step"], summary["after"]["episodes"]) == (0, 2, 4)
    stock, ids = AutoModelForCausalLM.from_pretrained("run/final"), list(range(300, 320))
    torch.testing.assert_close(stock(torch.tensor([ids])).logits[0], load_model("run").logits(ids), atol=1e-4, rtol=0)
    assert not torch.allclose(load_model("run").logits(ids), causal_starter.logits(ids))


def test_a_run_evaluates_as_eval_does():
    summary = train(**SMALL | {"eval_tasks": 30}, steps=1, dtype="float32", out="run")
    (result,) = evaluate("run", protocol="r3l", seeds=12, limit=30)["results"]
    assert (result["select"], result["success_rate"]) == ("sample", summary["after"]["success_rate"])
    with pytest.raises(InputError, match="as it is"):
        evaluate("run", protocol="r3l", select="vote")


@pytest.mark.parametrize("settings", [{}, {"lora": 2}, {"sync": 2, "method": "gspo"}])
@pytest.mark.parametrize("stop", [3, 5])  # in the middle of an epoch, and at its end
def test_a_resumed_run_equals_an_unbroken_one(settings, stop):
    def interrupt(step, *_):
        if step == stop:
            raise KeyboardInterrupt

    tiny()
    settings = SMALL | {"method": "opmd", "steps": 6, "lr": 1e-3} | settings
    train("model", Lottery(), **settings, out="whole")
    with pytest.raises(KeyboardInterrupt):
        train("model", Lottery(), **settings, out="broken", progress=interrupt)
    steps = []
    train("model", Lottery(), **settings, out="broken", progress=lambda step, *_: steps.append(step))
    assert steps[0] == stop - stop % settings.get("sync", 1)
    assert weights("broken") == weights("whole")
    assert (log("broken"), log("broken", "episodes")) == (log("whole"), log("whole", "episodes"))
    assert len(list(Path("broken/checkpoints").iterdir())) == 3 - ("sync" in settings)


def test_a_budget_of_tokens_ends_a_run_at_the_same_step_with_or_without_a_break():
    def interrupt(step, *_):
        if step == 2:
            raise KeyboardInterrupt

    tiny()
    settings = SMALL | {"method": "opmd", "steps": 6}
    train("model", Lottery(), **settings, out="all")
    spent = sum(line["tokens_generated"] for line in log("all")[:3])
    with pytest.raises(KeyboardInterrupt):
        train("model", Lottery(), **settings, tokens=spent + 1, out="broken", progress=interrupt)
    for out, tokens, steps in [("broken", spent + 1, 4), ("met", spent, 3), ("ample", 10**9, 6)]:
        summary = train("model", Lottery(), **settings, tokens=tokens, out=out)
        assert summary["steps"] == steps
        assert log(out) == log("all")[:steps]
    with pytest.raises(InputError, match="tokens"):
        train("model", Lottery(), **settings, out="met")


KILLED = """
import os, sys, itertools, unstuck.cli
calls, fsync = itertools.count(1), os.fsync
def cut_short(file):
    if next(calls) == int(sys.argv[1]):
        os.ftruncate(file, os.fstat(file).st_size // 2)
        os.kill(os.getpid(), 9)
    fsync(file)
os.fsync = cut_short
sys.exit(unstuck.cli.main(sys.argv[2:]))
"""


def test_kill_9_in_the_middle_of_any_write_loses_nothing():
    """The writes are the config, three logs, the checkpoints and final/. Each attempt dies in a later one."""
    train(**SMALL, steps=3, out="whole")
    flags = [
        "train",
        "--out=broken",
        "--steps=3",
        *(f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()),
    ]
    for kills, write in zip(count(), [1, 5, 5, 2, 6, 0], strict=False):
        status = subprocess.run([sys.executable, "-c", KILLED, str(write), *flags], capture_output=True).returncode
        assert status == (-9 if write else 0), kills
    assert weights("broken") == weights("whole")
    assert all(log("broken", name) == log("whole", name) for name in ("metrics", "episodes", "evaluations"))


@pytest.mark.parametrize("lora", [None, 4])
def test_after_an_update_the_sampler_has_the_new_weights(lora):
    stock, env = tiny(kind="qwen2"), Lottery()
    settings = TrainSettings.of({"method": "opmd", "lr": 0.05, "lora": lora, "dtype": "float32", "device": "cpu"})
    trainer = Trainer.load(Path("model"), env, settings)
    trainer.update(0, trainer.explore(0, env.tasks("train")))
    trainer.save(Path("final"), str(Path("model").resolve()))
    episode = trainer.explore(1, env.tasks("train"))[0][0].base
    prompt, (decision,) = trainer.agent.speaker.prompter.prompt(episode.situations[0]), episode.decisions
    fresh = stock_log_probs(AutoModelForCausalLM.from_pretrained("final"), prompt, decision.reply)
    assert decision.log_probs == pytest.approx(fresh.tolist(), abs=1e-3)
    assert decision.log_probs != pytest.approx(stock_log_probs(stock, prompt, decision.reply).tolist(), abs=0.05)
    ours = load_model("final").logits(prompt)[-1].log_softmax(-1)[decision.reply[0]]
    assert ours.item() == pytest.approx(decision.log_probs[0], abs=1e-3)


def test_small_updates_to_a_bfloat16_checkpoint_are_kept():
    tiny(dtype=torch.bfloat16)
    start, moved = load_file("model/model.safetensors"), []
    for dtype in ("float32", "bfloat16"):
        train("model", Lottery(), **SMALL, method="opmd", steps=20, lr=1e-6, dtype=dtype, out=dtype)
        end = load_model(dtype, dtype="float32").network.module.state_dict()
        moved.append(torch.cat([(end[name] - start[name]).flatten() for name in start]).abs().mean().item())
    assert moved[0] > 1e-6
    assert moved[1] == pytest.approx(moved[0], rel=0.3)


def test_a_loss_that_is_not_finite_stops_the_run_before_it_touches_the_weights(monkeypatch):
    env = make_env(protocol="r3l")
    trainer = Trainer(load_model("starter-causal"), env, TrainSettings(), torch.float32)
    monkeypatch.setattr(Objective, "__call__", lambda _, __, own: own.sum() * torch.inf)
    with pytest.raises(FloatingPointError, match="not finite at step 1"):
        trainer.update(0, trainer.explore(0, env.tasks("train")[:4]))
    start = load_model("starter-causal").network.module.state_dict()
    torch.testing.assert_close(trainer.model.network.module.state_dict(), start, atol=0, rtol=0)


def test_an_environment_that_always_crashes_stops_the_run(monkeypatch):
    monkeypatch.setattr(Lottery, "step", lambda *_: 1 / 0)
    with pytest.raises(CrashError, match="ZeroDivisionError"):
        train(env=Lottery(), **SMALL, out="run")
    assert not Path("run/final").exists()


def test_other_settings_are_refused_and_a_finished_run_is_left_alone():
    first = train(**SMALL, steps=1, out="run")
    assert train(**SMALL, steps=1, out="run") == first
    assert json.loads(Path("run/config.json").read_text())["method"]["kl"] == 0
    with pytest.raises(InputError, match="alpha was 3"):
        train(**SMALL, steps=1, alpha=2, out="run")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top_k": 2}, "unknown setting"),
        ({"method": "ppo"}, "unknown method"),
        ({"method": "grpo", "credit": False}, "parts of r3l"),
        ({"group": 5}, "even group"),
        ({"temperature": 0}, "temperature"),
        ({"reflection_tokens": 5}, "reflection_tokens"),
        ({"eval_split": "train"}, "held-out"),
    ],
)
def test_bad_settings_are_refused_before_training(settings, cause):
    with pytest.raises(InputError, match=cause):
        train(out="run", **settings)
    assert not Path("run").exists()
