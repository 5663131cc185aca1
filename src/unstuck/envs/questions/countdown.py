"""The `countdown` environment: reach a target with each number once. Expressions are parsed, and never run."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache, partial
from itertools import combinations
from random import Random

from unstuck.envs.base import Generated, Situation, Task
from unstuck.envs.questions.answers import last_box
from unstuck.envs.questions.quiz import Question
from unstuck.envs.questions.sources import FileQuiz
from unstuck.envs.tables import Row
from unstuck.errors import CrashError, unknown

SPLITS = {"test": 256, "validation": 256, "train": 1_000_000}
MAX_NUMBERS = 6
_MAX_CHARACTERS = 500
_OPERATIONS: dict[type[ast.operator], tuple[str, Callable[[Fraction, Fraction], Fraction]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
}
_SPELLINGS = {r"\\times|\\cdot|[×·x]": "*", r"\\div|÷": "/", "−": "-", r"\\left|\\right|\$": "", r"\s+": " "}


class Countdown(FileQuiz):
    validation_split = "validation"
    question_names, answer_names = ("numbers", "nums", "input", "question"), ("target", "output", "answer")
    rules = (
        "Write an expression that equals the target. Use each of the numbers exactly once, and nothing else but "
        "+, -, *, / and parentheses. Give the expression alone as your answer."
    )
    example = ("Make 35 from 3, 5, 10.", "35 is 7 times 5, and 10 - 3 makes the 7.", "(10 - 3) * 5")

    def tasks(self, split: str) -> Sequence[Task]:
        if self.files:
            return [self._read(*row) for row in self.rows(split)]
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return Generated(partial(_generate, split), range(SPLITS[split]))

    def is_right(self, question: Question, answer: str) -> bool:
        target, *numbers = map(int, question.answer.split())
        text = last_box(answer) or answer
        if len(text) > _MAX_CHARACTERS:
            return False
        for spelling, sign in _SPELLINGS.items():
            text = re.sub(spelling, sign, text)
        text = re.sub(rf"= ?{target}\.?$|^{target} ?=", "", text.strip()).strip()
        if not re.fullmatch(r"[0-9+\-*/() ]+", text) or sorted(map(int, re.findall(r"\d+", text))) != sorted(numbers):
            return False
        try:
            return _value(ast.parse(text, mode="eval").body) == target
        except (SyntaxError, ValueError, ZeroDivisionError, MemoryError):  # the last is the parser's, for deep nesting
            return False

    def expert(self, situation: Situation) -> tuple[str, str]:
        target, *numbers = map(int, self.snapshot().question.answer.split())
        if (expression := solve(numbers, target)) is None:
            raise CrashError(f"no expression makes {target} from {numbers}")
        return f"{expression} comes to {target}, and uses each number once.", expression

    def _read(self, task_id: str, row: Row) -> Question:
        given, target = row.need(self.question_names), row.text(row.need(self.answer_names))
        words = (
            map(row.text, given) if isinstance(given, list) else re.split(r"[\s,;]+", row.text(given).strip("[]() "))
        )
        numbers = [word.removesuffix(".0") for word in words if word]
        if not 2 <= len(numbers) <= MAX_NUMBERS or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in numbers):
            raise row.error(f"expected 2 to {MAX_NUMBERS} whole numbers, and found {str(given)[:60]!r}")
        if not re.fullmatch(r"-?[0-9]{1,18}(\.0+)?", target):
            raise row.error(f"the target {target[:60]!r} is no whole number")
        return _question(task_id, list(map(int, numbers)), int(target.partition(".")[0]))


def solve(numbers: Sequence[int], target: int) -> str | None:
    @cache
    def reachable(own: tuple[int, ...]) -> dict[Fraction, str]:
        return {Fraction(own[0]): str(own[0])} if len(own) == 1 else dict(combine(own))

    def combine(own: tuple[int, ...]) -> Iterator[tuple[Fraction, str]]:
        for size in range(1, len(own)):
            for places in combinations(range(len(own)), size):
                left, right = (tuple(n for i, n in enumerate(own) if (i in places) == side) for side in (True, False))
                for a, first in reachable(left).items():
                    for b, second in reachable(right).items():
                        for sign, apply in _OPERATIONS.values():
                            if b or sign != "/":
                                yield apply(a, b), f"({first} {sign} {second})"

    return next((text[1:-1] for value, text in combine(tuple(numbers)) if value == target), None)


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATIONS:
        return _OPERATIONS[type(node.op)][1](_value(node.left), _value(node.right))
    raise ValueError("not one of the four operations")


def _generate(split: str, number: int) -> Question:
    """Three or four numbers below 100, and a target up to 100 that some chain of operations reaches."""
    rng = Random(f"{split}/{number}")
    count = rng.choice((3, 4))
    while True:
        numbers = rng.choices(range(1, 100), k=count)
        # A set of numbers belongs to one split, so that no test task is ever trained on.
        if {0: "test", 1: "validation"}.get(sum(n**3 for n in numbers) % 11, "train") != split:
            continue
        for _ in range(8):
            target, *rest = rng.sample(numbers, count)
            for n in rest:
                target = rng.choice([target + n, abs(target - n), target * n] + [target // n] * (target % n == 0))
            if 1 <= target <= 100:
                return _question(f"{split}/{number}", numbers, target)


def _question(task_id: str, numbers: list[int], target: int) -> Question:
    goal = f"Make {target} from {', '.join(map(str, numbers))}."
    key = " ".join(map(str, [target, *numbers]))
    return Question(task_id, goal, f"{len(numbers)} numbers", digest=key, answer=key)
