"""What `unstuck sft` takes."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from unstuck.settings import Commas, Count, Name, World

Share = Annotated[float, Field(ge=0, le=1)]


class SftSettings(World):
    model: Name | None = None
    """The checkpoint to start from. Without one, a new model and tokenizer are trained from scratch."""
    out: Path | None = None
    """The run folder. The model ends up in its final/."""
    protocols: Annotated[tuple[str, ...], Commas, Field(min_length=1)] = ("agentboard", "native")
    """The expert plays under each of these."""
    steps: Count = 2000
    batch: Count = 32
    """Examples in a step."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate: by default 4e-3 for a model trained here from scratch, and 2e-5 for any other."""
    goal_share: Share = 0.35
    """The share of examples that mask the goal. Reverse scoring is learnt from these."""
    slips: Share = 0.15
    """How often a random valid action is played in place of the expert's."""
    decoys: Share = 0.3
    """The share of goal examples that pair a wrong action with an unrelated goal. 0 gives the plain objective."""
    width: Annotated[int, Field(ge=32, multiple_of=32)] = 128
    """Of a new model."""
    layers: Count = 5
    """Of a new model."""
    prompt: Literal["react", "compact"] | None = None
    """By default compact for a new model, and a checkpoint's own otherwise."""
    reply_tokens: Count | None = None
    """By default what the prompt's replies need."""
    seed: int = 0
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. By default, the best one present."""
