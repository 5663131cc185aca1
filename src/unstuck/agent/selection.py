"""From proposals to one action: matching, and each selector's probabilities."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache

import numpy as np

MIN_SIMILARITY = 0.5


@lru_cache(maxsize=4096)
def match(action: str, valid: tuple[str, ...]) -> str | None:
    """The most similar valid action, if it is similar enough; the first wins a tie. With no list, anything goes."""
    if not valid or action in valid:
        return action
    best, best_ratio = None, MIN_SIMILARITY
    for other in valid:
        matcher = SequenceMatcher(None, action, other)
        # The two quick ratios are upper bounds.
        if matcher.real_quick_ratio() > best_ratio and matcher.quick_ratio() > best_ratio:
            ratio = matcher.ratio()
            if ratio > best_ratio:
                best, best_ratio = other, ratio
    return best


def policy(select: str, votes: Sequence[int], scores: Sequence[float] | None, beta: float) -> list[float]:
    """The probability of each distinct candidate. They come in the order in which they were first proposed."""
    if scores is not None:
        weights = np.exp(beta * (np.array(scores) - max(scores)))
    elif select == "vote":
        weights = np.arange(len(votes)) == np.argmax(votes)
    else:
        weights = np.ones(len(votes))
    return [float(weight) for weight in weights / weights.sum()]
