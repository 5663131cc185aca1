"""An expert's play, as masked examples.

The expert is made to slip now and then, so that the model also sees the states that its own mistakes lead to.
Each step gives one of three examples, and none shows a slip as the right action:

- the expert's reply, masked;
- the goal masked, in the scorer's layout, followed by the expert's action;
- a decoy: an unrelated goal masked, followed by a wrong action. Once the history has given the goal away, plain
  p(goal | state, action) is the same for all actions. Decoys teach that an aimless action explains no goal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from unstuck.agent.decision import Decision
from unstuck.agent.episodes import MAX_STEPS, Episode, play
from unstuck.agent.layouts import Reply
from unstuck.agent.prompter import Prompter
from unstuck.envs.base import Env, Situation, Task

_WHOLE_SPAN = 0.4  # with any of a short span visible the rest is easy, so this share hides all of it
_NO_OPENING = 0.25  # a user's own loop need not pass the first observation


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
    envs: Sequence[Env]
    tasks: Sequence[Task]
    slips: float
    goal_share: float
    decoys: float

    def moments(self, seed: int) -> Iterator[Moment]:
        """Endless, and the same for the same seed."""
        rng = Random(seed)
        while True:
            yield from self._episode(rng.choice(self.envs), rng.choice(self.tasks), rng)

    def example(self, moment: Moment, prompter: Prompter, rng: Random) -> Example:
        situation, advice = moment
        action, of_goal = advice.action, rng.random() < self.goal_share
        if of_goal and rng.random() < self.decoys and (wrong := [a for a in situation.actions if a != action]):
            situation, action = replace(situation, goal=rng.choice(self.tasks).goal), slip(wrong, rng)
        context, span = prompter.prompt(situation, scoring=of_goal)
        tail = prompter.candidate(action).ids if of_goal else prompter.reply(advice)
        positions = range(*span) if of_goal else range(len(context), len(context) + len(tail))
        count = len(positions) if rng.random() < _WHOLE_SPAN else rng.randint(1, len(positions))
        return Example(context + tail, rng.sample(positions, count), of_goal)

    def _episode(self, env: Env, task: Task, rng: Random) -> list[Moment]:
        moments = []

        def decide(situations: Sequence[Situation], _: Sequence[int]) -> list[Decision]:
            (situation,) = situations
            advice = Reply(*env.expert(situation))
            played = slip(situation.actions, rng) if situation.actions and rng.random() < self.slips else advice.action
            shown = replace(situation, opening="") if rng.random() < _NO_OPENING else situation
            moments.append(Moment(shown, advice))
            return [Decision(played, advice.thought)]

        (episode,) = play(env, decide, [Episode(task, 0)], env.step_limit or MAX_STEPS, 1)
        if episode.error:
            raise RuntimeError(f"the environment failed on {task.id}: {episode.error}")
        return moments


def slip(actions: Sequence[str], rng: Random) -> str:
    """Half of the slips pick the verb first; otherwise nearly all would be moves, which most valid actions are."""
    if rng.random() < 0.5:
        verb = rng.choice(sorted({action.split()[0] for action in actions}))
        actions = [action for action in actions if action.split()[0] == verb]
    return rng.choice(actions)
