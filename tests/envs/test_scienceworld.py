import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from statistics import mean

import psutil
import pytest

from unstuck import InputError, make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.envs.base import NO_ACTION, Situation, Task
from unstuck.errors import CrashError, DivergenceError

scienceworld = pytest.importorskip("scienceworld")
if not shutil.which("java"):
    pytest.skip("ScienceWorld needs Java", allow_module_level=True)

from unstuck.envs.scienceworld import simulator  # noqa: E402
from unstuck.envs.scienceworld.splits import VARIATIONS  # noqa: E402

LIFESPAN, FIND = Task("lifespan-longest-lived/5", ""), Task("find-non-living-thing/0", "")


@pytest.fixture(scope="module")
def make():
    """Environments that share their JVMs, which are slow until Java has compiled the simulator."""
    with closing(make_env("scienceworld")) as owner:

        def make(protocol, **options):
            env = make_env("scienceworld", protocol=protocol, **options).clone()
            env._pool = owner._pool
            return closing(env)

        yield make


@pytest.fixture
def label_file(tmp_path):
    def write(*changes):
        row = {"goal": "Go out.", "subgoals": ["to the kitchen", r"to the out\w+", "to the foundry"]}
        where = {"env_name": "lifespan-longest-lived", "var": 5}
        rows = [row | {"additional_info": where | change} for change in changes]
        (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "test.jsonl"

    return write


def follow(env, most=200):
    steps = []
    while len(steps) < most and not (steps and steps[-1].terminated):
        steps.append(env.step(env.expert(Situation(""))[1]))
    return steps


def test_gold_paths_reach_the_labelled_subgoals(make, shared):
    with make("agentboard", data=shared / "data/agentboard", max_steps=10**6) as env, make("agentboard") as plain:
        tasks, progress = env.tasks(env.default_split), []
        assert [task.id for task in tasks] == [task.id for task in plain.tasks("agentboard")]
        assert all(task.goal for task in tasks)
        for task in tasks:
            step = env.reset(task)
            while not step.terminated and (advice := env.expert(Situation("")))[0] != "I have done all that I planned.":
                step = env.step(advice[1])
            progress.append(step.progress)
    assert len(progress) == 90
    assert mean(progress) >= 0.9


def test_splits(make):
    with make("r3l") as env:
        train, validation, test = (env.tasks(name) for name in ("train", env.validation_split, env.default_split))
        assert (len(train), len(test)) == (2294, 1308)
        assert len({task.id for task in train + validation + test}) == len(train + validation + test)
        assert len({task.kind for task in train[:17]} | {task.kind for task in test[:13]}) == 30
        assert {task.kind for task in validation} == {task.kind for task in train}
        with pytest.raises(InputError, match="did you mean 'test'"):
            env.tasks("tests")
        with pytest.raises(InputError, match="no task 'boil/30'"):
            env.reset(Task("boil/30", ""))


def test_native_agrees_with_the_package(make):
    """Lines are compared in any order: the package's own JVM lists things differently at each load."""

    def lines(text):
        return sorted(sorted(line.replace(",", " ").replace(".", " ").split()) for line in text.splitlines())

    stock = scienceworld.ScienceWorldEnv()
    with make("native") as env, closing(stock):
        assert {name: stock.get_max_variations(name) for name in stock.get_task_names()} == VARIATIONS
        stock.load("lifespan-longest-lived", 5)
        (text, _), first = stock.reset(), env.reset(LIFESPAN)
        assert (lines(first.observation), first.goal) == (lines(text), stock.get_task_description())
        assert env.actions() == sorted(set(stock.get_valid_action_object_combinations()))
        steps = follow(env)
        total = 0
        for action, step in zip(env.snapshot().actions, steps, strict=True):
            text, _, done, info = stock.step(action)
            total += step.reward
            assert (step.observation, step.terminated, round(100 * total)) == (text, done, info["score"])
        assert (steps[-1].success, steps[-1].progress, env.progress_name) == (True, 1, "score")


def test_r3l_rewards_the_total_score_and_the_expert_never_repeats_itself_out(make):
    with make("r3l", max_steps=200) as env:
        env.reset(Task("grow-plant/0", ""))
        steps = follow(env)
        assert "inventory" in env.snapshot().actions
    assert steps[-1].success
    assert max(step.reward for step in steps) < 1
    assert sum(step.reward for step in steps) == pytest.approx(1)


@pytest.mark.parametrize(
    ("actions", "reason"),
    [(["focus on air"], None), ([NO_ACTION], "bad format"), (["dance", "dance ", "dance"], "repetition")],
)
def test_r3l_takes_back_what_a_failed_episode_earned(make, actions, reason):
    with make("r3l") as env:
        env.reset(LIFESPAN)
        steps = [env.step(action) for action in ["teleport to outside", *actions]]
    assert steps[0].reward > 0
    assert sum(step.reward for step in steps) == 0
    assert [step.terminated for step in steps] == [False] * len(actions) + [True]
    assert (steps[-1].reason, steps[-1].success, steps[-1].progress) == (reason, False, steps[0].reward)


def test_agentboard_goes_by_the_subgoals_alone(make, label_file):
    path = label_file({})
    with make("agentboard", labels=path) as lister, make("agentboard", data=path.parent, max_steps=6) as env:
        (task,) = lister.tasks("agentboard")
        first = env.reset(task)
        assert (task.goal, env.progress_name) == ("Go out.", "subgoals")
        assert "In your inventory" in first.observation
        listed = env.step("check valid actions").observation
        assert "focus on OBJ" in listed
        assert not any(word in listed for word in ("reset", "teleport", "connect"))
        route = ["focus on air", "go to hallway", "go to kitchen", "go to outside"]
        steps = [env.step(action) for action in route]
        saved = env.snapshot()
        assert [step.progress for step in steps] == [0, 0, 1 / 3, 2 / 3]
        assert not any(step.terminated or step.truncated for step in steps)
        assert env.step("wait1").truncated
        env.restore(saved)
        last = env.step("go to foundry")
        assert (last.success, last.terminated, last.truncated) == (True, True, False)
        assert sum(step.reward for step in [*steps, last]) == pytest.approx(1)

        same = next(one for one in env.tasks("test") if one.id == task.id)
        first = env.reset(same)
        assert first.progress is None
        assert "longest life span" in first.goal


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{"env_name": "boill"}], "line 1: unknown task type 'boill'; did you mean 'boil'"),
        ([{}, {"var": 125}], "line 2: .* variations 0 to 124"),
        ([{}, {}], "line 2: .* labelled twice"),
        ([{"var": None}], "line 1: .*var' is missing"),
    ],
)
def test_bad_labels_are_named(label_file, changes, message):
    with pytest.raises(InputError, match=message):
        make_env("scienceworld", labels=label_file(*changes))


def test_a_prefix_replays_alike_eight_times_in_two_jvms(make):
    """Bees wander and heat flows in this task, and both follow the order of the simulator's hash sets."""
    with make("r3l") as env, make("r3l") as other:
        env.reset(Task("use-thermometer/3", ""))
        for action in ["teleport to kitchen", "pick up thermometer", "activate stove", "teleport to greenhouse"]:
            env.step(action)
        for action in ["open bee hive", "wait", "look around"]:
            env.step(action)
        env.actions()  # neither this nor a hint may disturb the episode
        env.expert(Situation(""))
        saved, rest = env.snapshot(), ["wait", "look around", "teleport to kitchen", "use thermometer on glass jar"]
        first = [env.step(action) for action in rest]
        assert "bee" in first[1].observation
        assert "degrees" in first[3].observation
        for player in [env, other] * 4:
            player.restore(saved)
            assert [player.step(action) for action in rest] == first

        altered = saved._replace(steps=(*saved.steps[:-1], replace(saved.steps[-1], observation="Something else.")))
        with pytest.raises(DivergenceError, match="at step 7"):
            other.restore(altered)


def test_parallel_equals_serial(make):
    with make("native") as env:
        tasks = env.tasks("agentboard")[:4]
        serial, parallel = (
            {one.task: one.steps for one in play(env, EXPERT_POLICY, [Episode(t, 0) for t in tasks], 30, width)}
            for width in (1, 2)
        )
    assert serial == parallel
    assert all(steps[-1].success for steps in serial.values())


def test_the_expert_comes_back_from_a_detour(make):
    with make("native") as env:
        env.reset(FIND)
        follow(env, 2)
        for action in ["go to hallway", "open door to kitchen", "go to kitchen", "dance"]:
            env.step(action)
        assert env.step("open door").observation.startswith("Ambiguous request")
        assert follow(env, 20)[-1].success


def test_odd_actions_are_survived(make):
    with make("native") as env:
        env.reset(FIND)
        for action in ["", "x " * 50_000, "look\naround\nwait", "\0", "\ud800", "прыгай 🙂", "\\", "(", NO_ACTION]:
            step = env.step(action)
            assert step.observation
            assert not step.terminated
        assert env.step(" look\naround").observation.startswith("This room is called")


def test_a_jvm_that_dies_hangs_or_raises_costs_one_episode(capfd):
    with closing(make_env("scienceworld")) as env:
        first = env.reset(FIND)
        env._simulator._process.kill()
        with pytest.raises(CrashError, match="died"):
            env.step("look around")
        assert env.reset(FIND) == first

        java = psutil.Process(env._simulator._process.pid)
        env._simulator._connection.socket.settimeout(0.2)
        java.suspend()
        with pytest.raises(TimeoutError):
            env.step("look around")
        assert not java.is_running()
        assert env.reset(FIND) == first

        env._simulator._episode.setErrorState("java.lang.StackOverflowError")  # as when it catches its own exception
        with pytest.raises(CrashError, match="StackOverflowError"):
            env.step("look around")

        clone = env.clone()
        assert clone.reset(FIND) == first
        java = psutil.Process(clone._simulator._process.pid)
    assert not java.is_running()
    assert capfd.readouterr() == ("", "")


def test_a_killed_parent_leaves_no_jvm(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = "import unstuck; e = unstuck.make_env('scienceworld'); e.reset(e.tasks('test')[0]); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (java,) = psutil.Process(parent.pid).children()
        parent.kill()
    _, left = psutil.wait_procs([java], timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_a_missing_or_broken_java_gives_the_remedy(monkeypatch, tmp_path):
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:+NoSuchOption")
    with pytest.raises(InputError, match=r"^[^\n]*does not start[^\n]*NoSuchOption[^\n]*$"):
        make_env("scienceworld")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"^[^\n]*needs Java[^\n]*apt install[^\n]*$"):
        make_env("scienceworld")


def test_ranks_share_the_machine(monkeypatch):
    monkeypatch.setattr(simulator, "cores", lambda: 1000)
    alone = simulator.capacity()
    assert 1 <= alone <= psutil.virtual_memory().total / 1e9
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert simulator.capacity() == max(1, alone // 2)
