"""A decision: propose, match, score, choose."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean
from time import perf_counter
from typing import Any

import torch

from unstuck.agent.conversation import Conversation
from unstuck.agent.decision import Cost, Decision, Fault
from unstuck.agent.layouts import Reply
from unstuck.agent.prompter import Prompter
from unstuck.agent.selection import match, policy
from unstuck.agent.settings import CAUSAL_DEFAULTS, SELECTORS, AgentSettings
from unstuck.envs.base import NO_ACTION, Briefing, Situation, Turn
from unstuck.errors import InputError, unknown
from unstuck.models.causal import CausalModel
from unstuck.models.draws import Samples
from unstuck.models.load import load_model
from unstuck.models.model import Model
from unstuck.models.sampler import Sampling, sample
from unstuck.models.scorer import Query, draw_masks, score
from unstuck.seeds import derive_seed

_REMEMBERED = 10_000


@dataclass
class _Draft:
    situation: Situation
    seed: int
    sampled: list[list[int]] = field(default_factory=list)
    log_probs: list[list[float]] = field(default_factory=list)
    proposals: list[str] = field(default_factory=list)
    replies: list[Reply | None] = field(default_factory=list)
    matches: list[str | None] = field(default_factory=list)
    scores: list[float] | None = None
    beta: float | None = None
    proposal_tokens: int = 0
    scoring_tokens: int = 0

    @property
    def votes(self) -> Counter[str]:
        return Counter(filter(None, self.matches))


class Agent:
    """Keywords are the fields of `AgentSettings`."""

    def __init__(self, model: Model | str | Path, select: str | None = None, *, seed: int = 0, **settings: Any) -> None:
        """By default a diffusion model selects by `reverse`, and a causal one by `sample`."""
        if select is not None and select not in SELECTORS:
            raise unknown("selector", select, SELECTORS)
        AgentSettings.of(settings)  # before a long load
        self.model = model if isinstance(model, Model) else load_model(model)
        causal = self.model.network.traits.causal
        self.select, self._seeds = select or ("sample" if causal else "reverse"), Random(seed)
        if causal and self.select in ("forward", "reverse"):
            raise InputError(f"{select} scoring needs a diffusion model; use sample, one-pass, uniform or vote")
        defaults: dict[str, Any] = (CAUSAL_DEFAULTS if causal else {}) | self.model.agent_defaults
        defaults["beta"] = defaults.pop("betas", {}).get(self.select)
        self.settings = chosen = AgentSettings.of(defaults | settings)
        self.prompter = (Conversation if causal else Prompter)(self.model, chosen)
        self._listed: dict[int, tuple[str, ...]] = {}
        self.sampling = Sampling(
            max_new_tokens=chosen.reply_tokens,
            temperature=chosen.temperature,
            block=chosen.block,
            threshold=chosen.threshold,
            steps=chosen.passes,
            cache="none" if chosen.exact else chosen.cache,
        )

    def decide(
        self,
        goal: str,
        history: Iterable[Sequence[str]] = (),
        actions: Iterable[str] | None = None,
        *,
        opening: str = "",
        briefing: Briefing | None = None,
        seed: int | None = None,
    ) -> Decision:
        """Choose the next action.

        `history` holds (action, observation) or (action, observation, thought), oldest first. `actions` are the
        valid ones, if known. `opening` is the first observation. Without a `seed`, each call draws anew.
        """
        turns = list(history)
        if any(isinstance(turn, str) or len(turn) not in (2, 3) for turn in turns):
            raise InputError("each entry of history must be (action, observation) or (action, observation, thought)")
        if isinstance(actions, str):
            raise InputError("actions must be a list of strings, not one string")
        valid = () if actions is None else tuple(actions)
        if not all(
            isinstance(text, str) for text in (goal, opening, *valid, *(text for turn in turns for text in turn))
        ):
            raise InputError("the goal, the opening, and all actions and observations must be strings")
        # A causal model's earlier messages listed the valid actions of their time, which earlier calls gave.
        keys = list(accumulate(turns, lambda key, turn: hash((key, *turn[:2])), initial=hash((goal, opening))))
        past = tuple(
            Turn(turn[0], turn[1], "".join(turn[2:]), self._listed.get(key, ()))
            for turn, key in zip(turns, keys, strict=False)
        )
        self._listed[keys[-1]] = valid
        if len(self._listed) > _REMEMBERED:
            del self._listed[next(iter(self._listed))]
        situation = Situation(goal, opening, past, valid, briefing or Briefing())
        (decision,) = self.decide_all([situation], [self._seeds.getrandbits(63) if seed is None else seed])
        if decision.fault == "out of context":
            raise InputError("the goal and the history leave no room for a reply in the model's context; set turns")
        return decision

    @torch.inference_mode()
    def decide_all(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
        """Many decisions in one batch. Each depends on its own situation and seed alone."""
        started = perf_counter()
        drafts = [_Draft(situation, seed) for situation, seed in zip(situations, seeds, strict=True)]
        if self.select in ("sample", "one-pass"):
            self._propose(drafts, range(1))
            if self.select == "one-pass":
                # The first reply is nearly always valid. Otherwise the other attempts cost least as one batch.
                self._propose([draft for draft in drafts if not draft.votes], range(1, self.settings.proposals))
        else:
            self._propose(drafts, range(self.settings.proposals))
        if self.select in ("forward", "reverse"):
            self._score([draft for draft in drafts if len(draft.votes) > 1])
        seconds = (perf_counter() - started) / max(len(drafts), 1)
        return [self._choose(draft, seconds) for draft in drafts]

    def queries(self, situation: Situation, candidates: Sequence[str], seed: int) -> list[Query]:
        """What is scored: the goal for `reverse`, the action for `forward`. Spans of one length share their masks."""
        assert isinstance(self.prompter, Prompter)
        context, goal = self.prompter.prompt(situation, scoring=True)
        queries = []
        for action in candidates:
            tail, (start, end) = self.prompter.candidate(action)
            span = (len(context) + start, len(context) + end) if self.select == "forward" else goal
            masks = draw_masks(span[1] - span[0], self.settings.masks, derive_seed(seed, "masks"))
            queries.append(Query(context + tail, span, len(context), masks))
        return queries

    def _sample(self, situations: Sequence[Situation], seeds: Sequence[Sequence[int]]) -> list[Samples]:
        prompter = self.prompter
        if isinstance(prompter, Prompter):
            # A reply that is a bare action ends in a stop token at once.
            complete = prompter.is_complete if prompter.layout.action_label else None
            ids = [prompter.prompt(situation).ids for situation in situations]
            return sample(self.model.network, ids, seeds, self.sampling, complete)
        assert isinstance(self.model, CausalModel)
        # What is trained on, or measured as R3L measures it, never loses turns unasked.
        prompts = [prompter.prompt(situation, shorten=self.select != "sample") for situation in situations]
        fitting = [prompt for prompt in prompts if prompt]
        own = [each for each, prompt in zip(seeds, prompts, strict=True) if prompt]
        results = iter(self.model.engine.sample(fitting, own, self.settings.reply_tokens, self.settings.temperature))
        return [next(results) if prompt else Samples([], 0) for prompt in prompts]

    def _propose(self, drafts: Sequence[_Draft], attempts: range) -> None:
        prompter = self.prompter
        seeds = [[derive_seed(draft.seed, k) for k in attempts] for draft in drafts]
        for draft, samples in zip(drafts, self._sample([draft.situation for draft in drafts], seeds), strict=True):
            draft.sampled += samples.replies
            draft.log_probs += samples.log_probs
            draft.proposal_tokens += samples.tokens
            valid = () if self.select == "sample" else draft.situation.actions
            for ids in samples.replies:
                text = prompter.text(ids)
                reply = prompter.layout.read(text)
                draft.proposals.append(text)
                draft.replies.append(reply)
                draft.matches.append(match(reply.action, valid) if reply else None)
                if self.select == "one-pass" and draft.matches[-1]:
                    break

    def _score(self, drafts: Sequence[_Draft]) -> None:
        queries = [self.queries(draft.situation, list(draft.votes), draft.seed) for draft in drafts]
        scores = iter(score(self.model.network, [query for own in queries for query in own], self.settings.exact))
        for draft, own in zip(drafts, queries, strict=True):
            results = [next(scores) for _ in own]
            draft.scores = [result.phi for result in results]
            draft.scoring_tokens = sum(result.tokens for result in results)
            length = fmean(query.span[1] - query.span[0] for query in own)
            draft.beta = length if self.settings.beta is None else self.settings.beta

    def _choose(self, draft: _Draft, seconds: float) -> Decision:
        tally = draft.votes
        candidates, votes = list(tally), list(tally.values())
        probabilities = policy(self.select, votes, draft.scores, draft.beta or 0.0) if candidates else []
        if candidates:
            (action,) = Random(derive_seed(draft.seed, "choice")).choices(candidates, probabilities)
            chosen = draft.matches.index(action)
        else:  # nothing was near a valid action, so the environment gets the model's own words
            chosen = next((i for i, reply in enumerate(draft.replies) if reply), 0)
        reply = draft.replies[chosen] if draft.replies else None
        if not candidates:
            action = reply.action if reply else NO_ACTION
        fault: Fault | None = None
        if not draft.replies:
            fault = "out of context"
        elif reply is None:
            stopped = set(draft.sampled[chosen][-1:]) <= set(self.model.network.traits.stop_ids)
            fault = "bad format" if stopped else "cut off"
        as_sampled = draft.log_probs and (reply is None or reply.action == action)
        return Decision(
            action=action,
            thought=reply.thought if reply else "",
            proposals=draft.proposals,
            matches=draft.matches,
            candidates=candidates,
            votes=votes,
            scores=draft.scores,
            beta=draft.beta,
            probabilities=probabilities,
            cost=Cost(draft.proposal_tokens, draft.scoring_tokens, seconds),
            fault=fault,
            reply=tuple(draft.sampled[chosen]) if as_sampled else (),
            log_probs=tuple(draft.log_probs[chosen]) if as_sampled else (),
        )
