"""The speakers whose weights are in this process: a masked diffusion model, and a causal one."""

from collections.abc import Sequence
from itertools import islice

import torch

from unstuck.agent.conversation import Conversation
from unstuck.agent.prompter import Prompter
from unstuck.agent.reflection import Reviewer
from unstuck.agent.settings import AgentSettings
from unstuck.agent.speaker import Proposal, Proposals, Question, Scores, Span, Speaker
from unstuck.envs.base import Situation
from unstuck.errors import InputError
from unstuck.models.causal import CausalModel
from unstuck.models.model import Model
from unstuck.models.sampler import Sampling, sample
from unstuck.models.scorer import Query, draw_masks, score
from unstuck.seeds import derive_seed


class DiffusionSpeaker(Speaker):
    usual_pivot = "evidence"

    def __init__(self, model: Model, settings: AgentSettings) -> None:
        self.network, self.settings, self.prompter = model.network, settings, Prompter(model, settings)
        self.sampling = Sampling(
            max_new_tokens=settings.reply_tokens,
            temperature=settings.temperature,
            block=settings.block,
            threshold=settings.threshold,
            steps=settings.passes,
            cache="none" if settings.exact else settings.cache,
        )

    @torch.inference_mode()
    def propose(
        self, situations: Sequence[Situation], seeds: Sequence[Sequence[int]], shorten: bool
    ) -> list[Proposals]:
        prompter = self.prompter
        # A reply that is a bare action ends in a stop token at once.
        complete = prompter.is_complete if prompter.layout.action_label else None
        prompts = [prompter.prompt(situation).ids for situation in situations]

        def proposal(ids: list[int]) -> Proposal:
            text = prompter.text(ids)
            stopped = set(ids[-1:]) <= set(self.network.traits.stop_ids)
            return Proposal(text, prompter.layout.read(text), stopped, tuple(ids))

        drawn = sample(self.network, prompts, seeds, self.sampling, complete)
        return [Proposals(list(map(proposal, samples.replies)), samples.tokens) for samples in drawn]

    @torch.inference_mode()
    def score(self, questions: Sequence[Question], span: Span) -> list[Scores]:
        queries = [self.queries(question, span) for question in questions]
        results = iter(score(self.network, [query for own in queries for query in own], self.settings.exact))
        scores = []
        for own in queries:
            found = list(islice(results, len(own)))
            lengths = [query.span[1] - query.span[0] for query in own]
            scores.append(Scores([one.phi for one in found], lengths, sum(one.tokens for one in found)))
        return scores

    def queries(self, question: Question, span: Span) -> list[Query]:
        """Spans of one length share their masks."""
        context, goal = self.prompter.prompt(question.situation, scoring=True)
        queries = []
        for action in question.candidates:
            tail, (start, end) = self.prompter.candidate(action)
            where = goal if span == "goal" else (len(context) + start, len(context) + end)
            masks = draw_masks(where[1] - where[0], self.settings.masks, derive_seed(question.seed, "masks"))
            queries.append(Query(context + tail, where, len(context), masks))
        return queries

    def check(self, goal: str) -> None:
        self.prompter.prompt(Situation(goal))


class CausalSpeaker(Speaker):
    usual_pivot = "reflection"

    def __init__(self, model: CausalModel, settings: AgentSettings) -> None:
        self.model, self.settings, self.prompter = model, settings, Conversation(model, settings)

    def propose(
        self, situations: Sequence[Situation], seeds: Sequence[Sequence[int]], shorten: bool
    ) -> list[Proposals]:
        prompts = {i: prompt for i, one in enumerate(situations) if (prompt := self.prompter.prompt(one, shorten))}
        limit, temperature = self.settings.reply_tokens, self.settings.temperature
        drawn = self.model.engine.sample(list(prompts.values()), [seeds[i] for i in prompts], limit, temperature)
        proposals = [Proposals([])] * len(situations)
        for i, samples in zip(prompts, drawn, strict=True):
            pairs = zip(samples.replies, samples.log_probs, strict=True)
            proposals[i] = Proposals([self._proposal(situations[i], *pair) for pair in pairs], samples.tokens)
        return proposals

    def score(self, questions: Sequence[Question], span: Span) -> list[Scores]:
        ask = self.prompter.explanations if span == "goal" else self.prompter.bare_actions
        branches = [ask(question.situation, question.candidates) for question in questions]
        sums, tokens = self.model.log_likelihoods([branch for own in branches for branch in own])
        results, total = iter(sums), sum(len(own[0].context) for own in branches)
        return [
            Scores(
                [next(results) / len(branch.reply) for branch in own],
                [len(branch.reply) for branch in own],
                round(tokens * len(own[0].context) / total),  # questions share prefixes too
            )
            for own in branches
        ]

    def check(self, goal: str) -> None:
        if self.prompter.prompt(Situation(goal)) is None:
            raise InputError("the goal is too long: it leaves no room for a reply in the model's context")

    def reviewer(self, limit: int | None, temperature: float, fresh: bool) -> Reviewer:
        return Reviewer(self.model, self.prompter, limit, temperature, fresh)

    def _proposal(self, situation: Situation, ids: list[int], log_probs: list[float]) -> Proposal:
        text = self.prompter.text(ids)
        reply = self.prompter.layout.under(situation.briefing).read(text)
        return Proposal(text, reply, ids[-1] in self.model.network.traits.stop_ids, tuple(ids), tuple(log_probs))
