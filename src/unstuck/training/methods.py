"""A method is an explorer, an advantage rule and a loss."""

from dataclasses import dataclass, replace
from typing import Literal

from unstuck.errors import unknown


@dataclass(frozen=True, kw_only=True)
class Method:
    explorer: Literal["bases", "reflect-retry", "reflect-restart", "critique"] = "bases"
    credit: bool = False
    """The turns before a pivot are trained in neither the base nor its retry."""

    normalize: bool = False
    """Divide advantages by the group's standard deviation."""
    positive: bool = False
    """Positive amplification."""
    penalize_length: bool = False

    loss: Literal["plain", "imitation", "token-ratio", "sequence-ratio"] = "plain"
    clip: tuple[float, float] = (0.2, 0.2)
    mean: Literal["token", "trajectory"] = "token"
    kl: float = 0.0
    tau: float = 0.0
    warmup: int = 0


_GRPO = Method(normalize=True, loss="token-ratio", kl=0.01)
METHODS = {
    "r3l": Method(explorer="reflect-retry", credit=True, positive=True),
    "grpo": _GRPO,
    "gspo": replace(_GRPO, loss="sequence-ratio", clip=(3e-4, 4e-4), mean="trajectory"),
    "dapo": replace(_GRPO, clip=(0.2, 0.28), penalize_length=True, warmup=20),
    "opmd": Method(tau=1.0),
    "raft": Method(loss="imitation"),
    "reflect-grpo": replace(_GRPO, explorer="reflect-restart"),
    "critique-grpo": replace(_GRPO, explorer="critique", kl=0.0),
    "grpo-amplified": replace(_GRPO, positive=True),
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
