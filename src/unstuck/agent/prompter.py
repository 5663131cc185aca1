"""Turns a layout's pieces into tokens that fit the model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from unstuck.agent.hiding import goal_of, hide, without_goal
from unstuck.agent.layouts import LAYOUTS, Reply, Tag
from unstuck.agent.settings import AgentSettings
from unstuck.envs.base import Situation
from unstuck.errors import InputError
from unstuck.models.model import Model

CHARACTERS_PER_TOKEN = 32  # more than real text has; longer pieces are cut before they are tokenised


Segment = tuple[Tag, tuple[int, ...]]


class Spanned(NamedTuple):
    ids: list[int]
    span: tuple[int, int]


class Prompter:
    def __init__(self, model: Model, settings: AgentSettings) -> None:
        self.chat, self.layout, self.settings = model.require_chat(), LAYOUTS[settings.prompt], settings
        self.traits = model.network.traits
        self.context = settings.context_within(self.traits.context)
        self.frame = ((), ()) if self.layout.system is None else self.chat.frame(self.layout.system)
        # A model that has to be led out of its own reasoning is also given the reply's first word, as in the paper.
        self.opener = self.layout.thought_label if self.chat.family.prefill else ""

    def prompt(self, situation: Situation, scoring: bool = False) -> Spanned:
        """The prompt and the goal's place in it. The oldest turns go first if it is too long; the goal always stays."""
        goal = goal_of(situation)
        most = self.context * CHARACTERS_PER_TOKEN
        if len(goal) > most:
            raise InputError(
                f"the goal is too long: {len(goal):,} characters, for a context of {self.context:,} tokens"
            )
        history = situation.history[-(self.settings.turns or 0) :]
        situation = replace(situation, goal=goal, opening=hide(situation.opening, goal), history=history)
        situation = without_goal(situation) if scoring else situation

        before, after = self.frame[0], self.frame[1] + (() if scoring else self.chat.encode(self.opener))
        room = self.context - self.settings.reply_tokens - len(before) - len(after)
        while True:
            segments = [
                (tag, self.chat.encode(hide(text, goal) if scoring and tag == "example" else text[: most + 1]))
                for tag, text in self.layout.pieces(situation)
            ]
            excess = sum(len(ids) for _, ids in segments) - room
            if excess <= 0 or len(situation.history) <= 1:
                break
            situation = replace(situation, history=situation.history[_turns_to_drop(segments, excess) :])
        if excess > 0:
            segments = self._clip(segments, room)

        where = [tag for tag, _ in segments].index("goal")
        start = len(before) + sum(len(ids) for _, ids in segments[:where])
        ids = list(chain(before, *(ids for _, ids in segments), after))
        return Spanned(ids, (start, start + len(segments[where][1])))

    def candidate(self, action: str) -> Spanned:
        """A bare action as a finished reply, and the action's place in it."""
        label = self.chat.encode(self.layout.action_label)
        words = self.chat.encode(f" {action}")[: max(self.settings.reply_tokens - len(label) - 1, 1)]
        ids = [*label, *words, *self.traits.stop_ids[:1]]
        ids = self._padded(ids) if self.layout.pads_candidates else ids
        return Spanned(ids, (len(label), len(label) + len(words)))

    def explanation(self, situation: Situation, action: str) -> Spanned:
        """What reverse scoring scores: the prompt, then the action; and the goal's place."""
        context, goal = self.prompt(situation, scoring=True)
        return Spanned(context + self.candidate(action).ids, goal)

    def reply(self, reply: Reply) -> list[int]:
        """A whole canvas to learn from: the reply, then stop tokens."""
        ids = [*self.chat.encode(self.layout.write(reply).removeprefix(self.opener)), self.traits.stop_ids[0]]
        if len(ids) > self.settings.reply_tokens:
            raise InputError(f"a reply has {len(ids)} tokens; raise reply_tokens to that")
        return self._padded(ids)

    def text(self, ids: Sequence[int]) -> str:
        """A sampled reply, as the layout reads it."""
        return self.opener + self.chat.decode(ids)

    def is_complete(self, ids: list[int]) -> bool:
        """Whether the action's line has ended, so that no later token can change the action."""
        lines, _, _ = self.text(ids).rpartition("\n")
        return self.layout.read(lines) is not None

    def _padded(self, ids: list[int]) -> list[int]:
        return ids + [self.traits.stop_ids[-1]] * (self.settings.reply_tokens - len(ids))

    def _clip(self, segments: list[Segment], room: int) -> list[Segment]:
        """Cut the ends off the longest pieces, sparing the goal and the frame."""
        spared = ("goal", "frame")
        room -= sum(len(ids) for tag, ids in segments if tag in spared)
        if room < 0:
            goal = sum(len(ids) for tag, ids in segments if tag == "goal")
            raise InputError(
                f"the goal is too long: it has {goal:,} tokens, and the model's context of "
                f"{self.context:,} leaves {max(room + goal, 0):,} beside a reply of {self.settings.reply_tokens}"
            )
        share = equal_share([len(ids) for tag, ids in segments if tag not in spared], room)
        return [(tag, ids if tag in spared else ids[:share]) for tag, ids in segments]


def equal_share(lengths: Iterable[int], room: int) -> int:
    """The greatest length to which pieces can be cut, so that together they fit."""
    longer = sorted(lengths)
    while len(longer) > 1 and longer[0] * len(longer) <= room:
        room -= longer.pop(0)
    return room // len(longer)


def _turns_to_drop(segments: list[Segment], excess: int) -> int:
    """The fewest that are enough, and never the last. Each turn has one action, after its thought."""
    starts = [i - (segments[i - 1][0] == "thought") for i, (tag, _) in enumerate(segments) if tag == "action"]
    freed = accumulate(sum(len(ids) for _, ids in segments[start:end]) for start, end in pairwise(starts))
    return next((count for count, tokens in enumerate(freed, 1) if tokens >= excess), len(starts) - 1)
