"""What `unstuck eval` takes."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from unstuck.agent.settings import AgentSettings, Pivot
from unstuck.settings import Commas, Count, Launched, Machine, Name, Serving, Word, World

EXPERT = "expert"


class EvalSettings(Launched, Serving, Machine, AgentSettings, World):
    model: Name = "starter-diffusion"
    """A hub id, a folder, starter-diffusion, starter-causal, or an OpenAI-compatible server's address."""
    select: Annotated[tuple[Word, ...], Commas] = ()
    """Any of sample, one-pass, uniform, vote, forward and reverse, or expert for the scripted player. By default
    reverse for a diffusion model, and sample for a causal one or under the r3l protocol."""
    seeds: Annotated[tuple[int, ...], Commas, Field(min_length=1)] = (12, 22, 32)
    """Every task is played once with each."""
    limit: Count | None = None
    """Play only the split's first tasks."""
    out: Path | None = None
    """The run folder. Repeating a command with the same one resumes it."""
    protocol: Word | None = None
    """agentboard, r3l, or native for the simulator's own text. By default agentboard where there is one, or native."""
    labels: Path | None = None
    """AgentBoard's subgoal labels, for the progress rate."""
    max_steps: Count | None = None
    """An episode's step budget: by default the protocol's, or 30 where it has none."""
    attempts: Annotated[int, Field(ge=1, le=100)] = 1
    """Go back into a failed episode and try again, up to this many attempts in all. Later ones are reported apart."""
    pivot: Pivot | None = None
    """Where such an attempt starts. By default reflection for a causal model, evidence for a diffusion one, and start
    for a served one."""
    batch: Count | None = None
    """Episodes in play at once: by default 256 for a small model, 32 for a large one, or twice the concurrency."""
