"""The `math` environment: problems from a task file, graded by math-verify in workers that can be killed."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Any

from unstuck.envs.base import Situation
from unstuck.envs.questions import grading
from unstuck.envs.questions.answers import last_box
from unstuck.envs.questions.quiz import Question
from unstuck.envs.questions.sources import HUB_IDS, FileQuiz
from unstuck.envs.tables import Row
from unstuck.envs.workers import Workers
from unstuck.errors import InputError

GRADING_SECONDS = 5
MAX_ANSWER = 20_000  # characters; of a longer text, the end is graded
_SHORT = 8  # words: a longer "solution" is a working, and not the answer itself

_ANSWERS = ("answer", "final_answer", "reward_model.ground_truth", "ground_truth", "expected_answer", "target")
# DAPO's prompts ask for a format of their own, which would contradict the protocol's.
_WRAPPING = re.compile(r"\ASolve the following math problem step by step\. The last.*\n\n|\n\nRemember to put your.*\Z")
_BENCHMARKS = {name: name for name in HUB_IDS} | {"aime2024": "aime24"}


class Math(FileQuiz):
    remote = True
    question_names = ("problem", "question", "prompt", "input", "query")
    answer_names = (*_ANSWERS, "solution", "output", "label")
    rules = "Solve the math problem. Reason step by step, then give the exact final answer alone, in LaTeX if need be."
    example = (
        "A tank of 60 litres is a quarter full. How many minutes does it take to fill at 6 litres a minute?",
        "A quarter of 60 is 15, so 45 litres are missing. At 6 a minute that takes 45/6 = 15/2 minutes.",
        r"\frac{15}{2}",
    )

    def __init__(
        self,
        protocol: str,
        max_steps: int | None,
        data: Path | None = None,
        question_column: str | None = None,
        answer_column: str | None = None,
    ) -> None:
        super().__init__(protocol, max_steps, data, question_column, answer_column)
        if data is None:
            raise InputError(f"math needs --data: a task file, a folder, a hub id or one of {', '.join(HUB_IDS)}")
        named = re.sub(r"[^a-z\d]", "", "".join(data.parts[-3:]).lower())
        self._benchmark = next((name for word, name in _BENCHMARKS.items() if word in named), None)
        self._workers = Workers(grading.__name__)

    def tasks(self, split: str) -> list[Question]:
        tasks, seen = [], set()
        for task_id, row in self.rows(split):
            # DAPO's own file holds each problem a hundred times, under one index.
            if (key := (str(row.get(["extra_info.index"]) or task_id), problem := self._problem(row))) not in seen:
                seen.add(key)
                tasks.append(self._question(task_id, problem, row))
        return tasks

    def is_right(self, question: Question, answer: str) -> bool:
        if (verdict := grading.at_a_glance(question.answer, answer)) is not None:
            return verdict
        try:
            return self._workers.call(GRADING_SECONDS, grading.is_equal, question.answer, answer[-MAX_ANSWER:])
        except TimeoutError:  # such as 9^9^9^9, which is the model's doing and not a fault of the simulator
            return False

    def expert(self, situation: Situation) -> tuple[str, str]:
        question = self.snapshot().question
        return question.solution, question.answer

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"benchmark": self._benchmark}

    def close(self) -> None:
        if not self._is_clone:
            self._workers.close()

    def _problem(self, row: Row) -> str:
        problem = row.need(self.question_names)
        if isinstance(problem, list) and isinstance(problem[-1], dict):  # a chat, which ends with the user's message
            problem = row.inner(problem[-1]).need(["content"])
        return _WRAPPING.sub("", row.text(problem))

    def _question(self, task_id: str, problem: str, row: Row) -> Question:
        # Where there is a column of answers, an empty cell in it is a fault, and no reason to look elsewhere.
        names = [name for name in self.answer_names if name in _ANSWERS and name in row.cells] or self.answer_names
        given, solution = row.need(names), row.get(["solution"]) or ""
        answer = ", ".join(map(row.text, given)) if isinstance(given, list) else row.text(given)
        solution = str(solution[0] if isinstance(solution, list) else solution).strip()
        if "####" in answer:  # GSM8K, whose working also holds calculator notes
            working, _, answer = answer.rpartition("####")
            solution, answer = re.sub(r"<<.*?>>", "", working).strip(), answer.strip()
        elif box := last_box(answer):
            solution, answer = solution or answer, box
        elif "solution" in names and answer == solution and len(answer.split()) > _SHORT:
            raise row.error("there is no answer, and the solution has no \\boxed{} that gives it")
        if not answer:
            raise row.error("the answer is empty")
        kind = str(row.get(["subject", "type", "subfield"]) or "")
        digest = sha256(ascii((answer, solution)).encode()).hexdigest()[:16]
        return Question(task_id, problem, kind, digest=digest, answer=answer, solution=solution * (solution != answer))
