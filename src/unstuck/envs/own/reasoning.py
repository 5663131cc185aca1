"""A data set of reasoning-gym, as questions with three attempts."""

import re
from collections.abc import Sequence
from inspect import getsource
from typing import Any

from unstuck.envs.base import Generated, Situation, Task
from unstuck.envs.own.fence import deadline
from unstuck.envs.questions.quiz import Question, Quiz
from unstuck.errors import InputError, unknown

SCORING_SECONDS = 10
_HELD_OUT = 200  # tasks in each of test and validation, or a tenth of a small set
_RUNS_TEXT = re.compile(r"(?<!\w)(eval|exec|parse_expr|sympify)\(")
_FORMULA = re.compile(r"(?:[\d\s+\-*/()\[\]=,]|\.\d|\b(?:[a-zA-Z_]|a?(?:sin|cos|tan)h?|exp|log|sqrt|pi)\b){1,5000}")


class ReasoningGym(Quiz):
    validation_split = "validation"
    rules = "Answer the question. Reason first, then give the answer alone, in the form that the question asks for."

    def __init__(self, protocol: str, max_steps: int | None, dataset: Any, about: dict[str, Any]) -> None:
        super().__init__(protocol, max_steps)
        self._dataset, self._about = dataset, about | {"config": repr(dataset.config)}
        size = len(dataset)
        held = max(min(_HELD_OUT, size // 10), 1)
        self._splits = {"test": range(held), "validation": range(held, 2 * held), "train": range(2 * held, size)}
        self._runs_answers = bool(_RUNS_TEXT.search(getsource(dataset.score_answer)))
        self._entry: tuple[str, Any] = "", None

    def tasks(self, split: str) -> Sequence[Task]:
        if split not in self._splits:
            raise unknown("split", split, self._splits)
        # Making a question can take long, so it waits for the reset.
        return Generated(lambda number: Task(str(number), ""), self._splits[split])

    def question(self, task: Task) -> Question:
        entry = self._load(task.id)
        return Question(task.id, entry["question"], answer=str(entry["answer"] or ""))

    def is_right(self, question: Question, answer: str) -> bool:
        # Some scorers hand the answer to eval. They see only formulas, which can name nothing.
        if self._runs_answers and not _FORMULA.fullmatch(answer):
            return answer == question.answer.strip()
        entry = self._load(question.id)
        try:
            with deadline(SCORING_SECONDS):
                return bool(self._dataset.score_answer(answer, entry) >= 1)  # a wrong answer may get a little
        except TimeoutError:
            return False

    def require_expert(self, tasks: Sequence[Task]) -> None:
        if not self.question(tasks[0]).answer:
            raise InputError(f"{self._about['env']} gives no answers; teach from --transcripts")

    def expert(self, situation: Situation) -> tuple[str, str]:
        return "", self.snapshot().question.answer

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._about

    def _load(self, task_id: str) -> Any:
        if self._entry[0] != task_id:
            self._entry = task_id, self._dataset[int(task_id)]
        return self._entry[1]
