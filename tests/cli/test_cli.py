import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stock import write_game
from unstuck import make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.cli import main
from unstuck.envs.alfworld.household import Household
from unstuck.models.locate import STARTERS


def assert_refused(capsys, arguments, cause):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval --model starter-difusion", "no model 'starter-difusion'"),
        ("eval --model .", "config.json"),
        ("eval --env alfworld --data .", "no ALFWorld games"),
        ("eval --env alfworld --data nowhere", "missing folder"),
        ("eval --env alfwrld", "did you mean 'alfworld'"),
        ("eval --data .", "--env alfworld"),
        ("eval --split valid", "unknown split"),
        ("eval --split train", "--limit"),
        ("eval --select reverse,best", "unknown selector 'best'"),
        ("eval --seeds 1,x", "'x' for seeds"),
        ("eval --temperature=-1", "temperature"),
        ("eval --tempreature 1", "--tempreature"),
        ("eval --dtype int8", "unknown dtype"),
        ("eval --device cuda:99", "no device"),
        ("eval --config none.toml", "cannot read none.toml"),
        ("sft --steps 0", "steps"),
        ("play --task 999", "no task '999'"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(capsys, arguments, cause):
    assert_refused(capsys, arguments, cause)


@pytest.mark.parametrize(
    ("text", "cause"), [("limt = 3", "unknown setting 'limt'"), ("limit = ", "line 1"), ("limit = 'x'", "limit")]
)
def test_a_bad_config_file(capsys, text, cause):
    Path("c.toml").write_text(text + "\n")
    assert_refused(capsys, "eval --config c.toml", cause)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("model.safetensors", "cut short"), ("tokenizer.json", "cannot load"), ("config.json", "config.json")],
)
def test_a_truncated_model_file(capsys, name, cause):
    shutil.copytree(STARTERS["starter-diffusion"], "model")
    Path("model", name).write_bytes(Path("model", name).read_bytes()[:-300])
    assert_refused(capsys, "eval --model model", cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:30_000], "cut short"),
        (lambda text: text.replace("look at bowl under the desklamp", ""), "goal sentence is empty"),
        (lambda text: text.replace("look at bowl", "look at bowl " * 500), "goal is too long"),
    ],
)
def test_a_bad_game(capsys, games, change, cause):
    write_game("data", change(Path(make_env("alfworld", data=games).tasks("valid_unseen")[0].source).read_text()))
    assert_refused(capsys, "eval --env alfworld --data data", cause)


def test_flags_override_the_config_file():
    Path("c.toml").write_text('select = ["expert"]\nseeds = [4, 5]\nMax-Steps = 9\nlimit = 7\nout = "run"')
    assert main(["eval", "--config", "c.toml", "--limit", "2"]) == 0
    settings = json.loads(Path("run/config.json").read_text())["settings"]
    assert [settings[key] for key in ("select", "seeds", "max_steps", "limit")] == [["expert"], [4, 5], 9, 2]


def test_the_demo_shows_a_table_and_a_decision_and_resumes_by_itself(capsys):
    arguments = ["eval", "--select", "one-pass,reverse", "--limit", "20"]
    assert main(arguments) == 0
    first = capsys.readouterr().out
    assert all(text in first for text in ("One decision where they differ", "success %", "±", "reverse minus one-pass"))
    assert main(arguments) == 0
    assert capsys.readouterr().out == first
    assert len(list(Path("runs").iterdir())) == 1


def test_a_crashed_episode_is_shown_as_text_and_fails_the_command(capsys, monkeypatch):
    def crash(*_):
        raise RuntimeError("[/bold]\x1b[2J")

    monkeypatch.setattr(Household, "step", crash)
    assert main(["eval", "--select", "expert", "--limit", "2"]) == 1
    out = capsys.readouterr().out
    assert "6 episodes crashed" in out
    assert "[/bold]\ufffd[2J" in out


def test_training_that_spends_its_tokens_is_shown_as_complete(capsys):
    command = "train --steps 50 --tokens 1 --tasks 1 --group 2 --eval-tasks 1 --max-steps 2"
    assert main(command.split()) == 0
    out, err = capsys.readouterr()
    assert out.startswith("1 steps")
    assert "1/1 steps" in err


def test_later_attempts_are_told_below_the_table(capsys):
    command = "eval --model starter-causal --protocol r3l --attempts 3 --limit 2 --seeds 1 --max-steps 1"
    assert main(command.split()) == 0
    out = capsys.readouterr().out
    assert "With later attempts, sample solves 0.0% within 2, 0.0% within 3." in out
    assert "…" not in out


def test_a_person_plays(capsys, monkeypatch):
    env = make_env()
    (episode,) = play(env, EXPERT_POLICY, [Episode(env.tasks("test")[3], 0)], 30, 1)
    actions = [decision.action for decision in episode.decisions]
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("\n".join(["/undo", "/hint", "dance", "/undo", "/actions", *actions]))
    )
    assert main(["play", "--task", "3"]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in (f"Try: {actions[0]}", "Undone: dance", f"You won in {len(actions)} steps."))


def test_help_loads_no_torch():
    code = "import sys; from unstuck.cli import main; main(['eval', '--help']); assert 'torch' not in sys.modules"
    assert "--select" in subprocess.check_output([sys.executable, "-c", code], text=True)
