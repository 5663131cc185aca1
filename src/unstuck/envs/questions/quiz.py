"""Three attempts at a question, each told right or wrong. The answer is never revealed."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from unstuck.envs.base import NO_ACTION, Briefing, Form, Snapshotted, Step, Task, Turn, one_line
from unstuck.errors import InputError

_OPENING = "Give your first answer."
_ECHO = 200  # characters of an answer that its feedback repeats


@dataclass(frozen=True)
class Question(Task):
    answer: str = field(default="", repr=False)
    solution: str = field(default="", repr=False)


class Sitting(NamedTuple):
    question: Question
    attempts: int = 0
    over: bool = False


class Quiz(Snapshotted[Sitting]):
    protocols: ClassVar = {"native": 3, "r3l": 3}
    default_split = "test"
    questions, progress_name = True, None
    rules: ClassVar[str]
    example: ClassVar[tuple[str, str, str] | None] = None
    """A question, the reasoning and the answer."""

    @abstractmethod
    def is_right(self, question: Question, answer: str) -> bool: ...

    def question(self, task: Task) -> Question:
        if not isinstance(task, Question):
            raise InputError(f"{task.id} is no task of this environment; take one from env.tasks(split)")
        return task

    def reset(self, task: Task) -> Step:
        self._episode = Sitting(self.question(task))
        return Step(_OPENING, goal=self._episode.question.goal)

    def step(self, action: str) -> Step:
        question, attempts, over = self.snapshot()
        if over:
            return Step("The question is closed.", terminated=True)
        answer = "" if action == NO_ACTION else action.strip()
        right = bool(answer) and self.is_right(question, answer)
        over = right or self.out_of_steps(attempts + 1)
        self._episode = Sitting(question, attempts + 1, over)
        verdict = f'The answer "{one_line(answer, _ECHO)}" is {"right" if right else "wrong"}.'
        verdict = verdict if answer else "No answer could be read in that reply. Keep to the format."
        rest = "" if right else " No attempts are left." if over else " Try again."
        return Step(verdict + rest, float(right), success=right, terminated=over)

    def actions(self) -> list[str]:
        return []

    def briefing(self) -> Briefing:
        rules = f"{self.rules} You have {self.step_limit} attempts, and are told whether each is right."
        goal, thought, answer = self.example or ("", "", "")
        turns = (Turn(answer, f'The answer "{answer}" is right.', thought),) if self.example else ()
        form: Form = "tagged answer" if self.protocol == "r3l" else "any answer"
        return Briefing(rules, goal, _OPENING, turns, form)
