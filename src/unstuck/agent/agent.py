"""A decision: propose, match, score, choose."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from random import Random
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, Any

from unstuck.agent.decision import Cost, Decision, Fault
from unstuck.agent.opening import ModelLike, open_model
from unstuck.agent.selection import match, policy
from unstuck.agent.served import ServedSpeaker
from unstuck.agent.settings import SELECTORS, AgentSettings, defaults_for
from unstuck.agent.speaker import SPANS, Proposal, Question, Speaker
from unstuck.envs.base import NO_ACTION, Briefing, Situation, Turn
from unstuck.errors import InputError, unknown
from unstuck.models.server import Server
from unstuck.seeds import derive_seed
from unstuck.settings import Machine, Serving

if TYPE_CHECKING:
    from unstuck.models.model import Model

_REMEMBERED = 10_000
_SERVED_CONTEXT = 16_384  # assumed, for the default length of a reply


@dataclass
class _Draft:
    situation: Situation
    seed: int
    proposals: list[Proposal] = field(default_factory=list)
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

    def __init__(
        self,
        model: ModelLike,
        select: str | None = None,
        *,
        seed: int = 0,
        questions: bool = False,
        **settings: Any,
    ) -> None:
        """By default a diffusion model selects by `reverse`, and a causal one by `sample`.

        `questions` is the environment's: it makes the default reply long enough for a whole solution.
        """
        if select is not None and select not in SELECTORS:
            raise unknown("selector", select, SELECTORS)
        given = AgentSettings.of(settings)  # before a long load
        self.model = model = open_model(model, Machine(), Serving())
        if isinstance(model, Server):
            causal, defaults = True, defaults_for(True, {}, questions, _SERVED_CONTEXT)
        else:
            causal = model.network.traits.causal
            defaults = defaults_for(causal, model.agent_defaults, questions, given.context_within(model.context))
        self.select, self._seeds = select or ("sample" if causal else "reverse"), Random(seed)
        defaults["beta"] = defaults.pop("betas", {}).get(self.select)
        self.settings = AgentSettings.of(defaults | settings)
        self.speaker = _speaker(model, self.settings)
        if isinstance(model, Server) and self.select in SPANS:
            model.require_log_probs(f"{self.select} scoring")
        self._listed: dict[int, tuple[str, ...]] = {}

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
        if self.select in SPANS:
            self._score([draft for draft in drafts if len(draft.votes) > 1])
        seconds = (perf_counter() - started) / max(len(drafts), 1)
        return [self._choose(draft, seconds) for draft in drafts]

    def _propose(self, drafts: Sequence[_Draft], attempts: range) -> None:
        seeds = [[derive_seed(draft.seed, k) for k in attempts] for draft in drafts]
        # What is trained on, or measured as R3L measures it, never loses turns unasked.
        as_it_is = self.select == "sample"
        results = self.speaker.propose([draft.situation for draft in drafts], seeds, shorten=not as_it_is)
        for draft, (proposals, tokens) in zip(drafts, results, strict=True):
            draft.proposal_tokens += tokens
            valid = () if as_it_is else draft.situation.actions
            for proposal in proposals:
                draft.proposals.append(proposal)
                draft.matches.append(match(proposal.reply.action, valid) if proposal.reply else None)
                if self.select == "one-pass" and draft.matches[-1]:
                    break

    def _score(self, drafts: Sequence[_Draft]) -> None:
        questions = [Question(draft.situation, list(draft.votes), draft.seed) for draft in drafts]
        for draft, scores in zip(drafts, self.speaker.score(questions, SPANS[self.select]), strict=True):
            draft.scores, draft.scoring_tokens = scores.means, scores.tokens
            draft.beta = fmean(scores.lengths) if self.settings.beta is None else self.settings.beta

    def _choose(self, draft: _Draft, seconds: float) -> Decision:
        tally = draft.votes
        candidates, votes = list(tally), list(tally.values())
        probabilities = policy(self.select, votes, draft.scores, draft.beta or 0.0) if candidates else []
        if candidates:
            (action,) = Random(derive_seed(draft.seed, "choice")).choices(candidates, probabilities)
            chosen = draft.matches.index(action)
        else:  # nothing was near a valid action, so the environment gets the model's own words
            chosen = next((i for i, proposal in enumerate(draft.proposals) if proposal.reply), 0)
        proposal = draft.proposals[chosen] if draft.proposals else Proposal("", None, False)
        reply = proposal.reply
        if not candidates:
            action = reply.action if reply else NO_ACTION
        fault: Fault | None = None
        if reply is None:
            fault = "out of context" if not draft.proposals else "bad format" if proposal.finished else "cut off"
        as_sampled = reply is None or reply.action == action
        return Decision(
            action=action,
            thought=reply.thought if reply else "",
            proposals=[proposal.text for proposal in draft.proposals],
            matches=draft.matches,
            candidates=candidates,
            votes=votes,
            scores=draft.scores,
            beta=draft.beta,
            probabilities=probabilities,
            cost=Cost(draft.proposal_tokens, draft.scoring_tokens, seconds),
            fault=fault,
            reply=proposal.ids if as_sampled else (),
            log_probs=proposal.log_probs if as_sampled else (),
        )


def _speaker(model: "Model | Server", settings: AgentSettings) -> Speaker:
    if isinstance(model, Server):
        return ServedSpeaker(model, settings)

    from unstuck.agent.local import CausalSpeaker, DiffusionSpeaker
    from unstuck.models.causal import CausalModel

    return CausalSpeaker(model, settings) if isinstance(model, CausalModel) else DiffusionSpeaker(model, settings)
