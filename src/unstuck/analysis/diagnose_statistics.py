"""σ, the flip rate and the plot's bands, from the diagnostic's scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unstuck.runs.folder import Record

Table = NDArray[np.float64]
"""[states, goals, 2]: goal 0 is the true one, and action 0 the repeated one."""

_RESAMPLES = 2000


def statistics(scores: Table, episodes: Sequence[int]) -> Record:
    """Intervals are 95%, from resampling whole episodes, since an episode's states are alike."""
    margins = scores[..., 1] - scores[..., 0]
    spread = margins[:, 1:].std(1)
    flips = ((margins[:, 1:] > 0) != (margins[:, :1] > 0)).mean(1)

    _, owner = np.unique(episodes, return_inverse=True)
    count = owner.max() + 1
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)[:, owner]
    weights = weights / weights.sum(1, keepdims=True)

    def interval(values: Table) -> Table:
        return np.asarray(np.quantile(np.tensordot(weights, values, 1), [0.025, 0.975], axis=0))

    # A band is the doubt about an action's change from its own score under the true goal.
    means = (scores - scores[:, :1, :1]).mean(0)
    low, high = means[0] + interval(scores - scores[:, :1])
    return {
        "sigma": float(spread.mean()),
        "sigma_interval": interval(spread).tolist(),
        "flip_rate": float(flips.mean()),
        "flip_rate_interval": interval(flips).tolist(),
    } | {
        action: {"mean": means[:, i].tolist(), "low": low[:, i].tolist(), "high": high[:, i].tolist()}
        for i, action in enumerate(("repeated", "alternative"))
    }
