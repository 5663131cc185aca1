"""An expert's play, as masked examples.

The expert is made to slip now and then, so that the model also sees the states that its own mistakes lead to.
Each step gives one of three examples, and none shows a slip as the right action:

- the expert's reply, masked;
- the goal masked, in the scorer's layout, followed by the expert's action;
- a decoy: an unrelated goal masked, followed by a wrong action.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from unstuck.agent.episodes import Episode
from unstuck.agent.layouts import Reply
from unstuck.agent.prompter import Prompter
from unstuck.envs.base import Env, Situation, Task
from unstuck.errors import InputError
from unstuck.training.coach import Coach, slip

_WHOLE_SPAN = 0.4  # with any of a short span visible the rest is easy, so this share hides all of it
_NO_OPENING = 0.25  # a user's own loop need not pass the first observation
_UNFIT = 100  # examples in a row, after which none is expected to fit


class Moment(NamedTuple):
    situation: Situation
    advice: Reply


class Example(NamedTuple):
    ids: list[int]
    masked: list[int]
    """Positions."""
    of_goal: bool


@dataclass(frozen=True)
class Demonstrations:
    coach: Coach
    goal_share: float
    decoys: float

    def moments(self, seed: int) -> Iterator[Moment]:
        """Endless, and the same for the same seed."""
        rng = Random(seed)
        while True:
            yield from self._episode(rng.choice(self.coach.envs), rng.choice(self.coach.tasks), rng)

    def examples(self, moments: Iterator[Moment], prompter: Prompter, rng: Random) -> Iterator[Example]:
        """Of the moments whose goal and reply fit the model. Half a reply would teach it to stop short."""
        unfit = 0
        for moment in moments:
            try:
                yield self.example(moment, prompter, rng)
                unfit = 0
            except InputError:
                if (unfit := unfit + 1) >= _UNFIT:
                    raise

    def example(self, moment: Moment, prompter: Prompter, rng: Random) -> Example:
        situation, advice = moment
        action, of_goal = advice.action, rng.random() < self.goal_share
        if of_goal and rng.random() < self.decoys:
            situation, action = self.coach.decoy(situation, action, rng)
        if of_goal:
            ids, span = prompter.explanation(situation, action)
        else:
            context = prompter.prompt(situation).ids
            ids = context + prompter.reply(advice)
            span = len(context), len(ids)
        positions = range(*span)
        count = len(positions) if rng.random() < _WHOLE_SPAN else rng.randint(1, len(positions))
        return Example(ids, rng.sample(positions, count), of_goal)

    def _episode(self, env: Env, task: Task, rng: Random) -> list[Moment]:
        moments = []

        def choose(situation: Situation, advice: Reply) -> str:
            slips = situation.actions and rng.random() < self.coach.slips
            played = slip(situation.actions, rng) if slips else advice.action
            moments.append(Moment(replace(situation, opening="") if rng.random() < _NO_OPENING else situation, advice))
            return played

        return moments if self.coach.play(env, Episode(task, 0), choose) else []
