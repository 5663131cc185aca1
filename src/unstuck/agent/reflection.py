"""An agent's review of its own episode: R3L's reflection, or a critique in free text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError, model_validator

from unstuck.agent.conversation import Conversation
from unstuck.agent.episodes import Episode
from unstuck.envs.base import Guidance
from unstuck.errors import InputError
from unstuck.models.causal import CausalModel
from unstuck.seeds import derive_seed

Outcome = Literal["success", "success_but_inefficient", "failure"]

# Each text gets a third of the tokens that the rest leaves, so a reflection always closes within its limit.
_GRAMMAR = r"""
start: "{{\"trajectory_summary\": \"" text "\", \"root_cause_analysis\": " cause verdict "}}"
cause: "null" | "\"" text "\""
verdict: ", \"trajectory_outcome\": \"" ({verdicts})
success: "success\", \"improvement_suggestion\": null, \"retry_from_step\": null"
retry: ({outcomes}) "\", \"improvement_suggestion\": \"" text "\", \"retry_from_step\": " ({pivots})
text[max_tokens={tokens}]: /[^"\\\x00-\x1f]+/
"""


class Reflection(BaseModel):
    """The paper's schema."""

    trajectory_summary: str
    root_cause_analysis: str | None
    trajectory_outcome: Outcome
    improvement_suggestion: str | None = None
    retry_from_step: int | None = None

    @model_validator(mode="after")
    def _can_be_acted_on(self) -> Self:
        if self.asks_for_retry and (self.improvement_suggestion is None or self.retry_from_step is None):
            raise ValueError("a retry needs a suggestion and a pivot")
        return self

    @property
    def asks_for_retry(self) -> bool:
        return self.trajectory_outcome != "success"

    def guidance(self, pivot: int) -> Guidance:
        return Guidance(pivot, self.model_dump_json(indent=2), self.improvement_suggestion or "")

    def write(self) -> str:
        return json.dumps(self.model_dump(), ensure_ascii=False)


def read_reflection(text: str, turns: int) -> Reflection | None:
    """None if it is invalid. A pivot outside the episode is refused, never clamped."""
    try:
        reflection = Reflection.model_validate_json(text[text.find("{") : text.rfind("}") + 1])
    except ValidationError:
        return None
    return reflection if not reflection.asks_for_retry or reflection.retry_from_step in range(turns) else None


@dataclass(frozen=True)
class Review:
    prompt: Sequence[int] = ()
    """Empty where no request fitted the context."""
    reply: Sequence[int] = ()
    text: str = ""
    reflection: Reflection | None = None
    tokens: int = 0
    """Tokens that went through the model."""


class Reviewer:
    def __init__(
        self, model: CausalModel, conversation: Conversation, limit: int | None, temperature: float, fresh: bool
    ) -> None:
        self.model, self.conversation = model, conversation
        limit = limit or min(4096, conversation.context // 5)
        self.limit, self.temperature, self.fresh = limit, temperature, fresh
        longest = Reflection(
            trajectory_summary="",
            root_cause_analysis="",
            trajectory_outcome="success_but_inefficient",
            improvement_suggestion="",
            retry_from_step=999,
        )
        frame = len(conversation.chat.encode(longest.write())) + 8  # its pieces may merge less when written apart
        self._text_tokens = (limit - frame) // 3
        if self._text_tokens < 1 or limit >= conversation.context:
            raise InputError(
                f"reflection_tokens must lie between {frame + 3} and the context, {conversation.context:,}"
            )
        stops = list(model.network.traits.stop_ids)
        self._tokenizer: LLTokenizer = from_tokenizer(conversation.chat.tokenizer, model.network.vocabulary, stops)
        self._matcher = lru_cache(maxsize=256)(self._compile)

    def reflect(self, episodes: Sequence[Episode], must_fail: bool = False) -> list[Review]:
        """With `must_fail`, the verdict is not the model's to give."""
        guides = [_Grammar(self._matcher(len(episode.decisions), must_fail).deep_copy()) for episode in episodes]
        return self._review(episodes, guides)

    def criticise(self, episodes: Sequence[Episode]) -> list[Review]:
        return self._review(episodes, None)

    def _review(self, episodes: Sequence[Episode], guides: Sequence["_Grammar"] | None) -> list[Review]:
        prompts = {
            i: prompt
            for i, episode in enumerate(episodes)
            if (
                prompt := self.conversation.request(
                    episode.last_situation(), episode.closing(), self.limit, fresh=self.fresh, critique=guides is None
                )
            )
        }
        seeds = [[derive_seed(episodes[i].seed, episodes[i].task.id, "review")] for i in prompts]
        chosen = None if guides is None else [guides[i] for i in prompts]
        samples = self.model.engine.sample(list(prompts.values()), seeds, self.limit, self.temperature, chosen)
        reviews = [Review()] * len(episodes)
        for (i, prompt), sample in zip(prompts.items(), samples, strict=True):
            text = self.conversation.chat.decode(sample.replies[0])
            reflection = None if guides is None else read_reflection(text, len(episodes[i].decisions))
            reviews[i] = Review(prompt, sample.replies[0], text, reflection, sample.tokens)
        return reviews

    def _compile(self, turns: int, must_fail: bool) -> LLMatcher:
        grammar = _GRAMMAR.format(
            verdicts="retry" if must_fail else "success | retry",
            outcomes='"failure"' if must_fail else '"success_but_inefficient" | "failure"',
            pivots=" | ".join(f'"{turn}"' for turn in range(turns)),
            tokens=self._text_tokens,
        )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher


class _Grammar:
    """Once the object has closed, only a stop token is allowed."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
