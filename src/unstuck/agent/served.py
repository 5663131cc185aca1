"""The speaker for a served model. It holds the same dialogue as a local one, in messages of text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import TypeVar

from unstuck.agent.dialogues import DIALOGUES, scenes
from unstuck.agent.hiding import goal_of, hide, without_goal
from unstuck.agent.layouts import Reply
from unstuck.agent.settings import AgentSettings
from unstuck.agent.speaker import Proposal, Proposals, Question, Scores, Span, Speaker
from unstuck.envs.base import NO_ACTION, Situation
from unstuck.errors import InputError
from unstuck.models.server import Completion, Server, TooLongError

Result = TypeVar("Result")


class ServedSpeaker(Speaker):
    usual_pivot = "start"

    def __init__(self, server: Server, settings: AgentSettings) -> None:
        if settings.prompt != "react" or settings.context:
            raise InputError("a served model takes neither --prompt nor --context; --turns bounds its history")
        self.server, self.settings, self.layout = server, settings, DIALOGUES["react"]

    def propose(
        self, situations: Sequence[Situation], seeds: Sequence[Sequence[int]], shorten: bool
    ) -> list[Proposals]:
        def ask(job: tuple[Situation, int]) -> Completion | None:
            situation, seed = job
            limit, temperature = self.settings.reply_tokens, self.settings.temperature
            try:
                return self._fitted(
                    situation,
                    lambda first: self.server.chat(self._messages(situation, first), limit, temperature, seed),
                    shorten,
                )
            except TooLongError:
                if not situation.history:  # no episode would ever begin, and that is no result
                    raise
                return None

        # A request for each reply: many servers ignore n, and a seed of its own keeps a reply apart from the batch.
        jobs = [(situation, seed) for situation, own in zip(situations, seeds, strict=True) for seed in own]
        answers, proposals = iter(self.server.each(ask, jobs)), []
        for situation, own in zip(situations, seeds, strict=True):
            read, given = self.layout.under(situation.briefing).read, list(filter(None, islice(answers, len(own))))
            each = [Proposal(text, read(text), finished) for text, finished, _ in given]
            proposals.append(Proposals(each, sum(answer.tokens for answer in given)))
        return proposals

    def score(self, questions: Sequence[Question], span: Span) -> list[Scores]:
        texts = self._explanation if span == "goal" else self._bare_action

        def ask(question: Question) -> Scores:
            def all_from(first: int) -> list[tuple[list[float], int]]:
                return [self.server.log_probs(*texts(question.situation, one, first)) for one in question.candidates]

            # One after another, so that all see the same turns and the server's cache holds their shared prefix.
            found, tokens = zip(*self._fitted(question.situation, all_from, shorten=True), strict=True)
            return Scores(list(map(fmean, found)), list(map(len, found)), sum(tokens))

        return self.server.each(ask, questions)

    def check(self, goal: str) -> None:
        goal_of(Situation(goal))

    def _fitted(self, situation: Situation, call: Callable[[int], Result], shorten: bool) -> Result:
        """`call` takes the first turn to show. Only the server knows its context, so half go whenever it objects."""
        count = len(situation.history)
        shown = min(self.settings.turns or count, count)
        while True:
            try:
                return call(count - shown)
            except TooLongError:
                if not (shorten and shown):
                    raise
                shown //= 2

    def _messages(self, situation: Situation, first: int) -> list[dict[str, str]]:
        layout = self.layout.under(situation.briefing)
        messages = [("system", layout.system(situation.briefing))]
        for scene, turn in zip(scenes(situation, first), [*situation.history[first:], None], strict=True):
            messages.append(("user", layout.message(scene)))
            if turn is not None:
                said = NO_ACTION if turn.action == NO_ACTION else layout.write(Reply(turn.thought, turn.action))
                messages.append(("assistant", said))
        return [{"role": role, "content": _sendable(text)} for role, text in messages]

    def _explanation(self, situation: Situation, action: str, first: int) -> tuple[str, str]:
        layout, hidden = self.layout, without_goal(replace(situation, history=situation.history[first:]))
        lead, goal = layout.explanation(hidden.goal)
        system = layout.witness(hide(situation.briefing.rules, hidden.goal))
        log = "".join(layout.log(hidden.opening, hidden.history))
        return _sendable(f"{system}\n\n{log}{layout.why(action)}\n{lead}"), _sendable(goal)

    def _bare_action(self, situation: Situation, action: str, first: int) -> tuple[str, str]:
        lead, words = self.layout.under(situation.briefing).bare_action(action)
        said = [message["content"] for message in self._messages(situation, first)]
        return "\n\n".join([*said, lead]), _sendable(words)


def _sendable(text: str) -> str:
    """Lone surrogates, which JSON can carry, are not UTF-8."""
    return text.encode(errors="replace").decode()
