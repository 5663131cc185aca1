"""From a group's rewards to its advantages."""

from collections.abc import Sequence
from math import isfinite
from statistics import mean, stdev

from unstuck.errors import InputError
from unstuck.training.methods import Method, method_named


def advantages(
    rewards: Sequence[float], method: str | Method = "r3l", *, alpha: float = 3.0, top: float | None = None
) -> list[float]:
    """One for each trajectory of a group.

    Amplification multiplies those above the mean by `alpha`, and gives a success (a reward of 1 or more) `top`. That
    is `alpha` by default, which keeps the order of the rewards; the authors' code has 1.
    """
    rule = method_named(method) if isinstance(method, str) else method
    values = [float(reward) for reward in rewards]
    if not all(map(isfinite, values)):
        raise InputError(f"rewards must be finite numbers, not {values}")
    if rule.loss == "imitation":
        return [float(reward >= 1) for reward in values]
    # `statistics` works in exact fractions, so equal rewards give exactly 0.
    centre, spread = (mean(values), stdev(values) + 1e-6) if len(values) > 1 else (0.0, 1.0)
    scores = [(reward - centre) / (spread if rule.normalize else 1.0) for reward in values]
    if not rule.positive:
        return scores
    top = alpha if top is None else top
    return [top if r >= 1 else alpha * s if s >= 0 else s for r, s in zip(values, scores, strict=True)]


def length_penalty(lengths: Sequence[int], limit: int, free: int) -> float:
    """DAPO's, for an episode's longest reply: 0 up to `free` tokens, and -1 at the limit."""
    excess = max(lengths, default=0) - free
    return -min(excess / (limit - free), 1.0) if excess > 0 and limit > free else 0.0
