import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

from unstuck import InputError, make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.envs.babyai.level import LEVELS, make_grid
from unstuck.envs.babyai.scene import look
from unstuck.envs.babyai.subgoals import remaining
from unstuck.envs.base import NO_ACTION, Situation, Task

ANYWHERE = Situation("")


@pytest.fixture(scope="module")
def label_file(shared):
    return shared / "data/agentboard/babyai/test.jsonl"


@pytest.fixture
def rows(label_file):
    return [json.loads(line) for line in label_file.read_text().splitlines()]


def expert_episodes(env, tasks, max_steps):
    return list(play(env, EXPERT_POLICY, [Episode(task, 0) for task in tasks], max_steps, 16))


def steps(env, task_id, *actions):
    return [env.reset(Task(task_id, "")), *map(env.step, actions)]


@pytest.mark.parametrize("protocol", ["native", "agentboard"])
def test_all_goals_and_openings_are_agentboards(rows, protocol):
    env = make_env("babyai", protocol=protocol)
    tasks = env.tasks("test")
    assert [env.reset(task).observation for task in tasks] == [row["additional_info"]["init_obs"] for row in rows]
    changed = [(row["goal"], task.goal) for row, task in zip(rows, tasks, strict=True) if row["goal"] != task.goal]
    assert len(changed) == (7 if protocol == "agentboard" else 0)
    assert all(old.replace("then", "and").replace("after you", "and") == new for old, new in changed)


def test_the_expert_reaches_full_progress(shared):
    env = make_env("babyai", data=shared / "data/agentboard", max_steps=100)
    episodes = expert_episodes(env, env.tasks("test"), 100)
    lengths = [len(episode.decisions) for episode in episodes if episode.steps[-1].progress == 1]
    assert len(lengths) >= 108
    assert sum(length <= 30 for length in lengths) >= 100
    for episode in episodes:
        progress = [step.progress for step in episode.steps]
        assert progress == sorted(progress)
        assert episode.reward == (episode.end == "success")


def test_labels_do_not_steer_the_expert(label_file):
    plain, labelled = (make_env("babyai", protocol="native", labels=path) for path in (None, label_file))
    tasks = [Task(f"{name}/1234", "") for name in LEVELS]
    first, second = (expert_episodes(env, tasks, 100) for env in (plain, labelled))
    assert [episode.decisions for episode in first] == [episode.decisions for episode in second]
    assert {(episode.end, episode.steps[-1].progress) for episode in first} == {("success", None)}


@pytest.mark.parametrize("name", LEVELS)
def test_the_expert_takes_over_from_random_play(name):
    env = make_env("babyai", protocol="native", max_steps=300)
    # A wrong door or object loses the Debug levels, so there the play only walks.
    allowed = ("turn", "move", "go to") if "Debug" in name else ""
    for seed in range(10_000, 10_003):
        rng, step, played = Random(seed), env.reset(Task(f"{name}/{seed}", "")), 0
        while not (step.terminated or step.truncated):
            action = env.expert(ANYWHERE)[1]
            assert action in env.actions()
            if (played := played + 1) < 30 and rng.random() < 0.7:
                action = rng.choice([one for one in env.actions() if one.startswith(allowed)])
            step = env.step(action)
        assert step.success, seed


@pytest.mark.parametrize("name", LEVELS)
def test_moves_and_sight_agree_with_a_stock_grid(name):
    env, grid, rng = make_env("babyai", protocol="native"), make_grid(name), Random(name)
    env.reset(Task(f"{name}/1235", ""))
    grid.reset(seed=1235)
    grid.max_steps = 10_000
    for _ in range(40):
        before = env.snapshot()
        _, mask = grid.gen_obs_grid()
        assert set(look(before.scene, before.scene.pose).values()) == {(6 - j, i - 3) for i, j in np.argwhere(mask)}
        move = before.moves[action := rng.choice(env.actions())]
        step = env.step(action)
        results = [grid.step(one) for one in move.steps]
        if step.terminated:
            assert step.success == next(reward > 0 for _, reward, over, *_ in results if over)
            break
        x, y = grid.agent_pos
        assert move.end == env.snapshot().scene.pose == (y * grid.width + x, grid.agent_dir)
        if action.startswith("pickup"):
            assert action.startswith(f"pickup {grid.carrying.color} {grid.carrying.type}")


def test_a_clone_goes_on_from_any_snapshot_in_any_thread():
    env, rng = make_env("babyai", protocol="native"), Random(0)
    env.reset(Task("KeyCorridorS6R3/7", ""))
    saved, actions, results = [], [], []
    for _ in range(30):
        saved.append(env.snapshot())
        actions.append(rng.choice(env.actions()) if rng.random() < 0.4 else env.expert(ANYWHERE)[1])
        results.append(env.step(actions[-1]))

    def resume(turn):
        other = env.clone()
        other.restore(saved[turn])
        return [other.step(action) for action in actions[turn:]]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(resume, range(30))) == [results[turn:] for turn in range(30)]
    assert env.clone().step("turn left") == env.step("turn left")


def test_splits_share_no_task_and_train_is_made_on_demand():
    env = make_env("babyai")
    train = env.tasks("train")
    listed = [*env.tasks("test"), *env.tasks("validation"), *train[:5000], train[-1]]
    assert len(train) == 1_000_000
    assert train[12_345] in train
    assert len({task.id for task in listed}) == len(listed) == 112 + 112 + 5001
    assert {task.kind for task in train[:28]} == set(LEVELS)
    assert env.reset(train[0]).goal == "go to the red ball"


def test_a_level_with_its_key_locked_away_is_drawn_again():
    grid, env = make_grid("Unlock"), make_env("babyai", protocol="native")
    grid.reset(seed=10_002)
    keys = [own for own in grid.grid.grid if own and own.type == "key"]
    assert [grid.room_from_pos(*key.cur_pos).locked for key in keys].count(True) >= 1
    assert expert_episodes(env, [Task("Unlock/10002", "")], 200)[0].end == "success"


def test_doors_in_order_win_and_out_of_order_lose():
    env = make_env("babyai", protocol="native")
    (episode,) = expert_episodes(env, [Task("OpenRedBlueDoorsDebug/1234", "")], 30)
    assert episode.end == "success"
    env.reset(episode.task)
    while not (wrong := [one for one in env.actions() if one.startswith("toggle and go through blue")]):
        env.step("turn left")
    step = env.step(wrong[0])
    assert (step.terminated, step.success, step.reward) == (True, False, 0)


def test_agentboard_ignores_a_mission_done_at_half_the_subgoals(rows, tmp_path):
    rows[3]["subgoals"] += ["never seen"]
    rows[7]["subgoals"] = ["The room has walls", *rows[7]["subgoals"], "never seen"]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    env = make_env("babyai", data=tmp_path)
    step = steps(env, "GoToRedBallGrey/1237", "go to red ball 1")[-1]
    assert (step.progress, step.terminated, step.reward) == (0.5, False, 0)
    step = steps(env, "GoToRedBall/1237", "turn left", "turn right", "go to red ball 1")[-1]
    assert (step.progress, step.success, step.reward) == (2 / 3, True, 1)


def test_one_subgoal_a_step_and_its_pieces_in_one_sentence():
    left = (("a red ** ahead.",), ("a blue key", "a green * key"), ("a red",))
    assert remaining(left, "There is a red ball ahead. There is a blue key.") == left[1:]
    assert remaining(left, "There is a red ball. A wall is ahead.") == left[:2]
    assert remaining(left, "There is a green old key.") == left[::2]
    assert remaining(left, "Nothing.") == left


def test_other_text_costs_a_step_and_changes_nothing():
    env = make_env("babyai", max_steps=8)
    odd = ["", NO_ACTION, "x" * 100_000, "turn\0 left\ndrop", "\ud800 é", "drop", "check valid actions"]
    opening, *refused, last = steps(env, "GoToRedBallGrey/1235", *odd, " Turn LEFT\n")
    assert {step.observation for step in refused[:5]} == {"The action is not recognized. Please check valid actions."}
    assert refused[5].observation == "You have nothing to drop."
    assert "pickup grey key 2" in refused[6].observation
    assert last.observation == steps(env, "GoToRedBallGrey/1235", "turn left")[-1].observation != opening.observation
    assert (refused[-1].truncated, last.truncated) == (False, True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.pop(), "without task 111"),
        (lambda rows: rows.append(rows[0]), "line 113: the ids must be"),
        (lambda rows: rows[5].update(goal="open the door"), "line 6: the label is for 'open the door'"),
        (lambda rows: rows[0]["additional_info"].update(subtask="BabyAI-Open-v0"), "line 1: .* BabyAI-Open-v0"),
        (lambda rows: rows[52]["subgoals_1"].pop(), "line 53: .* differ in length"),
    ],
)
def test_labels_that_do_not_fit_are_refused(rows, tmp_path, spoil, message):
    spoil(rows)
    (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=message):
        make_env("babyai", labels=tmp_path / "labels.jsonl").tasks("test")


def test_it_prints_nothing_and_needs_no_torch():
    code = "import sys, unstuck; unstuck.make_env('babyai').tasks('test'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b""
