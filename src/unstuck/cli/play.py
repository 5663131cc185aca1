"""`unstuck play`: a person at the keyboard."""

from pathlib import Path

from unstuck.cli.display import say
from unstuck.envs import open_env
from unstuck.envs.base import Situation, Turn
from unstuck.errors import InputError
from unstuck.settings import Word, World


class PlaySettings(World):
    task: str = "0"
    """A task's position in the split, or its id."""
    protocol: Word | None = None
    """agentboard, r3l, or native for the simulator's own text. By default agentboard where there is one, or native."""
    labels: Path | None = None
    """AgentBoard's subgoal labels, for the progress."""


def play_by_hand(s: PlaySettings) -> None:
    with open_env(s.env, s) as env:
        split = s.split or env.default_split
        tasks = env.tasks(split)
        position = s.task.removeprefix(f"{split}/")
        chosen = tasks[int(position) :][:1] if position.isdecimal() else (task for task in tasks if task.id == s.task)
        if (task := next(iter(chosen), None)) is None:
            raise InputError(f"{split} has no task {s.task!r}; give an id, or a position from 0 to {len(tasks) - 1}")
        step = env.reset(task)
        opening = step.observation
        say(f"{opening}\n\nGoal: {task.goal}\nType an action, or /actions, /hint, /undo or /quit.")
        history: list[Turn] = []
        saved: list[object] = []
        while not (step.terminated or step.truncated):
            try:
                line = input("> ").strip()
            except (EOFError, KeyboardInterrupt):
                return
            if line == "/quit":
                return
            if line == "/actions":
                say("\n".join(env.actions()))
            elif line == "/hint":
                say(
                    "{} Try: {}".format(
                        *env.expert(Situation(task.goal, opening, tuple(history), tuple(env.actions())))
                    )
                )
            elif line == "/undo":
                if saved:
                    env.restore(saved.pop())
                say(f"Undone: {history.pop().action}" if history else "There is nothing to undo.")
            elif line:
                saved.append(env.snapshot())
                step = env.step(line)
                history.append(Turn(line, step.observation))
                say(step.observation + ("" if step.progress is None else f"  [progress {step.progress:.0%}]"))
        say(f"You {'won' if step.success else 'did not win'} in {len(history)} steps.")
