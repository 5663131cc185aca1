"""`unstuck play`: a person at the keyboard."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unstuck.agent.episodes import opening
from unstuck.cli.display import say
from unstuck.envs import open_env, tasks_of
from unstuck.envs.base import Env, Situation, Step, Task, Turn
from unstuck.errors import CrashError, InputError, first_line
from unstuck.settings import Word, World


class PlaySettings(World):
    task: str = "0"
    """A task's position in the split, or its id."""
    protocol: Word | None = None
    """agentboard, r3l, or native for the simulator's own text. By default agentboard where there is one, or native."""
    labels: Path | None = None
    """AgentBoard's subgoal labels, for the progress."""


@dataclass
class _Session:
    env: Env
    start: Situation
    step: Step
    history: list[Turn] = field(default_factory=list)
    saved: list[Any] = field(default_factory=list)

    def answer(self, line: str) -> str:
        env, history = self.env, self.history
        if line == "/actions":
            return "\n".join(env.actions()) or "This environment lists no actions."
        if line == "/rules":
            return self.start.briefing.rules or "This environment states no rules."
        if line == "/hint":
            thought, action = env.expert(replace(self.start, history=tuple(history), actions=tuple(env.choices())))
            return f"{thought} Try: {action}".lstrip()
        if line == "/undo":
            if not self.saved:
                return "There is nothing to undo."
            env.restore(self.saved.pop())
            return f"Undone: {history.pop().action}"
        self.saved.append(env.snapshot())
        self.step = step = env.step(line)
        history.append(Turn(line, step.observation))
        name = "score" if env.progress_name == "score" else "progress"
        return step.observation + ("" if step.progress is None else f"  [{name} {step.progress:.0%}]")


def play_by_hand(s: PlaySettings) -> None:
    with open_env(s.env, s) as env:
        task = _task(env, s)
        try:
            step = env.reset(task)
            _converse(_Session(env, opening(task, step, env), step))
        except InputError:
            raise
        except Exception as error:  # a simulator, or the user's own code, may raise anything
            raise CrashError(f"the environment failed: {type(error).__name__}: {first_line(error)}") from None


def _task(env: Env, s: PlaySettings) -> Task:
    split = s.split or env.default_split
    tasks = tasks_of(env, split)
    position = s.task.removeprefix(f"{split}/")
    guess = tasks[int(position) :][:1] if position.isdecimal() else []
    by_id = (task for some in (guess, tasks) for task in some if task.id == s.task)
    if (task := next(iter(guess) if s.task.isdecimal() else by_id, None)) is None:
        raise InputError(f"{split} has no task {s.task!r}; give an id, or a position from 0 to {len(tasks) - 1}")
    return task


def _converse(session: _Session) -> None:
    start = session.start
    say(f"{start.opening}\n\nGoal: {start.goal}\nType an action, or /actions, /rules, /hint, /undo or /quit.".lstrip())
    while not (session.step.terminated or session.step.truncated):
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line == "/quit":
            return
        try:
            if line:
                say(session.answer(line))
        except InputError as error:  # such as a hint where there is no expert
            say(str(error))
    say(f"You {'won' if session.step.success else 'did not win'} in {len(session.history)} steps.")
