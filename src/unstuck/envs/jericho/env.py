"""The `jericho` environment.

`native` is the game's own text, with no step limit. `agentboard` has 30 steps, takes one command a step, puts each
answer on one line, and adds a command. Under both, labels set the goal where they are given, and else the score does.
"""

import logging
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from unstuck.envs.base import Briefing, Situation, Snapshotted, Step, Task, one_line
from unstuck.envs.jericho import machine
from unstuck.envs.jericho.briefing import GOAL, briefing
from unstuck.envs.jericho.stories import REMEDY, Story, by_game, find_stories
from unstuck.envs.labels import Label, find_labels, labels_version, read_labels
from unstuck.envs.workers import Workers
from unstuck.errors import InputError, unknown

LIST_ACTIONS = "check valid actions"
STEP_SECONDS, LIST_SECONDS = 10, 180
_log = logging.getLogger(__name__)


class Episode(NamedTuple):
    story: Story
    answer: machine.Answer
    left: tuple[str, ...]
    """The subgoals still to earn, without their punctuation."""
    progress: float | None
    earned: float = 0.0
    """The sum of the rewards."""
    followed: int = 0
    """How many of the walkthrough's commands have been played, in their order."""
    steps: int = 0


class Jericho(Snapshotted[Episode]):
    protocols: ClassVar = {"native": None, "agentboard": 30}
    default_split = "test"
    remote = True

    def __init__(self, protocol: str, max_steps: int | None, data: Path | None = None, labels: Path | None = None):
        super().__init__(protocol, max_steps)
        if data is None:
            raise InputError(f"jericho needs story files; {REMEDY}")
        stories = find_stories(data)
        self._stories = {story.id: story for story in stories}
        self._labels: dict[str, Label] = {}
        if labels := labels or find_labels(data, "jericho"):
            self._labels = _pair(by_game(read_labels(labels, "jericho")), stories, data)
        else:
            self.progress_name = "score"

        # Games that nothing scores stay out of the rates of those that have a score.
        scored = list(self._labels) or [story.id for story in stories if story.game]
        self._unscored = [story.id for story in stories if not story.game and story.id not in self._labels]
        self._splits = {"test": scored, "train": scored} if scored else {}
        if self._unscored:
            self._splits["unscored"] = self._unscored
        if self._unscored and scored:
            _log.warning("Jericho has no score for %s; they are in the split 'unscored'", ", ".join(self._unscored))
        if not scored:
            self.default_split = self.training_split = "unscored"
        self._briefing, self._workers = briefing(protocol), Workers(machine.__name__)

    def tasks(self, split: str) -> list[Task]:
        if split not in self._splits:
            raise unknown("split", split, self._splits)
        tasks = []
        for story in map(self._stories.__getitem__, self._splits[split]):
            goal = self._labels[story.id].goal if story.id in self._labels else ""
            kind = "unscored" if split == "unscored" else story.id
            tasks.append(Task(story.id, goal or GOAL, kind, str(story.path), story.digest))
        return tasks

    def reset(self, task: Task) -> Step:
        if task.id not in self._stories:
            raise unknown("story", task.id, self._stories)
        story, label = self._stories[task.id], self._labels.get(task.id)
        self._episode = None
        answer = self._workers.call(STEP_SECONDS, machine.begin, story)
        text = self._shown(answer.text)
        if label and self.protocol == "agentboard":
            text = label.row.text(label.row.get(["additional_info.init_obs"]) or text)
        left = tuple(map(_bare, label.subgoals)) if label else ()
        self._episode = Episode(story, answer, left, 0.0 if label else _share(answer))
        return Step(text, progress=self._episode.progress)

    def step(self, action: str) -> Step:
        story, answer, left, progress, earned, followed, steps = self.snapshot()
        command, agentboard = one_line(action, 1000), self.protocol == "agentboard"
        followed += [one.strip().lower() for one in story.walkthrough[followed : followed + 1]] == [command.lower()]
        if agentboard:
            command = " ".join(re.split("[,.]", command)[0].split()[:20])
        if agentboard and "check" in command.lower() and "action" in command.lower():
            text = f"You can take the following actions: {', '.join(self.actions())}"
        else:
            answer = self._workers.call(STEP_SECONDS, machine.advance, story, answer.state, command)
            text, plain = self._shown(answer.text), _bare(_one_line(answer.text))
            first = next((i for i, subgoal in enumerate(left) if subgoal in plain), len(left))
            left = left[:first] + left[first + 1 :]

        over = answer.won or answer.lost
        if label := self._labels.get(story.id):
            progress, success = (len(label.subgoals) - len(left)) / len(label.subgoals), not left
            over = over or success
        else:
            progress = progress if progress is None else max(progress, _share(answer) or 0.0)
            success = answer.won or progress == 1
        total = max(earned, 1.0 if success else progress or 0.0)
        self._episode = Episode(story, answer, left, progress, total, followed, steps + 1)
        return Step(text, total - earned, progress, success, over, self.out_of_steps(steps + 1) and not over)

    def actions(self) -> list[str]:
        story, answer, *_ = self.snapshot()
        listed = story.game and not (answer.won or answer.lost)
        found = self._workers.call(LIST_SECONDS, machine.valid_actions, story, answer.state) if listed else []
        return found + [LIST_ACTIONS] * (self.protocol == "agentboard")

    def choices(self) -> list[str]:
        return []

    def expert(self, situation: Situation) -> tuple[str, str]:
        episode = self.snapshot()
        if commands := episode.story.walkthrough[episode.followed :]:
            return "This should bring the story forward.", commands[0]
        return "I know no way on, so I look around.", "look"

    def require_expert(self, tasks: Sequence[Task]) -> None:
        if missing := [task.id for task in tasks if not self._stories[task.id].walkthrough]:
            raise InputError(f"Jericho has no walkthrough for {', '.join(missing)}; for builds that have one, {REMEDY}")

    def require_scores(self, tasks: Sequence[Task]) -> None:
        if unscored := [task.id for task in tasks if task.id in self._unscored]:
            raise InputError(
                f"Jericho has no score for these builds of {', '.join(unscored)}; give --labels, or {REMEDY}"
            )

    def briefing(self) -> Briefing:
        return self._briefing

    def describe(self) -> dict[str, Any]:
        labels = labels_version(list(self._labels.values()))
        return super().describe() | {"jericho": version("jericho"), "labels": labels, "unscored": self._unscored}

    def close(self) -> None:
        if not self._is_clone:
            self._workers.close()

    def _shown(self, text: str) -> str:
        return _one_line(text).strip() if self.protocol == "agentboard" else text


def _pair(labels: dict[str, Label], stories: list[Story], data: Path) -> dict[str, Label]:
    """By story id, in the labels' order. A build that Jericho recognises goes before a file that only has the name."""
    by_name = {story.path.stem.lower(): story for story in stories} | {one.game: one for one in stories if one.game}
    missing = [game for game in labels if game not in by_name]
    if len(missing) == len(labels):
        raise InputError(f"{data} has none of the labelled games ({', '.join(missing[:3])}); {REMEDY}")
    if missing:
        _log.warning("%d of %d labelled games have no story file: %s", len(missing), len(labels), ", ".join(missing))
    for label in labels.values():
        if not all(_bare(subgoal).strip() for subgoal in label.subgoals):
            raise label.row.error("a subgoal has no letter a-z or digit, so any text would earn it")
    return {by_name[game].id: label for game, label in labels.items() if game in by_name}


def _share(answer: machine.Answer) -> float | None:
    return min(max(answer.score / answer.top_score, 0.0), 1.0) if answer.top_score > 0 else None


def _one_line(text: str) -> str:
    """As AgentBoard shows an answer, and as its labels quote one."""
    return re.sub(r"\[Your score .*?\]", "", re.sub(r"[\n ]+", " ", text))


def _bare(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9 ]", "", re.sub(r"\s", " ", text))
