import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from random import Random

import psutil
import pytest
from jericho import FrotzEnv

from unstuck import InputError, make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.envs.base import NO_ACTION
from unstuck.envs.jericho import env as jericho_env

LABEL = {
    "task": "jericho",
    "id": 0,
    "goal": "Get to the food.",
    "subgoals": ["Food, Room!", "Food Room", "Sleeping Room"],
    "additional_info": {"subtask": "snacktime", "init_obs": "You are a hungry dog."},
}


@pytest.fixture(scope="module")
def stories(shared):
    return shared / "data/jericho"


@pytest.fixture(scope="module")
def env(stories):
    with closing(make_env("jericho", data=stories, protocol="native")) as env:
        yield env


@pytest.fixture(params=[0, 1], ids=["library", "snacktime"])
def task(env, request):
    return env.tasks("test")[request.param]


def write_labels(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def workers():
    return [child for child in psutil.Process().children() if "unstuck.envs.workers" in child.cmdline()]


@pytest.mark.parametrize("protocol", ["native", "agentboard"])
def test_both_walkthroughs_reach_the_top_score(stories, protocol):
    with closing(make_env("jericho", data=stories, protocol=protocol, max_steps=60)) as env:
        episodes = list(play(env, EXPERT_POLICY, [Episode(task, 0) for task in env.tasks("test")], 60, 2))
        assert env.progress_name == "score"
    assert sorted((one.task.id, len(one.decisions)) for one in episodes) == [("library", 52), ("snacktime", 34)]
    assert {(one.end, one.reward, one.steps[-1].progress) for one in episodes} == {("success", 1, 1)}


def test_text_and_score_are_the_stock_interpreters(env, task):
    stock, rng = FrotzEnv(task.source), Random(0)
    assert env.reset(task).observation == stock.reset()[0]
    best = 0
    for planned in stock.get_walkthrough()[:-1]:
        for action in (planned, rng.choice(["look", "inventory", "frobnicate", "take"])):
            text, _, _, info = stock.step(action)
            step, best = env.step(action), max(best, info["score"])
            assert (step.observation, step.progress) == (text, best / stock.get_max_score())
    assert best > 0


def test_an_answer_depends_on_nothing_that_other_episodes_did(env):
    words = ["help", "n", "q", "quit", "y", "restart", "space", "enter", "look", "w", "e", "take", "i", "script", "é✓"]

    def run(seed, other):
        rng = Random(seed)
        other.reset(env.tasks("test")[seed % 2])
        return [(other.snapshot(), action := rng.choice(words), other.step(action)) for _ in range(25)]

    def again(turn):
        other = env.clone()
        other.restore(turn[0])
        return other.step(turn[1])

    turns = [turn for seed in range(12) for turn in run(seed, env)]
    Random(0).shuffle(turns)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(again, turns)) == [step for *_, step in turns]


def test_odd_text_neither_hangs_nor_shifts_later_answers(env, task):
    env.reset(task)
    usual = env.step("inventory").observation
    for action in [
        "\\boxed{look}",
        "\\X",
        "look\nwest",
        "",
        NO_ACTION,
        "a " * 50_000,
        "\0\ud800",
        "ĂĄ… west",
        "é" * 200,
    ]:
        env.reset(task)
        assert not env.step(action).terminated
        assert env.step("inventory").observation == usual, action[:20]


def test_a_key_prompt_takes_one_key(env):
    env.reset(env.tasks("test")[0])
    assert "next subject" in env.step("help").observation
    assert env.actions() == []
    assert env.step("xylophone").observation == ""
    assert "Lobby" in env.step("quit the menu").observation
    assert "carrying" in env.step("inventory").observation


@pytest.mark.parametrize(
    "name", ["jericho-game-suite/library.z5", "jericho-game-suite/snacktime.z8", "zork-mit/zork1.z3"]
)
@pytest.mark.filterwarnings("ignore::jericho.UnsupportedGameWarning")
def test_no_action_writes_or_reads_a_file(stories, tmp_path, name):
    before = set(workers())
    with closing(make_env("jericho", data=shutil.copy(stories / name, tmp_path), protocol="native")) as env:
        (task,) = env.tasks(env.default_split)
        env.reset(task)
        (folder,) = (Path(worker.cwd()) for worker in set(workers()) - before)
        (copy,) = folder.iterdir()
        for verb in ("save", "script", "script on", "transcript", "recording on", "replay", "#record", "restore"):
            for action in (verb, f"look. {verb}", f"look then {verb}", f"{verb}\nmine", f"{verb}. {'wait. ' * 20}"):
                env.reset(task)
                env.step(action)
                env.step(str(tmp_path / "mine"))
        assert list(folder.iterdir()) == [copy]
        assert [path.name for path in tmp_path.iterdir()] == [Path(name).name]

        # Not even a saved game that lies where the interpreter would look.
        stock = FrotzEnv(shutil.copy(copy, tmp_path), seed=1)
        stock.step("save")
        shutil.copy(*tmp_path.glob("*.qzl"), folder)
        assert "fail" not in stock.step("restore")[0].lower()
        env.reset(task)
        assert "fail" in env.step("restore").observation.lower()


def test_valid_actions_cover_the_walkthroughs_effects(env, task):
    stock = FrotzEnv(task.source)
    env.reset(task)
    stock.reset()

    def world_after(action):
        state = stock.get_state()
        stock.step(action)
        world = stock.get_world_state_hash()
        stock.set_state(state)
        return world

    checked = 0
    for action in stock.get_walkthrough():
        if action.lower() in ("get book", "take wand"):
            saved, checked = env.snapshot(), checked + 1
            assert world_after(action) in set(map(world_after, env.actions())), action
            assert env.snapshot() is saved
        env.step(action)
        stock.step(action)
    assert checked == 1
    assert env.choices() == []


def test_agentboards_folder_brings_its_labels(stories, tmp_path, caplog):
    shutil.copytree(stories / "jericho-game-suite", tmp_path / "data/jericho/z-machine-games-master/jericho-game-suite")
    write_labels(tmp_path / "data/jericho/test.jsonl", LABEL, LABEL | {"additional_info": {"subtask": "darkhunt"}})
    with closing(make_env("jericho", data=tmp_path / "data")) as env:
        (task,) = env.tasks("test")
        assert (task.goal, env.reset(task).observation) == ("Get to the food.", "You are a hungry dog.")
        steps = [env.step(action) for action in ("w. e", "Check the valid ACTIONS", "look, then e", "e", "n")]
        assert env.progress_name == "subgoals"
    assert [step.progress for step in steps] == [1 / 3, 1 / 3, 2 / 3, 2 / 3, 1]
    assert [step.terminated and step.success for step in steps] == [False] * 4 + [True]
    assert sum(step.reward for step in steps) == pytest.approx(1)
    assert "east" in steps[1].observation
    assert "\n" not in steps[0].observation
    assert "1 of 2 labelled games have no story file: huntdark" in caplog.text


def test_twenty_labels_without_names_go_by_position(stories, tmp_path):
    labels = write_labels(tmp_path / "x.jsonl", *({"goal": f"goal {i}", "subgoals": ["x"]} for i in range(20)))
    tasks = make_env("jericho", data=stories, labels=labels).tasks("test")
    assert [(task.id, task.goal) for task in tasks] == [("library", "goal 6"), ("snacktime", "goal 9")]


def test_an_unrecognised_build_plays_and_says_that_it_has_no_score(stories):
    with closing(make_env("jericho", data=stories / "zork-mit")) as env:
        tasks = env.tasks(env.default_split)
        env.reset(tasks[0])
        step = env.step("open mailbox")
        assert ("leaflet" in step.observation, step.progress) == (True, None)
        assert env.describe()["unscored"] == ["zork1", "zork2", "zork3"]
        with pytest.raises(InputError, match="no walkthrough for zork1"):
            env.require_expert(tasks)
        with pytest.raises(InputError, match="no score for these builds of zork1, zork2, zork3"):
            env.require_scores(tasks)


def test_unrecognised_builds_stay_out_of_the_rates_unless_labels_score_them(stories, tmp_path):
    for name in ("zork-mit/zork1.z3", "jericho-game-suite/library.z5"):
        shutil.copy(stories / name, tmp_path)
    env = make_env("jericho", data=tmp_path)
    assert [[task.id for task in env.tasks(split)] for split in ("test", "unscored")] == [["library"], ["zork1"]]
    labels = write_labels(tmp_path / "x.jsonl", {"game": "zork1", "subgoals": ["reveals a leaflet"]})
    with closing(make_env("jericho", data=tmp_path, labels=labels)) as env:
        env.reset(*env.tasks("test"))
        assert env.step("open mailbox").success


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_worker_that_hangs_or_dies_costs_no_later_episode(stories, monkeypatch, fault):
    before = set(workers())
    with closing(make_env("jericho", data=stories)) as env:
        task = env.tasks("test")[0]
        opening = env.reset(task)
        (worker,) = set(workers()) - before
        worker.send_signal(fault)
        if fault == signal.SIGSTOP:
            with monkeypatch.context() as patch:
                patch.setattr(jericho_env, "STEP_SECONDS", 0.2)
                with pytest.raises(TimeoutError):
                    env.step("look")
        else:
            worker.wait(10)
        assert env.reset(task) == opening
    assert set(workers()) <= before


def test_bad_input_names_its_cause(stories, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "page.z5").write_text("<html>" * 100)
    (tmp_path / "cut.z5").write_bytes((stories / "jericho-game-suite/library.z5").read_bytes()[:30_000])
    for data, message in [
        (None, "needs story files"),
        (tmp_path / "nowhere", "does not exist"),
        (tmp_path / "empty", "no story files"),
        (tmp_path / "page.z5", "no Z-machine story file"),
        (tmp_path / "cut.z5", "shorter than its header"),
    ]:
        with pytest.raises(InputError, match=message):
            make_env("jericho", data=data)
    for rows, message in [
        ([LABEL, LABEL], "line 2: a second label for snacktime"),
        ([{"subgoals": ["x"]}], "line 1: the label names no game"),
        ([LABEL | {"subgoals": ["?!"]}], "line 1: a subgoal has no letter"),
        ([{"game": "zork1", "subgoals": ["x"]}], "none of the labelled games"),
    ]:
        with pytest.raises(InputError, match=message):
            make_env("jericho", data=stories, labels=write_labels(tmp_path / "x.jsonl", *rows))
