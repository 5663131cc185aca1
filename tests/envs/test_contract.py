"""What every environment must do, on its real simulator and real data."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from threading import Event

import psutil
import pytest

from tests.worlds import NAMES, OWN
from unstuck import InputError, make_env
from unstuck.agent.decision import Decision
from unstuck.agent.episodes import EXPERT_POLICY, Episode, Script, play
from unstuck.envs import data_version
from unstuck.envs.base import NO_ACTION, Generated, Guidance, Step, Task

ODD = ["", "x" * 100_000, "look\nlook\r\n\x00", "\\boxed{ünï 漢 🙂 \ud800}", NO_ACTION]
WRONG = r"\sqrt{7}"  # which no glance can grade


@pytest.fixture(scope="module", params=NAMES)
def env(request, options):
    with closing(make_env(request.param, **options(request.param))) as env:
        env.some = list(env.tasks(env.validation_split or env.default_split)[:200])
        env.some = [task for task in env.some if task.kind.startswith("lifespan")] or env.some  # the quickest to load
        yield env


def wander(env, situation):
    """The expert, with detours that depend on the situation alone."""
    rng = Random(f"{situation.goal} {len(situation.history)}")
    if env.questions and len(situation.history) < 2:
        return Decision(WRONG)
    if rng.random() < 0.4:
        return Decision(rng.choice(situation.actions or ["look around", "inventory"]))
    return EXPERT_POLICY.act(env, situation)


def played(env, episodes, width):
    done = list(play(env, Script(wander), episodes, 5, width))
    assert [episode.error for episode in done] == [None] * len(done)
    return {(episode.task.id, episode.seed): episode for episode in done}


def test_resets_repeat_and_parallel_equals_serial(env):
    serial, parallel = (played(env, [Episode(task, n) for task in env.some[:2] for n in (0, 1)], w) for w in (1, 2))
    assert {key: one.steps for key, one in serial.items()} == {key: one.steps for key, one in parallel.items()}
    first, again, other = (serial[env.some[i].id, n] for i, n in ((0, 0), (0, 1), (1, 0)))
    assert first.steps == again.steps
    assert (first.situations[0].goal, first.steps) != (other.situations[0].goal, other.steps)


def test_a_restored_episode_goes_on_as_it_did(env):
    (base,) = played(env, [Episode(env.some[1], 0)], 1).values()
    for pivot in {0, 1, len(base.decisions) - 1}:
        (retry,) = played(env, [base.retry(Guidance(pivot, "", ""))], 1).values()
        assert (retry.steps, retry.diverged) == (base.steps, False)


def test_odd_actions_are_survived_and_write_nothing(env):
    for action in ODD:
        start = env.reset(env.some[0])
        step = env.step(action)
        assert not step.success
        assert len(step.observation) < 20_000
        assert isinstance(env.choices(), list)
    assert env.reset(env.some[0]) == start
    assert not list(Path().iterdir())


def test_two_hundred_resets_keep_memory_flat(env):
    def resident(resets):
        for number in range(resets):
            env.reset(env.some[number % len(env.some)])
        gc.collect()
        return sum(one.memory_info().rss for one in [psutil.Process(), *psutil.Process().children(recursive=True)])

    before = resident(40)
    assert resident(200) - before < 50e6


def test_a_simulator_that_dies_costs_at_most_one_episode(env):
    def act(own, situation):
        if situation.history and not killed:
            killed.extend(psutil.Process().children())
            for child in killed:
                child.kill()
            assert not running(killed)
            time.sleep(bool(killed))  # a process is a zombie before its last thread has gone
        return Decision(WRONG)

    killed = []
    episodes = list(play(env, Script(act), [Episode(env.some[0], n) for n in range(3)], 2, 1))
    # Only a JVM holds an episode's state. A worker that dies between calls costs nothing.
    assert [episode.end == "error" for episode in episodes] == [env.describe()["env"] == "scienceworld", False, False]
    assert killed or not env.remote


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("name", ["scienceworld", "jericho", "math"])  # the others start no process
def test_an_interrupt_leaves_no_child(options, name, how):
    code = f"""
import json, sys, unstuck
from unstuck.envs.questions.math import Math
Math.expert = lambda *_: ("", {WRONG!r})
told = lambda done, *_: done and print(flush=True)
unstuck.evaluate(env=sys.argv[1], select="expert", seeds=list(range(999)), max_steps=2, batch=2, limit=3, progress=told,
                 **json.loads(sys.argv[2]))
"""
    command = [sys.executable, "-c", code, name, json.dumps(options(name), default=str)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children(recursive=True)
        os.kill(parent.pid, how)
        parent.communicate(timeout=60)
    assert children
    assert not running(children)


def running(processes):
    for _ in range(200):
        left = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                left += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        if not left:
            break
        time.sleep(0.1)
    return left


def test_a_slow_step_goes_on_while_the_model_works():
    env, decided = make_env("countdown"), []
    slow, later = env.tasks("test")[0], Event()

    class Remote(type(env)):
        remote = True

        def step(self, action):
            assert self.snapshot().question != slow or later.wait(30)
            return Step("Go on.")

    def policy(situations, _):
        decided.append(len(situations))
        if any(len(situation.history) == 2 for situation in situations):
            later.set()
        return [Decision("1")] * len(situations)

    episodes = list(play(Remote("native", None), policy, [Episode(task, 0) for task in env.tasks("test")[:4]], 3, 4))
    assert [episode.end for episode in episodes] == ["out of steps"] * 4
    assert sum(decided) == 12


@pytest.mark.parametrize(
    ("name", "package"),
    [("scienceworld",) * 2, ("babyai", "minigrid"), ("jericho",) * 2, ("webshop", "bm25s"), ("math", "math_verify")],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{name}\]'"):
        make_env(name)


def test_an_option_that_an_environment_lacks_is_refused():
    with pytest.raises(InputError, match="countdown takes no --labels; leave it out"):
        make_env("countdown", labels="test.jsonl")


@pytest.mark.parametrize(
    ("digest", "on_demand", "listed"),
    [("", "161212777bc4a603", "161212777bc4a603"), ("x", "25440c217ab0a743", "76714291d3a259b6")],
)
def test_long_splits_keep_the_data_versions_that_stored_runs_hold(digest, on_demand, listed):
    tasks = Generated(lambda number: Task(str(number), "goal", digest=digest), range(10_001))
    assert (data_version(tasks), data_version(list(tasks))) == (on_demand, listed)


@pytest.mark.parametrize("data", [None, "/no/such/folder"])
@pytest.mark.parametrize("name", ["jericho", "webshop", "math"])
def test_missing_data_gives_the_remedy_in_one_line(name, data):
    with pytest.raises(InputError, match=r"^.*(--data|give a task file).*$"):
        make_env(name, data=data)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (OWN, "jericho")])  # which has only its games
def test_by_default_no_evaluated_task_was_trained_on(options, name):
    options = options(name)
    with closing(make_env(name, **options)) as tested, closing(make_env(name, **options, training=True)) as trained:
        seen = {task.id for task in trained.tasks(trained.training_split)[:30_000]}
        for env in (tested, trained):
            assert not seen & {task.id for task in env.tasks(env.default_split)}
