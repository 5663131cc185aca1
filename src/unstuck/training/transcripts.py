"""Recorded episodes as an environment, whose expert does what was recorded. `sft` then needs nothing else for them."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from unstuck.envs import briefings
from unstuck.envs.base import NO_ACTION, Briefing, Env, Situation, Snapshotted, Step, Task, Turn
from unstuck.envs.tables import Row, read_rows
from unstuck.errors import InputError


class Transcripts(Snapshotted[tuple[int, int]]):
    """A snapshot is the number of the episode, and of its turn."""

    default_split = "train"

    def __init__(self, path: Path, briefer: Env | None) -> None:
        """`briefer` gives the rules under which the model will be asked to play."""
        path = path / "episodes.jsonl" if path.is_dir() else path
        rows = [row for row in read_rows(path, [["goal"], ["turns"]]) if _succeeded(row)]
        if not rows:
            raise InputError(f"no episode in {path} succeeded, so there is nothing to learn from")
        self._recorded = [(row.text(row.get(["opening"]) or ""), _turns(row)) for row in rows]
        self._tasks = [
            Task(str(i), row.text(row.need(["goal"])), row.text(row.get(["kind"]) or ""), digest=_digest(episode))
            for i, (row, episode) in enumerate(zip(rows, self._recorded, strict=True))
        ]
        self.step_limit = max(len(turns) for _, turns in self._recorded)
        self.questions = briefer is not None and briefer.questions
        self._briefings = (
            {} if briefer is None else briefings(briefer, briefer.training_split, {one.kind for one in self._tasks})
        )

    def tasks(self, split: str) -> Sequence[Task]:
        return self._tasks

    def reset(self, task: Task) -> Step:
        self._episode = int(task.id), 0
        return Step(self._recorded[int(task.id)][0])

    def step(self, action: str) -> Step:
        (episode, number), turn = self.snapshot(), self._turn()
        self._episode = episode, number + 1
        over = number + 1 == len(self._recorded[episode][1])
        return Step(turn.observation, float(over), success=over, terminated=over)

    def actions(self) -> list[str]:
        return list(self._turn().choices)

    def expert(self, situation: Situation) -> tuple[str, str]:
        return self._turn().thought, self._turn().action

    def briefing(self) -> Briefing:
        return self._briefings.get(self._tasks[self.snapshot()[0]].kind, Briefing())

    def _turn(self) -> Turn:
        episode, number = self.snapshot()
        return self._recorded[episode][1][number]


def _succeeded(row: Row) -> bool:
    """A row that does not say is taken as an example to follow."""
    return str(row.cells.get("success", True)).lower() in ("true", "1", "1.0", "yes")


def _turns(row: Row) -> list[Turn]:
    listed = row.need(["turns"])
    if not isinstance(listed, list) or not all(isinstance(turn, dict) for turn in listed):
        raise row.error("turns must be a list of objects, each with an action and an observation")
    turns = []
    for turn in map(row.inner, listed):
        observation, thought = (turn.text(turn.get([name]) or "") for name in ("observation", "thought"))
        if not isinstance(choices := turn.get(["valid_actions"]) or [], list):
            raise row.error("valid_actions must be a list")
        turns.append(Turn(turn.text(turn.need(["action"])), observation, thought, tuple(map(turn.text, choices))))
    # A reply that could not be read changed nothing, and is no example.
    if not (turns := [turn for turn in turns if turn.action != NO_ACTION]):
        raise row.error("no turn has an action")
    return turns


def _digest(episode: object) -> str:
    return sha256(ascii(episode).encode()).hexdigest()[:16]
