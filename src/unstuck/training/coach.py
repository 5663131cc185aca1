"""Episodes in which the expert advises at every turn, whatever is then played."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from unstuck.agent.decision import Decision
from unstuck.agent.episodes import MAX_STEPS, Episode, Script, play
from unstuck.agent.layouts import Reply
from unstuck.envs.base import Env, Situation, Task
from unstuck.errors import CrashError

_CRASHES = 10  # in a row, after which the simulator is taken to be broken


@dataclass
class Coach:
    envs: Sequence[Env]
    tasks: Sequence[Task]
    slips: float
    errors: int = 0
    """Episodes that crashed, and taught nothing."""
    _in_a_row: int = 0

    def play(
        self, env: Env, episode: Episode, choose: Callable[[Situation, Reply], str], turns: int | None = None
    ) -> list[Reply]:
        """The advice at each new turn, up to `turns` in all; none if the episode crashed."""
        advice = []

        def act(own: Env, situation: Situation) -> Decision:
            advice.append(Reply(*own.expert(situation)))
            return Decision(choose(situation, advice[-1]), advice[-1].thought)

        limit = env.step_limit or MAX_STEPS
        (episode,) = play(env, Script(act), [episode], min(turns or limit, limit), 1)
        self.errors += episode.error is not None
        self._in_a_row = self._in_a_row + 1 if episode.error or not advice else 0
        if self._in_a_row >= _CRASHES:
            cause = episode.error or "it ended before its first turn"
            raise CrashError(f"{_CRASHES} episodes in a row failed; the last, {episode.task.id}: {cause}")
        return [] if episode.error else advice

    def decoy(self, situation: Situation, action: str, rng: Random) -> tuple[Situation, str]:
        """An unrelated goal and a wrong action, where there is one.

        Once the history has given the goal away, plain p(goal | state, action) is the same for all actions. Decoys
        teach that an aimless action explains no goal.
        """
        if not (wrong := [other for other in situation.actions if other != action]):
            return situation, action
        other = Episode(rng.choice(self.tasks), 0)
        if not other.task.goal and not self.play(self.envs[0], other, lambda _, advice: advice.action, turns=1):
            return situation, action
        return replace(situation, goal=other.task.goal or other.situations[0].goal), slip(wrong, rng)


def slip(actions: Sequence[str], rng: Random) -> str:
    """Half of the slips pick the verb first; otherwise nearly all would be moves, which most valid actions are."""
    if rng.random() < 0.5:
        verb = rng.choice(sorted({action.partition(" ")[0] for action in actions}))
        actions = [action for action in actions if action.partition(" ")[0] == verb]
    return rng.choice(actions)
