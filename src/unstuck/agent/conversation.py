"""A causal model's context at each turn, in tokens.

The context is a function of the situation alone, and earlier replies enter it as the ids that were sampled. So the
trainer gets the very context in which a reply was sampled, and removing the guidance is asking without it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from unstuck.agent.dialogues import DIALOGUES, scenes
from unstuck.agent.hiding import goal_of, hide, without_goal
from unstuck.agent.layouts import Reply
from unstuck.agent.prompter import CHARACTERS_PER_TOKEN, equal_share
from unstuck.agent.settings import AgentSettings
from unstuck.envs.base import Briefing, Situation, Turn
from unstuck.errors import InputError
from unstuck.models.markers import END_THINK, Ids, Markers, read_markers
from unstuck.models.model import Model
from unstuck.models.tree import Branch


class Conversation:
    def __init__(self, model: Model, settings: AgentSettings) -> None:
        self.chat, self.layout, self.settings = model.require_chat(), DIALOGUES[settings.prompt], settings
        traits = model.network.traits
        self.context = settings.context_within(traits.context)
        if settings.reply_tokens >= self.context:
            raise InputError(f"a reply of {settings.reply_tokens} tokens fills the context; lower reply_tokens")
        if self.layout.bare:
            turn = self.chat.encode(" >")
            self.markers = Markers(to_reply=turn, to_answer=turn, after_reply=traits.stop_ids[:1])
        else:
            self.markers = read_markers(self.chat.tokenizer)
        ends = self.markers.after_reply[:1]
        self.stop = ends if ends and ends[0] in traits.stop_ids else traits.stop_ids[:1]
        self._message = lru_cache(maxsize=2**14)(lambda layout, scene: self._encode(layout.message(scene)))
        self._system = lru_cache(maxsize=64)(
            lambda briefing: self._opening(self.layout.under(briefing).system(briefing))
        )
        self._after_thought = lru_cache(maxsize=2**14)(self._find_after_thought)

    def prompt(self, situation: Situation, shorten: bool = False) -> list[int] | None:
        """None if it leaves no room for a reply. With `shorten`, the oldest turns go; each one has the goal."""
        goal_of(situation)
        history = situation.history
        first = max(len(history) - (self.settings.turns or len(history)), 0)
        system, turns = self._system(situation.briefing), self._turns(situation, first)
        guidance: Ids = ()
        if situation.guidance is not None and situation.guidance.review:
            guidance = self.markers.to_guidance + self._encode(self.layout.guidance(situation.guidance))
        excess = len(system) + len(guidance) + sum(len(message) + len(reply) for message, reply in turns)
        excess -= self.context - self.settings.reply_tokens
        while excess > 0 and shorten and len(turns) > 1:
            excess -= sum(map(len, turns.pop(0)))
            first += 1
        if excess > 0:
            return None
        if situation.guidance is not None:
            at = max(situation.guidance.turn - first, 0)
            turns[at] = (turns[at][0] + guidance, turns[at][1])
        return list(chain(system, *chain(*turns)))

    def request(
        self, end: Situation, closing: str, room: int, *, fresh: bool, critique: bool = False
    ) -> list[int] | None:
        """Asks for a review, of at most `room` tokens, of the episode that is `end`'s history.

        It continues the episode's own context, which is cached, unless that lacks some turns or is too long.
        """
        history, markers, layout = end.history, self.markers, self.layout.under(end.briefing)
        ask = (
            self._encode(self.layout.request(closing, [turn.action for turn in history], critique)) + markers.to_answer
        )
        room = self.context - room - len(ask)
        if not fresh and len(history) <= (self.settings.turns or len(history)) + 1:
            last = () if self.layout.bare else self._encode(f"Observation: {history[-1].observation}\n\n")
            ids = list(chain(self._system(end.briefing), *chain(*self._turns(end, 0)[:-1]), last))
            if len(ids) <= room:
                return [*ids, *ask]

        texts = [f"The agent was told:\n{end.briefing.rules}", f"\n\nGoal: {end.goal}\nObservation: {end.opening}"]
        for number, turn in enumerate(history):
            said = self.text(turn.reply) if turn.reply else layout.write(Reply(turn.thought, turn.action))
            texts += [f"\n\nStep {number}: {said}", f"\nObservation: {turn.observation}"]
        system, pieces, gap_ids = (
            self._opening(self.layout.reviewer),
            list(map(self._encode, texts)),
            self._encode("\n\n"),
        )
        share = equal_share([len(piece) for piece in pieces], room - len(system) - len(gap_ids))
        return list(chain(system, *(piece[:share] for piece in pieces), gap_ids, ask)) if share > 0 else None

    def explanations(self, situation: Situation, candidates: Sequence[str]) -> list[Branch]:
        """What reverse scoring scores: the goal, after the play so far and each candidate. All see the same turns."""
        layout, encode = self.layout, self._encode
        recent = situation.history[-(self.settings.turns or 0) :]
        hidden = without_goal(replace(situation, history=recent, actions=()))
        system = self._opening(layout.witness(hide(situation.briefing.rules, hidden.goal)))
        lead, goal = map(encode, layout.explanation(hidden.goal))
        lead = self.markers.to_answer + lead
        room = self.context - len(system) - len(lead) - len(goal)
        if room < 2:
            raise InputError("the goal is too long: it leaves no room to score it in the model's context")
        endings = [encode(layout.why(action))[-(room // 2) :] for action in candidates]
        room -= max(map(len, endings))
        opening, *turns = map(encode, layout.log(hidden.opening, hidden.history))
        excess = len(opening) + sum(map(len, turns)) - room
        while excess > 0 and len(turns) > 1:
            excess -= len(turns.pop(0))
        share = equal_share(map(len, [opening, *turns]), room)
        log = tuple(chain(system, *(piece[:share] for piece in [opening, *turns])))
        return [Branch(log + ending + lead, goal) for ending in endings]

    def bare_actions(self, situation: Situation, candidates: Sequence[str]) -> list[Branch]:
        """What forward scoring scores: each candidate as the reply, with no thought."""
        prompt, layout = self.prompt(situation, shorten=True), self.layout.under(situation.briefing)
        if prompt is None:
            raise InputError("the goal and the last turn leave no room for a reply in the model's context")
        room, branches = self.settings.reply_tokens, []
        for lead, action in map(layout.bare_action, candidates):
            before = self._encode(lead.removeprefix(self.markers.opener))[: room - 1]
            ids = self._encode(action) + self.stop * layout.bare
            branches.append(Branch([*prompt, *before], ids[: room - len(before)]))
        return branches

    def reply(self, reply: Reply, briefing: Briefing) -> Ids:
        """As the model would have written it."""
        return self._encode(self.layout.under(briefing).write(reply).removeprefix(self.markers.opener)) + self.stop

    def text(self, ids: Sequence[int]) -> str:
        return self.markers.opener + self.chat.decode(ids)

    def _turns(self, situation: Situation, first: int) -> list[tuple[Ids, Ids]]:
        """For each turn from `first` on, the environment's message and all that follows it up to the next."""
        layout = self.layout.under(situation.briefing)
        replies = [*(self._past(turn, situation.briefing) for turn in situation.history[first:]), self.markers.to_reply]
        messages = (self._message(layout, scene) for scene in scenes(situation, first))
        return list(zip(messages, replies, strict=True))

    def _past(self, turn: Turn, briefing: Briefing) -> Ids:
        markers = self.markers
        before, ids = markers.to_reply, turn.reply or self.reply(Reply(turn.thought, turn.action), briefing)
        if markers.to_old_reply is not None and (rest := self._after_thought(ids)) is not None:
            before, ids = markers.to_old_reply, rest
        return before + ids + markers.after_reply[ids[-1:] == markers.after_reply[:1] :]

    def _find_after_thought(self, ids: Ids) -> Ids | None:
        decode = self.chat.decode
        end = bisect_left(range(len(ids)), True, key=lambda count: END_THINK in decode(ids[:count]))
        if not decode(ids[:end]).rstrip().endswith(END_THINK):  # there is none, or its last token holds more
            return None
        while decode(ids[end : end + 1]).isspace():
            end += 1
        return ids[end:]

    def _opening(self, system: str) -> Ids:
        return self.markers.start + self._encode(system) + self.markers.to_user

    def _encode(self, text: str) -> Ids:
        return self.chat.encode(text[: self.context * CHARACTERS_PER_TOKEN])
