"""How a decision is made. The defaults are the paper's; a model's folder may name others, and the user's win."""

from typing import Annotated, Any, Literal

from pydantic import Field

from unstuck.settings import Count, Settings

SELECTORS = ("sample", "one-pass", "uniform", "vote", "forward", "reverse")
Pivot = Literal["reflection", "evidence", "random", "start"]
CAUSAL_DEFAULTS = {"temperature": 0.4, "reply_tokens": 512, "turns": None}
"""R3L's, for evaluation."""


class AgentSettings(Settings):
    proposals: Annotated[int, Field(ge=1, le=4096)] = 20
    """K: the replies sampled for a decision."""
    temperature: Annotated[float, Field(ge=0)] = 0.9
    """0.4 for a causal model."""
    beta: Annotated[float, Field(ge=0)] | None = None
    """β of softmax(β·φ). By default the model's own, or else the scored span's length in tokens."""
    masks: Annotated[int, Field(ge=1, le=65536)] = 32
    """M: the masks behind each score."""
    exact: bool = False
    """Turn every approximation off: no cache in sampling, and a full pass for each mask."""
    cache: Literal["none", "prefix", "dual", "frozen"] = "frozen"
    """What the sampler reuses between passes."""
    reply_tokens: Count = 128
    """The longest reply; 512 for a causal model. For questions 512 or 4,096, up to a quarter of the context."""
    block: Count = 32
    """The tokens in a block of the reply."""
    threshold: Annotated[float, Field(ge=0)] = 0.9
    """The confidence at which a pass commits a token."""
    passes: Count | None = None
    """A fixed number of passes for a whole reply, in place of the threshold."""
    prompt: Literal["react", "compact"] = "react"
    turns: Count | None = 5
    """The most recent turns that the prompt shows. A causal model sees them all."""
    context: Count | None = None
    """The most tokens of prompt and reply together, if fewer than the model takes."""

    def context_within(self, most: int) -> int:
        return min(most, self.context or most)


def defaults_for(causal: bool, taught: dict[str, Any], questions: bool, context: int) -> dict[str, Any]:
    """What stands where the user says nothing. `taught` is what the model's folder names."""
    defaults: dict[str, Any] = dict(CAUSAL_DEFAULTS) if causal else {}
    if questions:  # the reply holds a whole solution, and the context must hold three
        defaults["reply_tokens"] = min(4096 if causal else 512, context // 4)
    return defaults | taught
