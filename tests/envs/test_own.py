import os
import random
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import reasoning_gym

from unstuck import DivergenceError, InputError, evaluate, make_env, sft, train
from unstuck.agent.decision import Decision
from unstuck.agent.episodes import Episode, Script, play
from unstuck.envs.base import Guidance
from unstuck.runs.folder import read_log

EXAMPLE = Path(__file__).parents[2] / "examples/guess.py"


class Least:
    def reset(self):
        self.count = 0
        return "Say stop."

    def step(self, action):
        self.count += 1
        return f"{self.count} {random.random()} {np.random.rand()}", action == "stop", action == "stop"


class Fickle(Least):
    def step(self, action):
        return os.urandom(8).hex(), 0, False


def first_step(factory, action="go"):
    env = make_env(factory)
    env.reset(env.tasks("test")[0])
    return env, env.step(action)


def test_the_example_is_short_and_its_expert_wins():
    assert len(EXAMPLE.read_text().splitlines()) < 40
    (result,) = evaluate(env=f"{EXAMPLE}:Guess", select="expert", seeds=0)["results"]
    assert (result["episodes"], result["success_rate"]) == (200, 1)


def test_reset_and_step_are_enough_and_the_global_generator_is_the_episodes_own():
    random.seed(1)
    before = random.getstate()
    env, step = first_step(Least)
    saved, after = env.snapshot(), env.step("go")
    other = env.clone()
    other.restore(saved)
    assert other.step("go") == after != step
    assert other.step("stop").success
    assert random.getstate() == before


def test_an_instance_is_copied_and_left_as_it_was():
    own = Least()
    assert first_step(own, "stop")[1].success
    assert not vars(own)


def test_a_random_environment_is_found_out_and_its_retry_shares_no_prefix():
    env, _ = first_step(Fickle)
    with pytest.raises(DivergenceError, match="step 1"):
        env.clone().restore(env.snapshot())
    policy = Script(lambda *_: Decision("go"))
    (base,) = play(env, policy, [Episode(env.tasks("test")[0], 0)], 4, 1)
    (retry,) = play(env, policy, [base.retry(Guidance(2, "review", "advice"))], 4, 1)
    assert (retry.diverged, retry.own_turn, len(retry.decisions), retry.error) == (True, 0, 4, None)
    assert not {step.observation for step in base.steps[1:]} & {step.observation for step in retry.steps}
    assert all(situation.guidance.turn == 0 for situation in retry.situations)


def test_training_counts_divergence_and_trains_such_retries_from_their_start():
    train(env=Fickle, steps=2, tasks=4, max_steps=6, check_reward=True, eval_tasks=1, out="run")
    assert sum(line["diverged"] for line in read_log(Path("run/metrics.jsonl"))) > 0
    retries = [line for line in read_log(Path("run/episodes.jsonl")) if line["role"] == "retry"]
    assert {(line["pivot"], line["trained_from"]) for line in retries} == {(0, 0)}


def test_a_native_snapshot_takes_the_place_of_replay():
    class Saving(Fickle):
        def snapshot(self):
            return self.count

        def restore(self, count):
            self.count = count

    env, _ = first_step(Saving)
    env.clone().restore(env.snapshot())
    assert env.snapshot().state == 0


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (("o", 1, True), (True, True, False)),
        (("o", 0.5, True, {}), (False, True, False)),
        (("o", 0, False, True), (False, False, True)),
        (("o", 0.2, True, False, {"success": True}), (True, True, False)),
        (("o", 1, False, False, {}), (False, False, False)),
    ],
)
def test_each_usual_shape_of_step_is_understood(result, expected):
    _, step = first_step(type("Shaped", (Least,), {"step": lambda *_: result}))
    assert (step.success, step.terminated, step.truncated) == expected


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: sys.exit(3), lambda: time.sleep(60), lambda: "no tuple"])
def test_an_environment_that_fails_or_hangs_costs_one_episode(fault):
    class Faulty:
        timeout = 0.5

        def tasks(self, split):
            return [{"goal": f"Reach {n}.", "n": n} for n in range(4)]

        def reset(self, task):
            self.n = task["n"]

        def step(self, action):
            return fault() if self.n == 2 else ("done", 1, True)

        def expert(self):
            return "go"

    (result,) = evaluate(env=Faulty, select="expert", seeds=0, batch=2)["results"]
    assert (result["episodes"], result["errors"], result["success_rate"]) == (4, 1, 1)


def test_a_module_beside_the_user_keeps_its_letter_case_and_an_edit_is_a_new_run(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("MyGames.py").write_text(EXAMPLE.read_text() + "\n\ndef make(data):\n    return Guess()\n")
    settings = {"env": "MyGames:make", "data": ".", "select": "expert", "limit": 2, "out": "run"}
    assert evaluate(**settings)["results"][0]["success_rate"] == 1
    Path("MyGames.py").write_text(Path("MyGames.py").read_text() + "# edited\n")
    with pytest.raises(InputError, match="code was"):
        evaluate(**settings)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("nowhere:Env", {}, "No module named 'nowhere'"),
        ("gone.py:Env", {}, "does not exist"),
        ("json:Nothing", {}, "no attribute 'Nothing'"),
        ("json:JSONDecoder", {}, "no reset method"),
        (Least, {"data": "."}, "takes no --data"),
        (Least, {"protocol": "r3l"}, "protocol"),
        (lambda: make_env("countdown"), {"protocol": "r3l"}, "sets its own protocol, native"),
        ("reasoning-gym:nothing", {}, "not registered"),
    ],
)
def test_a_bad_name_gives_its_cause(name, options, cause):
    with pytest.raises(InputError, match=cause):
        make_env(name, **options)


def test_without_an_expert_sft_names_the_remedy():
    with pytest.raises(InputError, match="--transcripts"):
        sft(env=Least, steps=1)


class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(20, min_length=0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word = f"w{self.np_random.integers(10**6)}"
        return self.word, {}

    def step(self, action):
        return self.word, float(action == self.word), action == self.word, False, {}


def test_a_registered_gymnasium_environment_with_its_wrappers():
    gymnasium.register("Echo-v0", Echo, max_episode_steps=2)
    with closing(make_env("gymnasium:Echo-v0")) as env:
        words = [env.reset(task).observation for task in env.tasks("test")[:3]]
        assert len(set(words)) == 3
        saved = env.snapshot()
        assert [env.step("no").truncated for _ in range(2)] == [False, True]
        env.restore(saved)
        assert env.step(words[2]).success


def test_a_gem_game_is_won_by_bisection():
    pytest.importorskip("gem")
    with closing(make_env("gem:game:GuessTheNumber-v0-easy")) as env:
        for task in env.tasks("test")[:5]:
            step, low, high = env.reset(task), 1, 10
            assert "between 1 and 10" in step.observation
            while not step.terminated:
                saved = env.snapshot()
                env.step(r"\boxed{1}")
                env.restore(saved)
                step = env.step(rf"\boxed{{{(guess := (low + high) // 2)}}}")
                low, high = (guess + 1, high) if "higher" in step.observation else (low, guess - 1)
            assert step.success


def test_gem_leaves_logging_as_it_was():
    pytest.importorskip("gem")
    code = "import unstuck; unstuck.make_env('gem:game:GuessTheNumber-v0-easy')\n"
    code += "from logging import root; print(root, root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "<RootLogger root (WARNING)> []\n"


def test_reasoning_gym_by_name_and_by_factory():
    (result,) = evaluate(env="reasoning-gym:leg_counting", select="expert", limit=5, seeds=0)["results"]
    assert result["pass_at_1"] == 1
    env = make_env(lambda: reasoning_gym.create_dataset("countdown", seed=1, size=30))
    assert [len(env.tasks(split)) for split in ("test", "validation", "train")] == [3, 3, 24]
    env.reset(env.tasks("test")[0])
    # Its scorer gives a wrong answer a little, and would run the second.
    assert [env.step(answer).reward for answer in ("1 + 1", "open('ran', 'w')")] == [0, 0]
    assert not Path("ran").exists()
    assert env.step(f"({env.expert(None)[1]})").reward == 1
