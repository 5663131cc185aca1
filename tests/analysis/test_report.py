import csv
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import unstuck
from tests.analysis.made import attempt, crashed, episode, evaluation, step, training, turn
from unstuck.analysis.arms import Arm
from unstuck.analysis.curves import curve, mean_line, places, recipes, seed_lines
from unstuck.analysis.episodes import Episodes
from unstuck.analysis.evaluation_figures import step_curves
from unstuck.analysis.evaluations import evaluation_sections
from unstuck.analysis.parts import Chart, Column, Table
from unstuck.analysis.report import report
from unstuck.analysis.runs import open_runs, read_logs
from unstuck.analysis.training import training_sections

LLADA, QWEN = "GSAI-ML/LLaDA-8B-Instruct", "Qwen/Qwen2.5-1.5B-Instruct"


def read(*folders):
    runs = open_runs(folders)
    for run in runs:
        read_logs(run, Episodes())
    return runs


def sections(*folders):
    """Each section's tables by title, as lists of records; a figure is there as None."""
    runs = read(*folders)
    return [
        {
            part.title: None
            if isinstance(part, Chart)
            else [{column.name: cell for column, cell in zip(part.columns, row, strict=True)} for row in part.rows]
            for part in filter(None, section.parts)
        }
        for section in (*evaluation_sections(runs), *training_sections(runs))
    ]


def exported(name):
    with Path("export", name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def wins(select, won, seed=12):
    return [episode(f"t{i}", "ab", bool(one), select=select, seed=seed) for i, one in enumerate(won)]


@pytest.fixture
def run():
    return evaluation(Path("run"), wins("one-pass", [0, 0, 1, 0]) + wins("reverse", [1, 1, 1, 0]))


def test_real_runs_of_every_command_report_what_their_summaries_say():
    played = unstuck.evaluate(select="one-pass,vote", limit=3, seeds="12,22", max_steps=8, proposals=4, out="eval")
    trained = unstuck.train(steps=2, tasks=2, group=4, eval_tasks=3, max_steps=6, out="train")
    unstuck.sft(steps=2, batch=2, width=32, layers=1, out="sft")
    before = sorted(Path().glob("*/**/*"))

    assert report(["eval", "train", "sft"], export="export") == Path("report.html")

    for row, result in zip(exported("household-test-results.csv"), played["results"], strict=True):
        for rate in ("success", "progress", "retry"):
            assert float(row[f"{rate} %"]) == pytest.approx(100 * result[f"{rate}_rate"])
    (difference,) = exported("household-test-differences-in-points.csv")
    assert float(difference["progress low"]) == pytest.approx(100 * played["differences"][0]["progress"]["low"])
    (row,) = exported("training-on-household-results.csv")
    assert int(row["tokens generated"]) == trained["tokens_generated"]
    assert float(row["success after %"]) == pytest.approx(100 * trained["after"]["success_rate"])
    assert exported("sft-results.csv")[0]["steps"] == "2"
    assert Path("export/training-on-household-curves-by-tokens.svg").exists()
    for figure in Path("export").glob("*.svg"):
        assert ElementTree.parse(figure).getroot().tag.endswith("svg")
        assert figure.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert [path for path in sorted(Path().glob("*/**/*")) if path.parts[0] != "export"] == before


def test_real_later_attempts_report_what_the_summary_says():
    played = unstuck.evaluate("starter-causal", protocol="r3l", attempts=3, limit=8, seeds=12, max_steps=8, out="eval")
    (tables,), (result,) = sections(Path("eval")), played["results"]
    (row,) = tables["Success with later attempts"]
    assert [row[f"within {n} %"] for n in (1, 2, 3)] == [100 * share for share in result["success_within"]]
    read_logs(open_runs([Path("eval")])[0], episodes := Episodes())
    assert sum("verdict" in row for row in episodes.rows) == 8 * (1 - result["success_rate"]) > 0


def test_later_attempts_stand_apart_from_the_first():
    lost, won, broke = attempt(1, "c"), attempt(0, "d", True), attempt(1, "", end="error", error="Boom")
    laters = [[won], [lost, won], [lost, lost]]
    played = [episode("t0", "a", True, later=[]), episode("t4", "ab", later=[broke], error="Boom")]
    played += [episode(f"t{i}", "ab", later=later) for i, later in enumerate(laters, 1)]
    three = evaluation(
        Path("three"), played + wins("expert", [1]), select=["reverse", "expert"], attempts=3, pivot="start"
    )
    two = evaluation(Path("two"), [episode("t0", "ab", later=[won])], attempts=2, pivot="random")
    once = evaluation(Path("once"), wins("reverse", [1]))
    (tables,) = sections(three, two, once)
    rows = [list(row.values()) for row in tables["Success with later attempts"]]
    assert rows == [["reverse · three", "start", 25, 50, 75], ["reverse · two", "random", 0, 100, None]]
    assert [row["success %"] for row in tables["Results"]] == [25, 100, 0, 100]
    assert read(three)[0].tallies["reverse"].ends == {"success": 1, "out of steps": 3, "error": 1}
    assert "With later attempts" not in sections(once)[0]


def test_the_command_loads_no_torch_and_its_help_no_matplotlib(run):
    code = """
import sys
from unstuck.cli import main
assert main(["report", "--help"]) == 0 and "matplotlib" not in sys.modules
assert main(["report", "nowhere"]) == 2
assert main(["report", "run", "--out", "out/r.html"]) == 0 and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "nowhere is no run folder" in done.stderr
    assert Path("out/r.html").exists()


def test_loops_and_curves_match_a_case_worked_by_hand():
    rising = [turn(action, progress=progress) for action, progress in zip("abcd", (0, 0.5, 0.5, 1), strict=True)]
    torn = turn("a", "Again.", candidates=["a", "z"], votes=[3, 1], probabilities=[0.5, 0.5])
    played = [episode("t0", rising, True), episode("t1", ["a", torn, "a"]), episode("t2", "babab"), crashed("t3")]
    folder = evaluation(Path("run"), played)
    (tables,), (run,) = sections(folder), read(folder)

    loops = [(row["repeats"], row["retries"], row["episodes"]) for row in tables["Commonest loops"]]
    assert loops == [("a", 2, 1), ("a ⇄ b", 1, 1)]
    (way,) = tables["Was there a way out?"]
    assert (way["turns in loops"], way["nothing else was proposed %"]) == (4, 75)
    (result,) = tables["Results"]
    assert (result["episodes"], result["errors"], result["success %"]) == (4, 1, pytest.approx(100 / 3))
    assert tables["Cost"][0]["tokens a decision"] == 10
    tally = run.tallies["reverse"]
    assert tally.ends == {"success": 1, "out of steps, in a loop": 2, "error": 1}
    curves = step_curves(Arm(run, "reverse", tally, "", ""), 5)
    assert curves["Solved, %"] == pytest.approx([0, 0, 0, 100 / 3, 100 / 3])
    assert curves["Progress, %"] == pytest.approx([0, 50 / 3, 50 / 3, 100 / 3, 100 / 3])
    assert curves["In a loop, %"] == pytest.approx([0, 100 / 3, 200 / 3, 50, 0])


@pytest.mark.parametrize("other", [{"data": "tasks-2"}, {"protocol": "native"}, {"max_steps": 9}, {"labels": "v2"}])
def test_runs_of_other_tasks_or_rules_are_never_compared(other):
    first = evaluation(Path("a"), wins("reverse", [1, 0]))
    found = sections(first, evaluation(Path("b"), wins("reverse", [1, 1]), **other))
    assert [[row["success %"] for row in tables["Results"]] for tables in found] == [[50], [100]]
    assert not any("Differences in points" in tables for tables in found)


def test_runs_with_other_seeds_pair_by_task_and_are_not_pooled():
    first = evaluation(Path("a"), wins("reverse", [1, 0, 0]) + wins("reverse", [0, 0, 0], seed=22))
    second = evaluation(Path("b"), wins("reverse", [1, 1], seed=7), seeds=[7], temperature=0.3)
    (tables,) = sections(first, second)
    (row,) = tables["Differences in points"]
    assert (row["selector"], row["minus"]) == ("reverse · b", "reverse · a")
    assert (row["success"], row["success low"], row["success high"]) == (75, 50, 100)
    assert [row["temperature"] for row in tables["Results"]] == [0.9, 0.3]
    assert "By temperature" in tables
    third = evaluation(Path("c"), wins("reverse", [1, 1]), model="another", temperature=0.3)
    assert "By temperature" not in sections(first, third)[0]


def test_selectors_in_runs_of_their_own_are_paired_at_each_temperature():
    folders = [
        evaluation(Path(f"{select}{t}"), wins(select, [1, 0]), select=[select], temperature=t)
        for t in (1, 2)
        for select in ("vote", "reverse")
    ]
    rows = sections(*folders)[0]["Differences in points"]
    pairs = {(row["selector"].split()[-1], row["minus"].split()[-1]) for row in rows}
    assert pairs == {("reverse1", "vote1"), ("reverse2", "vote2"), ("vote2", "vote1"), ("reverse2", "reverse1")}


def test_training_curves_skip_what_a_step_lacks():
    steps = [step(1), step(2, reviews=0, pivots=[], improvement_rate=None, grad_norm=float("nan")), step(3)]
    r3l, grpo = read(training(Path("a"), steps), training(Path("b"), steps, explorer="bases", method="grpo"))
    assert curve(r3l, "validity") == {1: 75, 3: 75}
    assert curve(r3l, "pivot") == {1: 1.5, 3: 1.5}
    assert curve(r3l, "grad_norm") == {1: 1, 3: 1}
    assert curve(r3l, "held_out") == {0: 25, 3: 75}
    assert places(r3l, "tokens") == {0: 0, 1: 100, 2: 200, 3: 300}
    assert curve(grpo, "validity") == curve(grpo, "retry_trigger_rate") == {}


def test_runs_that_differ_in_their_seed_alone_are_one_recipe():
    arms = {"a": {}, "b": {"pivot": "start"}, "c": {"credit": False}, "d": {"method": "grpo"}}
    folders = [training(Path(arm, str(seed)), [step(1)], seed=seed, **arms[arm]) for seed in range(3) for arm in arms]
    found = recipes(read(*folders, training(Path("again"), [step(1)], seed=0)))
    names = ["r3l", "r3l, pivot start", "r3l without credit", "grpo"]
    assert [recipe.label for recipe in found] == [*(f"{name} · 3 seeds" for name in names), "r3l · again"]
    assert [run.name for run in found[1].runs] == ["b/0", "b/1", "b/2"]
    assert len(recipes(read(folders[0], training(Path("other"), [step(1)], model="other", seed=1)))) == 2


def test_seeds_are_averaged_at_equal_tokens_and_a_spent_budget_is_a_finished_run():
    def seed(number, tokens, rates):
        steps = [step(n, tokens_generated=tokens) for n in range(1, len(rates))]
        folder = training(Path("r3l", str(number)), steps, rates=dict(enumerate(rates)), seed=number, tokens=200)
        config = json.loads((folder / "config.json").read_text())
        config["settings"]["steps"] = 1000
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    folders = [seed(0, 100, [0.2, 0.4, 0.5]), seed(1, 400, [0.2, 1.0]), seed(2, 50, [0.2, 0.3])]
    (recipe,) = recipes(read(*folders[:2]))
    assert mean_line(seed_lines(recipe, "held_out", "tokens")).tolist() == [[0, 20], [100, 40], [200, 55]]
    assert len(mean_line(seed_lines(recipe, "reward", "tokens"))) == 0

    (folders[2] / "summary.json").unlink()
    assert report(folders, export="export").read_text("utf-8").count("is not finished") == 1
    states = [row["state"] for row in exported("runs-overview.csv")]
    assert states == ["2 steps", "1 steps", "not finished: 1 of 1,000 steps and 50 of 200 tokens so far"]
    (row,) = exported("training-on-household-results-over-seeds.csv")
    assert [float(cell) for cell in list(row.values())[1:]] == pytest.approx([2, 20, 75, 50 / 2**0.5, 300])
    assert "r3l · 3 seeds" in Path("export/training-on-household-held-out-success.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({}, [(7.59, 28.10), (14.18, 35.26)]),
        ({"model": "/models/illada-8b-instruct/"}, [(5.10, 20.32), (10.07, 28.20)]),
        ({"env": "scienceworld", "split": "agentboard"}, [(3.89, 22.36), (6.85, 22.82)]),
        ({"model": "GSAI-ML/LLaDA-8B-Base"}, []),
        ({"env": "household"}, []),
        ({"protocol": "native"}, []),
        ({"split": "valid_seen"}, []),
    ],
)
def test_reflect_reverses_figures_stand_only_beside_its_recipe(change, shown):
    played = [one for select in ("one-pass", "vote", "reverse") for one in wins(select, [1, 0])]
    recipe = {"model": LLADA, "env": "alfworld", "split": "valid_unseen", "select": ["one-pass", "vote", "reverse"]}
    rows = sections(evaluation(Path("run"), played, limit=2, **recipe | change))[0].get("Beside the paper", [])
    assert [(row["paper's success %"], row["paper's progress %"]) for row in rows] == shown
    assert all(row["success %"] == 50 and row["this run has"] == "--limit 2" for row in rows)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({}, [0.928]),
        ({"method": "grpo"}, [0.720]),
        ({"credit": False}, [0.914]),
        ({"env": "webshop", "split": "r3l_train", "eval_split": "r3l_test"}, [0.663]),
        ({"credit": False, "positive": False}, []),
        ({"method": "dapo"}, []),
        ({"eval_split": "valid_unseen"}, []),
        ({"split": "valid_train"}, []),
        ({"model": "starter-causal"}, []),
    ],
)
def test_r3ls_figures_stand_only_beside_its_recipe(change, shown):
    recipe = {"model": QWEN, "env": "alfworld", "eval_split": "valid_seen"}
    rows = sections(training(Path("run"), [step(1)], **recipe | change))[0].get("Beside the paper", [])
    assert [(row["reward"], row["paper's reward"]) for row in rows] == [(0.75, figure) for figure in shown]


def test_a_math_evaluation_is_matched_through_the_run_that_trained_its_model():
    math = {"env": "math", "protocol": "r3l", "max_steps": 3}
    taught = training(
        Path("taught"), [step(1)], model=QWEN, benchmark="dapo", eval_split=None, lora=8, pivot="start", **math
    )
    folders = [
        evaluation(Path(name), wins("sample", [1, 0]), model, select=["sample"], benchmark="gsm8k", **math)
        for name, model in (("before", QWEN), ("after", "taught/final"))
    ]
    rows = sections(*folders, taught)[0]["Beside the paper"]
    shown = [(row["method"], row["paper's reward"], row["this run has"]) for row in rows]
    assert shown == [("untrained", 0.665, ""), ("r3l", 0.721, "--lora 8, --pivot start")]
    assert len(sections(*folders)[0]["Beside the paper"]) == 1


def test_formulas_stay_text_and_negative_numbers_stay_numbers():
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", 'a,"b"\n=c', "é|<b>"]
    table = Table("", "", [Column("=run"), Column("gain", "+.1f")], [[text, -0.25] for text in texts])
    head, *rows = csv.reader(table.csv().removeprefix("\ufeff").splitlines())
    assert head == ["'=run", "gain"]
    assert [row[0] for row in rows] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "'=1", 'a,"b" =c', "é|<b>"]
    assert {row[1] for row in rows} == {"-0.25"}
    lines = table.markdown().splitlines()
    assert (lines[1], lines[-1]) == ("| --- | ---: |", r"| é\|\<b\> | -0.2 |")


def test_unfinished_runs_report_what_is_there(run):
    cut = training(Path("cut"), [step(1), step(2)])
    for log in (run / "episodes.jsonl", cut / "metrics.jsonl"):
        log.write_bytes(log.read_bytes()[:-30])
    (run / "summary.json").unlink()
    new = evaluation(Path("new"), [])
    (new / "episodes.jsonl").unlink()
    broken = evaluation(Path("broken"), [crashed("t0")], data="tasks-2")
    page = report([run, cut, new, broken, training(Path("waiting"), [])], export="export").read_text("utf-8")
    assert [row["episodes"] for row in exported("household-test-results.csv")] == ["4", "3"]
    assert [row["steps"] for row in exported("training-on-household-results.csv")] == ["1", "0"]
    assert "not finished: 7 episodes so far" in page


def test_runs_of_one_name_are_told_apart_and_one_run_counts_once():
    first, second = (evaluation(Path(parent, "run"), []) for parent in "ab")
    assert [run.name for run in open_runs([first, second, first.resolve()])] == ["a/run", "b/run"]


def test_only_a_reports_own_files_are_replaced(monkeypatch):
    run = evaluation(Path("run"), [])
    for _ in range(2):
        report(run, export="export")
    config = (run / "config.json").read_bytes()
    with pytest.raises(unstuck.InputError, match="is no report"):
        report(run, out=run / "config.json")
    assert (run / "config.json").read_bytes() == config

    Path("mine").mkdir()
    Path("mine/runs-settings.csv").write_text("mine")
    with pytest.raises(unstuck.InputError, match="is from no report"):
        report(run, export="mine")
    assert [path.read_text() for path in Path("mine").iterdir()] == ["mine"]

    monkeypatch.chdir(run)
    with pytest.raises(unstuck.InputError, match="inside the run's folder"):
        report(".")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"runs": []}, "at least one run"),
        ({"runs": ["run", "nowhere"]}, "nowhere is no run folder"),
        ({"out": "run"}, "is a folder"),
        ({"out": "run/config.json/r.html"}, "cannot write"),
        ({"export": "run/config.json"}, "is a file"),
    ],
)
def test_bad_arguments_are_named(given, message):
    with pytest.raises(unstuck.InputError, match=message):
        report(**{"runs": evaluation(Path("run"), [])} | given)
    assert not Path("report.html").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("episodes.jsonl", "{oops\n", "line 1 is damaged"),
        ("episodes.jsonl", '{"a": 1}\n', "a line is no episode"),
        ("config.json", json.dumps({"format": 1, "command": "eval"}), "config.json: it is damaged"),
    ],
)
def test_damaged_files_are_named(run, name, text, message):
    (run / name).write_text(text)
    with pytest.raises(unstuck.InputError, match=message):
        report(run)
