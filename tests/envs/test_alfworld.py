import json
import lzma
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest

from tests.stock import RELEASES, StockEngine, as_release, write_game
from unstuck import InputError, make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, Script, play
from unstuck.envs.base import Situation, Turn

KINDS = ("place", "two", "look", "clean", "heat", "cool")
NONSENSE = ["", " look ", "LOOK", "go to moon 1", "put mug 1 in/on desk 1", "move mug 1 to desk 1", "help", "é\nlook"]


@pytest.fixture(scope="module")
def tasks(games):
    return make_env("alfworld", data=games).tasks("valid_unseen")


@pytest.fixture(scope="module")
def stock():
    pytest.importorskip("alfworld", reason="the stock engine is not installed: make oracle")
    return StockEngine()


def wander(actions, rng):
    """Verbs first, so that the rare ones are tried too."""
    verb = rng.choice(sorted({action.split()[0] for action in actions}))
    return rng.choice([action for action in actions if action.split()[0] == verb])


def test_native_protocol_gives_the_stock_transcripts(games, shared, tasks):
    env, by_id, steps = make_env("alfworld", data=games, protocol="native"), {task.id: task for task in tasks}, 0
    with lzma.open(shared / "data/alfworld/valid_unseen_transcripts.jsonl.xz") as file:
        for game in map(json.loads, file):
            assert (env.reset(by_id.pop(game["game"])).observation, env.actions()) == (
                game["observation"],
                game["admissible"],
            )
            for expected in game["steps"]:
                step = env.step(expected["action"])
                assert (step.observation, env.actions(), step.success) == tuple(
                    expected[key] for key in ("observation", "admissible", "won")
                )
                steps += 1
    assert (steps, by_id) == (2396, {})


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", KINDS)
def test_random_and_invalid_play_matches_the_stock_engine(games, stock, tmp_path, release, kind):
    rng = Random(release + kind)
    source = rng.choice([t for t in make_env("alfworld", data=games).tasks("valid_seen") if t.kind == kind])
    path = write_game(tmp_path, as_release(source.source, release))
    env = make_env("alfworld", data=tmp_path, protocol="native")
    (task,) = env.tasks("valid_unseen")
    step, history, seen = env.reset(task), [], set()
    assert (step.observation, env.actions(), step.success) == stock.reset(path)
    for _ in range(70):
        seen.update(env.actions())
        luck = rng.random()
        if luck < 0.15:
            action = rng.choice(NONSENSE if luck < 0.07 else sorted(seen))
        elif luck < 0.4:
            action = env.expert(Situation(task.goal, "", tuple(history), tuple(env.actions())))[1]
        else:
            action = wander(env.actions(), rng)
        step = env.step(action)
        history.append(Turn(action, step.observation))
        assert (step.observation, env.actions(), step.success) == stock.step(action), history


def test_splits_hold_the_solvable_games_in_agentboards_order(games, labels, tasks):
    assert [task.id for task in tasks] == [
        json.loads(line)["additional_info"]["description"] for line in labels.read_text().splitlines()
    ]
    env = make_env("alfworld", data=games)
    assert [len(env.tasks(split)) for split in ("valid_seen", "valid_train")] == [140, 200]


@pytest.mark.parametrize("inner", ["", "json_2.1.1", "json_2.1.1/valid_unseen"])
def test_the_data_folder_may_be_named_at_any_level_or_by_the_variable(games, tasks, monkeypatch, inner):
    monkeypatch.setenv("ALFWORLD_DATA", str(games / inner))
    assert make_env("alfworld").tasks("valid_unseen") == tasks


def test_threads_and_snapshots_do_not_disturb_play(games, tasks):
    shared_env = make_env("alfworld", data=games, protocol="native")

    def transcript(task, detours):
        env, rng, detour_rng = shared_env.clone(), Random(task.id), Random(0)
        steps = [env.reset(task)]
        for _ in range(40):
            if detours:
                saved = env.snapshot()
                for _ in range(3):
                    env.step(wander(env.actions(), detour_rng))
                env.restore(saved)
            steps.append(env.step(wander(env.actions(), rng)))
        return steps

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda task: transcript(task, True), tasks[:32])) == [
            transcript(t, False) for t in tasks[:32]
        ]


@pytest.mark.parametrize(
    ("field", "old", "new", "cause"),
    [
        ("pddl_domain", "(pickupable ?o)", "", "its rules"),
        ("grammar", "You close the", "You slam the", "its wording"),
        ("pddl_problem", "(isCool ?o)", "(isSliced ?o)", "six task types"),
        ("grammar", "put a cool tomato in microwave.", "", "goal sentence is empty"),
    ],
)
def test_a_game_with_other_rules_is_refused(tasks, tmp_path, field, old, new, cause):
    game = json.loads(Path(tasks[2].source).read_text())
    assert old in game[field]
    write_game(tmp_path, game | {field: game[field].replace(old, new)})
    with pytest.raises(InputError, match=cause):
        make_env("alfworld", data=tmp_path).tasks("valid_unseen")


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-500], lambda text: "", lambda text: "[" * 100_000, lambda text: "{}"]
)
def test_a_damaged_game_is_named(tasks, tmp_path, damage):
    path = write_game(tmp_path, damage(Path(tasks[0].source).read_text()))
    with pytest.raises(InputError, match="cut short") as error:
        make_env("alfworld", data=tmp_path).tasks("valid_unseen")
    assert str(path) in str(error.value)


def test_agentboards_protocol(games, labels, tasks):
    env = make_env("alfworld", data=games, labels=labels)
    task = next(task for task in tasks if task.id.endswith("222917_366542"))
    opening = env.reset(task)
    assert opening.observation.startswith("You are in the middle")
    assert "task" not in opening.observation
    view = env.step("go to desk 2.")
    assert (view.observation, view.progress) == ("On the desk 2, you see a alarmclock 1.", 0.25)
    assert env.step("take alarmclock 1 from desk 2").progress == 0.5
    assert env.step("look").observation == view.observation
    assert env.step("put alarmclock 1 on desk 2").observation == "You put the alarmclock 1 in/on the desk 2."
    listing = env.step("check valid actions")
    assert "take alarmclock 1 from desk 2" in listing.observation
    assert listing.progress == 0.5
    for action in ("take alarmclock 1 from desk 2", "go to desk 1"):
        env.step(action)
    end = env.step("use desklamp 1")
    assert (end.reward, end.progress, end.success, end.terminated, end.truncated) == (1.0, 1.0, True, True, False)
    env.reset(task)
    assert [env.step("inventory").truncated for _ in range(30)] == [False] * 29 + [True]


def test_progress_is_unavailable_without_labels(games, tasks):
    env = make_env("alfworld", data=games)
    (episode,) = play(env, EXPERT_POLICY, [Episode(tasks[0], 0)], 30, 1)
    assert episode.end == "success"
    assert {step.progress for step in episode.steps} == {None}


@pytest.mark.usefixtures("stock")
def test_new_wording_earns_the_same_progress(games, labels, tasks, tmp_path):
    pair = tasks[1]
    write_game(tmp_path, as_release(pair.source, "downloaded"), pair.id)

    def progress(data):
        env = make_env("alfworld", data=data, labels=labels)
        task = next(task for task in env.tasks("valid_unseen") if task.id == pair.id)
        (episode,) = play(env, EXPERT_POLICY, [Episode(task, 0)], 30, 1)
        return [step.progress for step in episode.steps]

    assert 0.75 in progress(games)
    assert progress(tmp_path) == progress(games)


def test_the_expert_solves_the_training_games_from_text_alone(games):
    env, blind = make_env("alfworld", data=games), make_env("household")
    jobs = [Episode(task, 0) for task in env.tasks("valid_train")]
    # The advice comes from an environment that has never seen these games.
    policy = Script(lambda _, situation: EXPERT_POLICY.act(blind, situation))
    assert {episode.end for episode in play(env, policy, jobs, 30, 50)} == {"success"}
