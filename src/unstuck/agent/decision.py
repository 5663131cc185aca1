"""The record of one choice."""

from dataclasses import dataclass, field
from typing import Literal

Fault = Literal["bad format", "cut off", "out of context"]


@dataclass(frozen=True)
class Cost:
    proposal_tokens: int = 0
    """Tokens that went through the model for sampling. Decisions with equal prompts share them."""
    scoring_tokens: int = 0
    seconds: float = 0.0
    """An equal share of the time that its batch of decisions took."""


@dataclass(frozen=True)
class Decision:
    action: str
    thought: str = ""
    proposals: list[str] = field(default_factory=list)
    """The model's replies, as written."""
    matches: list[str | None] = field(default_factory=list)
    """For each proposal, the candidate that it became."""
    candidates: list[str] = field(default_factory=list)
    votes: list[int] = field(default_factory=list)
    scores: list[float] | None = None
    """φ or ψ of each candidate. None where the selector uses no score, or only one candidate was left."""
    beta: float | None = None
    probabilities: list[float] = field(default_factory=list)
    cost: Cost = Cost()
    fault: Fault | None = None
    """Why no reply gave an action."""
    reply: tuple[int, ...] = ()
    """The tokens that were sampled, unless matching changed their action."""
    log_probs: tuple[float, ...] = ()
