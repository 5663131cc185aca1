"""An expert's play, as what a causal model learns from: acting, reflecting, and following guidance.

The expert is made to slip, at times fatally. Whatever was played, the reply to learn at each turn is the expert's.
Reflections are program-labelled: they compare each action with the expert's, and the expert sees only the transcript.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

from unstuck.agent.conversation import Conversation
from unstuck.agent.decision import Decision
from unstuck.agent.episodes import MAX_STEPS, Episode, play
from unstuck.agent.layouts import Reply
from unstuck.agent.reflection import Reflection
from unstuck.envs.base import Env, Situation, Task
from unstuck.models.tree import Branch
from unstuck.training.demonstrations import slip

_LOST = 0.15  # episodes in which, from some turn on, every action is a slip
_GARBLED = 0.3  # slips that are the right action with one wrong word, which is how a weak model errs
_REVIEWED = 0.6
_POOR_ADVICE = 0.25  # the model's own advice will often be wrong, so it must not follow any blindly
_CRITIQUED = 0.2
_GUIDED_TURNS = 2  # of a retry. The later ones would teach only what the base does.


@dataclass
class Lesson:
    base: Episode
    advice: list[Reply]
    """The expert's reply at each of the base's turns."""
    reflection: Reflection | None = None
    critique: bool = False
    guided: list[tuple[Situation, Reply]] = field(default_factory=list)

    def branches(self, conversation: Conversation) -> list[Branch]:
        moments = [*zip(self.base.situations, self.advice, strict=False), *self.guided]
        pairs = [(conversation.prompt(situation), conversation.reply(reply)) for situation, reply in moments]
        if self.reflection is not None:
            reply = conversation.chat.encode(self.review()) + conversation.stop
            end, closing = self.base.last_situation(), self.base.closing()
            pairs.append((conversation.request(end, closing, len(reply), fresh=False, critique=self.critique), reply))
        return [Branch(prompt, reply) for prompt, reply in pairs if prompt]

    def review(self) -> str:
        assert self.reflection is not None
        return (self.reflection.improvement_suggestion or "") if self.critique else self.reflection.write()


@dataclass(frozen=True)
class Lessons:
    envs: Sequence[Env]
    tasks: Sequence[Task]
    slips: float

    def draw(self, seed: int) -> Iterator[Lesson]:
        """Endless, and the same for the same seed."""
        rng = Random(seed)
        while True:
            env = rng.choice(self.envs)
            lost_from = rng.randrange(8) if rng.random() < _LOST * bool(self.slips) else None
            lesson = Lesson(*_play(env, Episode(rng.choice(self.tasks), 0), self.slips, lost_from, None, rng))
            if rng.random() < _REVIEWED:
                self._review(env, lesson, rng)
            yield lesson

    def _review(self, env: Env, lesson: Lesson, rng: Random) -> None:
        lesson.reflection = reflection = label(lesson.base, lesson.advice)
        if reflection.retry_from_step is None:
            return
        lesson.critique, pivot = rng.random() < _CRITIQUED, reflection.retry_from_step
        if rng.random() < _POOR_ADVICE and (actions := lesson.base.situations[pivot].actions):
            reflection = reflection.model_copy(update={"improvement_suggestion": _advise(slip(actions, rng))})
        pivot *= not lesson.critique  # a critique is followed by a whole rerun
        retry, advice = _play(env, lesson.base.retry(reflection.guidance(pivot)), 0, None, pivot + _GUIDED_TURNS, rng)
        lesson.guided = list(zip(retry.situations[pivot:], advice, strict=False))


def label(episode: Episode, advice: Sequence[Reply]) -> Reflection:
    """The pivot is where the last unbroken stretch of departures from the expert began, or for a fatal action that
    action itself. The expert takes over any state, so whatever came before was mended."""
    played = [decision.action for decision in episode.decisions]
    if episode.end == "success":
        return Reflection(trajectory_summary="Solved", root_cause_analysis=None, trajectory_outcome="success")
    departed = [action != reply.action for action, reply in zip(played, advice, strict=True)]
    pivot = max((turn for turn, wrong in enumerate(departed) if wrong), default=0)
    while episode.reason != "invalid action" and pivot and departed[pivot - 1]:
        pivot -= 1
    return Reflection(
        trajectory_summary=f"Failed: {episode.reason or episode.end}",
        root_cause_analysis=f"Step #{pivot} {played[pivot]}",
        trajectory_outcome="failure",
        improvement_suggestion=_advise(advice[pivot].action),
        retry_from_step=pivot,
    )


def _advise(action: str) -> str:
    return f"Try {action}"


def _play(
    env: Env, episode: Episode, slips: float, lost_from: int | None, stop_at: int | None, rng: Random
) -> tuple[Episode, list[Reply]]:
    advice = []

    def decide(situations: Sequence[Situation], _: Sequence[int]) -> list[Decision]:
        (situation,) = situations
        advice.append(Reply(*env.expert(situation)))
        thought, action = advice[-1]
        if situation.actions and lost_from is not None and len(situation.history) >= lost_from:
            action = rng.choice(situation.actions)
        elif situation.actions and rng.random() < slips:
            action = _garble(action, situation, rng) if rng.random() < _GARBLED else slip(situation.actions, rng)
        return [Decision(action, thought)]

    limit = env.step_limit or MAX_STEPS
    (episode,) = play(env, decide, [episode], min(stop_at or limit, limit), 1)
    if episode.error:
        raise RuntimeError(f"the environment failed on {episode.task.id}: {episode.error}")
    return episode, advice


def _garble(action: str, situation: Situation, rng: Random) -> str:
    """One word gives way to a word from the same place of an action that is or was valid."""
    words = action.split()
    place = rng.randrange(len(words))
    known = {*situation.actions, *(choice for turn in situation.history for choice in turn.choices)}
    others = sorted({own[place] for own in map(str.split, known) if len(own) > place})
    words[place] = rng.choice(others or words)
    return " ".join(words)
