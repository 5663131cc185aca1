"""Each command in each environment, and each recipe, with tiny models."""

import json
import re
import tomllib
from io import StringIO
from pathlib import Path

import pytest

from tests.tiny import write_causal, write_checkpoint
from tests.worlds import NAMES
from unstuck import make_env
from unstuck.cli import main
from unstuck.runs.folder import read_log
from unstuck.training.methods import METHODS

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*/*.toml"))
STEP = "--steps 1 --tasks 1 --group 2 --eval-tasks 1 --max-steps 2 --reply-tokens 8 --reflection-tokens 200"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_causal(folder / "causal", context=16384, num_hidden_layers=1)
    write_checkpoint(folder / "diffusion", "llada")
    return folder


def run(command, *more, **flags):
    return main([*command.split(), *map(str, more), *(f"--{name}={value}" for name, value in flags.items())])


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.rpartition(":")[2])
def test_every_command_runs_with_no_split_and_no_labels(options, name, monkeypatch, capsys):
    flags = options(name) | {"env": name}
    monkeypatch.setattr("sys.stdin", StringIO("/rules\n/hint\nlook\n/undo\n/quit\n"))
    assert run("play", **flags) == 0
    assert re.search(r"Try: \S.*Undone: look", capsys.readouterr().out, re.DOTALL)

    assert run("sft --kind causal --steps 2 --batch 1 --width 32 --layers 1 --out causal", **flags) == 0
    assert run("sft --steps 2 --batch 2 --width 32 --layers 1 --out diffusion", **flags) == 0
    assert run(f"train --model causal {STEP} --check-reward --out trained", **flags) == 0
    (line,) = read_log(Path("trained/metrics.jsonl"))
    assert (line["errors"], line["diverged"]) == (0, 0)
    assert line["tokens_generated"]
    for model, select in (("trained", "sample,reverse"), ("diffusion", "reverse,expert")):
        small = "--limit 1 --seeds 0 --max-steps 2 --proposals 3 --masks 2"
        assert run(f"eval {small}", model=model, select=select, out=f"{model}-eval", **flags) == 0
        assert all(record["turns"] for record in read_log(Path(f"{model}-eval/episodes.jsonl")))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_recipe_plans_without_weights_and_runs_a_step(recipe, options, shared, models, capsys):
    settings, command = tomllib.loads(recipe.read_text()), re.search(r"# unstuck (\w+)", recipe.read_text())[1]
    name, paper = settings["env"], recipe.parent.name
    flags = options(name) | {"config": recipe}
    if paper == "reflect-reverse" and name != "jericho":  # whose labels we do not have
        flags["labels"] = shared / "data/agentboard"
    if name == "countdown":
        Path("tasks.jsonl").write_text("\n".join([json.dumps({"nums": [n, 2], "target": 2 * n}) for n in range(400)]))
        flags["data"] = "tasks.jsonl"
    assert run(f"{command} --dry-run", **flags) == 0
    assert f"{settings['model']} (from the hub" in capsys.readouterr().out
    assert not Path("runs").exists()

    small = STEP if command == "train" else "--limit 1 --seeds 0 --max-steps 1 --reply-tokens 8 --proposals 2"
    model = models / ("causal" if paper == "r3l" else "diffusion")
    assert run(f"{command} {small} --out run", model=model, **flags) == 0
    assert json.loads(Path("run/config.json").read_text())["settings"]["protocol"] == settings["protocol"]
    assert next(read_log(Path("run/episodes.jsonl")))["turns"]


@pytest.mark.parametrize("flag", [*(f"--method {name}" for name in METHODS), "--no-reflect", "--no-credit"])
def test_a_baseline_or_an_ablation_is_one_flag_away(flag, options, capsys):
    recipe = next(path for path in RECIPES if path.stem == "qwen2.5-1.5b-math")
    assert run(f"train --dry-run {flag}", config=recipe, **options("math")) == 0
    plan = capsys.readouterr().out
    assert ("explorer reflect-retry, credit True" in plan) == (flag == "--method r3l")
    assert "train[300:], 1,700 tasks" in plan


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval --env countdown --split nothing", "unknown split"),
        ("eval --env babyai --protocol r3l", "protocol"),
        ("eval --model gone", "no model"),
        ("train --env countdown --eval-split train[:5]", "shares tasks"),
        ("train --group 3", "even group"),
        ("sft --transcripts gone.jsonl", "cannot read"),
    ],
)
def test_a_dry_run_finds_what_the_run_would(command, cause, capsys):
    assert run(f"{command} --dry-run") == run(command) == 2
    planned, ran = capsys.readouterr().err.splitlines()
    assert cause in planned == ran


def test_games_that_nothing_scores_are_played_by_hand_and_never_rated(shared, capsys):
    data = shared / "data/jericho/zork-mit"
    assert run("eval --env jericho", data=data) == run("train --env jericho", data=data) == 2
    assert "no score" in capsys.readouterr().err
    assert make_env("jericho", data=data).tasks("unscored")
