"""An expert's play, as what a causal model learns from: acting, explaining, reflecting, and following guidance.

The expert is made to slip, at times fatally. Whatever was played, the reply to learn at each turn is the expert's.
Reflections are program-labelled: they compare each action with the expert's, and the expert sees only the transcript.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random

from unstuck.agent.conversation import Conversation
from unstuck.agent.episodes import Episode
from unstuck.agent.layouts import Reply
from unstuck.agent.reflection import Reflection
from unstuck.envs.base import Env, Situation
from unstuck.models.tree import Branch
from unstuck.seeds import derive_seed
from unstuck.training.coach import Coach, slip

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
    explained: list[tuple[Situation, str]] = field(default_factory=list)
    """Actions after which the goal is to be told, in reverse scoring's order."""

    def branches(self, conversation: Conversation) -> list[Branch]:
        context = conversation.context
        moments = [*zip(self.base.situations, self.advice, strict=False), *self.guided]
        pairs = [(conversation.prompt(one), conversation.reply(reply, one.briefing)) for one, reply in moments]
        explanations = [conversation.explanations(one, [action])[0] for one, action in self.explained if pairs[0][0]]
        if self.reflection is not None:
            reply = conversation.chat.encode(self.review()) + conversation.stop
            end, closing = self.base.last_situation(), self.base.closing()
            pairs.append((conversation.request(end, closing, len(reply), fresh=False, critique=self.critique), reply))
        return [
            Branch(prompt, reply) for prompt, reply in pairs if prompt and len(prompt) + len(reply) <= context
        ] + explanations

    def review(self) -> str:
        assert self.reflection is not None
        return (self.reflection.improvement_suggestion or "") if self.critique else self.reflection.write()


@dataclass(frozen=True)
class Lessons:
    coach: Coach
    goal_share: float
    decoys: float

    def draw(self, seed: int) -> Iterator[Lesson]:
        """Endless, and the same for the same seed."""
        coach, rng, goals = self.coach, Random(seed), Random(derive_seed(seed, "goals"))
        while True:
            env = rng.choice(coach.envs)
            lost_from = rng.randrange(8) if rng.random() < _LOST * bool(coach.slips) else None
            base = Episode(rng.choice(coach.tasks), 0)
            if advice := coach.play(env, base, partial(_choose, coach.slips, lost_from, rng)):
                lesson = Lesson(base, advice)
                if rng.random() < _REVIEWED:
                    self._review(env, lesson, rng)
                # Whole episodes, since an episode's explanations share their log.
                if goals.random() < self.goal_share:
                    lesson.explained = [
                        coach.decoy(one, action, goals) if goals.random() < self.decoys else (one, action)
                        for one, (_, action) in zip(base.situations, advice, strict=False)
                    ]
                yield lesson

    def _review(self, env: Env, lesson: Lesson, rng: Random) -> None:
        lesson.reflection = reflection = label(lesson.base, lesson.advice)
        if reflection.retry_from_step is None:
            return
        lesson.critique, pivot = rng.random() < _CRITIQUED, reflection.retry_from_step
        if rng.random() < _POOR_ADVICE and (actions := lesson.base.situations[pivot].actions):
            reflection = reflection.model_copy(update={"improvement_suggestion": _advise(slip(actions, rng))})
        pivot *= not lesson.critique  # a critique is followed by a whole rerun
        retry = lesson.base.retry(reflection.guidance(pivot))
        advice = self.coach.play(env, retry, partial(_choose, 0, None, rng), pivot + _GUIDED_TURNS)
        lesson.guided = list(zip(retry.situations[retry.own_turn :], advice, strict=False))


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


def _choose(slips: float, lost_from: int | None, rng: Random, situation: Situation, advice: Reply) -> str:
    if situation.actions and lost_from is not None and len(situation.history) >= lost_from:
        return rng.choice(situation.actions)
    if situation.actions and rng.random() < slips:
        return _garble(advice.action, situation, rng) if rng.random() < _GARBLED else slip(situation.actions, rng)
    return advice.action


def _garble(action: str, situation: Situation, rng: Random) -> str:
    """One word gives way to a word from the same place of an action that is or was valid."""
    words = action.split()
    place = rng.randrange(len(words))
    known = {*situation.actions, *(choice for turn in situation.history for choice in turn.choices)}
    others = sorted({own[place] for own in map(str.split, known) if len(own) > place})
    words[place] = rng.choice(others or words)
    return " ".join(words)
