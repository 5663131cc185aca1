import subprocess
import sys
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstuck import InputError, make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.envs.alfworld import world
from unstuck.envs.base import Situation, Turn


def test_every_task_can_be_won_and_none_starts_won():
    env = make_env("household", max_steps=100)
    tasks = env.tasks("train")[:600]
    assert not any(world.won(game, game.start) for game, _ in map(env.load, tasks))
    episodes = list(play(env, EXPERT_POLICY, [Episode(task, 0) for task in tasks], 100, 64))
    assert {episode.end for episode in episodes} == {"success"}
    assert len({episode.task.kind for episode in episodes}) == 6
    for episode in episodes:
        progress = [step.progress for step in episode.steps]
        assert progress == sorted(progress)
        assert (progress[0], progress[-1]) == (0, 1)
        assert all(d.action in s.actions for s, d in zip(episode.situations, episode.decisions, strict=True))


@given(st.integers(0, 999_999))
def test_the_expert_takes_over_from_random_play(number):
    env, rng = make_env("household", protocol="native"), Random(number)
    task = env.tasks("train")[number]
    step, history = env.reset(task), []
    while not step.success:
        assert len(history) < 150
        situation = Situation(task.goal, "", tuple(history), tuple(env.actions()))
        handling = [action for action in env.actions() if not action.startswith("go") or rng.random() < 0.1]
        action = rng.choice(handling) if len(history) < 25 else env.expert(situation)[1]
        step = env.step(action)
        history.append(Turn(action, step.observation))


def test_rooms_are_the_same_in_every_process_and_need_no_torch():
    code = (
        "import sys, unstuck; env = unstuck.make_env(); "
        "print([(env.reset(t), env.step(env.actions()[0])) for t in env.tasks('test')]); "
        "assert 'torch' not in sys.modules"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": n}) for n in "12")
    assert first == second


def test_the_splits_differ():
    env = make_env("household")
    rooms = {split: {(t.goal, env.reset(t).observation) for t in env.tasks(split)[:200]} for split in ("train", "test")}
    assert len(rooms["test"]) == 200
    assert not rooms["train"] & rooms["test"]


@pytest.mark.parametrize("action", ["", "x" * 100_000, "look\nlook", "går till 冷蔵庫"])
def test_odd_actions_do_nothing(action):
    env = make_env("household")
    env.reset(env.tasks("test")[0])
    assert env.step(action).observation == "Nothing happens."


def test_a_step_before_a_reset_is_explained():
    with pytest.raises(InputError, match="reset"):
        make_env("household").step("look")
