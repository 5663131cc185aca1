import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fractions import Fraction
from itertools import permutations, product
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstuck import InputError, evaluate, make_env
from unstuck.agent.decision import Decision
from unstuck.agent.dialogues import Tagged
from unstuck.agent.episodes import Episode, Script, play
from unstuck.envs.base import NO_ACTION
from unstuck.envs.questions import grading, math
from unstuck.envs.questions.countdown import solve
from unstuck.envs.questions.quiz import Question


def verdict(env, task, answer):
    env.reset(task)
    return env.step(answer).success


@pytest.fixture(scope="module")
def grade(tmp_path_factory):
    path = tmp_path_factory.mktemp("math") / "one.jsonl"
    path.write_text('{"question": "?", "answer": 1}')
    with closing(make_env("math", data=path)) as env:
        yield lambda gold, answer: verdict(env.clone(), Question("0", "?", answer=gold), answer)


@pytest.mark.parametrize(("name", "field", "count"), [("math500", "solution", 500), ("gsm8k", "answer", 1319)])
def test_every_solution_is_right_and_every_altered_answer_wrong(shared, name, field, count):
    path = shared / f"data/math/{name}/test.jsonl"
    solutions = [json.loads(line)[field] for line in path.read_text("utf-8").split("\n") if line]
    with closing(make_env("math", data=path)) as env:
        tasks = env.tasks("test")
        assert len(tasks) == count
        assert [task.id for task, text in zip(tasks, solutions, strict=True) if not verdict(env, task, text)] == []
        assert [task.answer for task in tasks if verdict(env, task, altered(task.answer))] == []


def altered(answer):
    """Its first digit changes, or else its last letter."""
    digit = next((i for i, character in enumerate(answer) if character.isdigit()), None)
    if digit is None:
        at = max(i for i, character in enumerate(answer) if character.isalpha())
        return f"{answer[:at]}w{answer[at + 1 :]}"
    return f"{answer[:digit]}{int(answer[digit]) % 9 + 1}{answer[digit + 1 :]}"


@pytest.mark.parametrize(
    ("name", "count"),
    [("minerva_math", 272), ("olympiadbench", 675), ("amc23", 40), ("aime24", 30), ("dapo_math", 2000)],
)
def test_the_other_sets_load_and_take_their_own_answers_in_a_box(shared, name, count):
    with closing(make_env("math", data=shared / "data/math" / name)) as env:
        tasks = env.tasks(env.default_split)
        assert len(tasks) == count
        assert name.startswith(env.describe()["benchmark"])
        assert all(verdict(env, task, f"So it is $\\boxed{{{task.answer}}}$.") for task in tasks)
        assert not any(verdict(env, task, "-98765") for task in tasks[::10])


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("1/2", ["0.5", r"\frac12", r"$\dfrac{2}{4}$", "The answer is 1/2."], ["2", "1", "1/2 or 1/3", ""]),
        ("025", ["25", "25.0", "x = 25"], ["250", "2.5"]),
        ("27.0", ["27", "I get 27 miles"], ["270"]),
        ("1,000", ["1000", "10^3", r"\$1,000"], ["1", "0"]),
        ("2.55e-10", [r"2.55 \times 10^{-10}", "2.55E-10"], ["0", "7e-9", "2.55e-11"]),
        ("3.3e12", [r"3.3\cdot 10^{12}", "3300000000000"], ["3.3", "3.3e11"]),
        ("$(3,2)$", ["(3, 2)"], ["(2,3)"]),
        (r"\text{Evelyn}", ["evelyn"], ["Navin"]),
    ],
)
def test_answers_are_compared_by_value(grade, gold, right, wrong):
    assert [answer for answer in right + wrong if grade(gold, answer)] == right


@given(*[st.integers(-1200, 1200).flatmap(lambda n: st.sampled_from([f"{n}", f"{n:,}", f"{n:03}"]))] * 2)
def test_a_glance_agrees_with_math_verify(gold, answer):
    for other in (answer, gold.replace(",", "")):
        assert grading.at_a_glance(gold, other) == grading.is_equal(gold, other)


def test_an_endless_answer_is_wrong_and_leaves_nothing_running(grade, monkeypatch):
    assert grade("1/3", r"\frac{2}{6}")
    workers = psutil.Process().children()
    with monkeypatch.context() as patch:
        patch.setattr(math, "GRADING_SECONDS", 1)
        assert not grade("1/3", "9^{9^{9^9}}")
    assert len(psutil.Process().children()) == len(workers) - 1
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(grade, "1/3", r"\frac{2}{6}").result()


def test_a_worker_killed_in_a_call_makes_an_error_and_no_wrong_answer(monkeypatch):
    monkeypatch.setattr(math, "GRADING_SECONDS", 120)
    Path("a.csv").write_text("question,answer\nendless,1/3\nplain,1/3\n")
    answers, others = {"endless": "9^{9^{9^9}}", "plain": r"\frac{2}{6}"}, set(psutil.Process().children())
    with ThreadPoolExecutor(1) as threads, closing(make_env("math", data="a.csv")) as env:
        tasks = env.tasks("test")
        assert verdict(env, tasks[1], answers["plain"])
        (worker,) = set(psutil.Process().children()) - others
        idle, policy = worker.cpu_times().user, Script(lambda _, situation: Decision(answers[situation.goal]))
        playing = threads.submit(list, play(env, policy, [Episode(task, 0) for task in tasks], 1, 1))
        # A worker uses the processor only inside a call, and this call never returns.
        while worker.cpu_times().user < idle + 0.2 and not playing.done():
            time.sleep(0.02)
        worker.kill()
        killed, after = playing.result()
    assert (killed.end, killed.error) == ("error", "CrashError: the simulator's process died (status -9)")
    assert after.end == "success"


def test_three_attempts_with_feedback_that_never_gives_the_answer():
    env = make_env("countdown")
    task = env.tasks("test")[0]
    env.reset(task)
    steps = [env.step(answer) for answer in ("1 + 1", NO_ACTION, "2 * 2")]
    assert [step.terminated for step in steps] == [False, False, True]
    assert [step.observation for step in steps] == [
        'The answer "1 + 1" is wrong. Try again.',
        "No answer could be read in that reply. Keep to the format. Try again.",
        'The answer "2 * 2" is wrong. No attempts are left.',
    ]
    assert not env.step(env.expert(None)[1]).success


def test_pass_at_1_is_reported_apart(monkeypatch):
    env = make_env("countdown")
    expert = type(env).expert

    def late(self, situation):
        misses = int(self.snapshot().question.id.split("/")[1])
        return expert(self, situation) if len(situation.history) >= misses else ("", "0")

    monkeypatch.setattr(type(env), "expert", late)
    (result,) = evaluate(env=env, select="expert", limit=4, seeds=0)["results"]
    assert (result["pass_at_1"], result["success_rate"]) == (0.25, 0.75)


@pytest.mark.parametrize(
    ("text", "tagged", "free"),
    [
        ("<think>a</think><answer> 5 </answer>", "5", "5"),
        ("<think>Answer: 4</think>\nAnswer: 5", "5", "5"),
        ("<answer>5</answer>", None, "5"),
        ("First \\boxed{4}, no: \\boxed{\\frac{1}{\\{2}}.", None, "\\frac{1}{\\{2}"),
        ("<think>a</think> So \\boxed{5}", None, "5"),
        ("**Final Answer:** 5", None, "5"),
        ("<think>a</think><action>5</action>", None, None),
    ],
)
def test_each_protocol_reads_its_own_forms_of_answer(text, tagged, free):
    replies = [Tagged(form).read(text) for form in ("tagged answer", "any answer")]
    assert [reply and reply.action for reply in replies] == [tagged, free]


def test_countdown_takes_exact_arithmetic_with_each_number_once_and_runs_nothing():
    Path("a.csv").write_text('Nums,Target\n"[3, 3, 8, 8]",24\n"2,2",1\n')
    env = make_env("countdown", data="a.csv")
    hard, easy = env.tasks("test")
    right = ["8/(3-8/3)", "8 ÷ (3 − 8 ÷ 3) = 24", r"\boxed{8/(3-8/3)}"]
    wrong = ["8*3", "8*3*3/3", "24", "8/(3-3)*8", "8/(3-8/3", "(" * 200 + "3+3+8+8" + ")" * 200]
    assert [answer for answer in right + wrong if verdict(env, hard, answer)] == right
    tricks = ["2//2", "2**2", "-2/-2", "2/2.0", "2/2 or open('x', 'w')"]
    assert [answer for answer in ["2/2", *tricks] if verdict(env, easy, answer)] == ["2/2"]
    assert not Path("x").exists()
    Path("a.csv").write_text("nums,target\n1 2,3\n1 two,3\n")
    with pytest.raises(InputError, match="line 3: expected 2 to 6 whole numbers"):
        env.tasks("test")


def test_countdowns_expert_solves_generated_and_published_tasks(shared):
    for data in (None, shared / "data/math/countdown"):
        (result,) = evaluate(env="countdown", data=data, select="expert", seeds=0)["results"]
        assert (result["episodes"], result["pass_at_1"]) == (256, 1)


@given(st.lists(st.integers(1, 12), min_size=3, max_size=3), st.integers(1, 30))
def test_the_solver_agrees_with_python(numbers, target):
    def reaches(text):
        try:
            return eval(text, {name: Fraction(n) for name, n in zip("abc", numbers, strict=True)}) == target
        except ZeroDivisionError:
            return False

    shapes = product(("({0}{3}{1}){4}{2}", "{0}{3}({1}{4}{2})"), permutations("abc"), product("+-*/", repeat=2))
    assert (solve(numbers, target) is not None) == any(reaches(shape.format(*a, *b)) for shape, a, b in shapes)


def test_generated_splits_share_no_numbers():
    env = make_env("countdown")
    test, train = (
        {tuple(sorted(task.answer.split()[1:])) for task in env.tasks(s)[:20_000]} for s in ("test", "train")
    )
    assert not test & train
