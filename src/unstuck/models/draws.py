"""Drawing tokens, with random numbers that depend on a sample's seed and place alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Samples:
    """For one prompt."""

    replies: list[list[int]]
    tokens: int
    """Tokens that went through the network, padding aside."""
    log_probs: list[list[float]] = field(default_factory=list)
    """Of each reply's tokens, at the sampling temperature. Only a causal model has them."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For new weights, which are drawn on the CPU. The caller's random state is kept, and no GPU's is touched."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def invert(weights: Tensor, row: Tensor, noise: NDArray[np.float64] | Tensor) -> Tensor:
    """Draw i is the token at which the share noise[i] of weights[row[i]] is passed."""
    if weights.device.type == "mps":  # which has no float64
        return invert(weights.cpu(), row.cpu(), noise).to(weights.device)
    vocabulary = weights.shape[1]
    # One running sum over all rows lets one search serve any number of draws from each.
    running = weights.flatten().cumsum(0, dtype=torch.float64)
    upper = running[vocabulary - 1 :: vocabulary]
    lower = torch.cat([upper.new_zeros(1), upper[:-1]])
    target = torch.lerp(lower[row], upper[row], torch.as_tensor(noise, device=weights.device))
    return (torch.searchsorted(running, target, right=True) - row * vocabulary).clamp(0, vocabulary - 1)


def uniform(seeds: NDArray[np.uint64], counters: NDArray[np.int64]) -> NDArray[np.float64]:
    """The counter-th number in [0, 1) of each seed's SplitMix64 stream."""

    def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    bits = mix(mix(seeds) + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))
    return (bits >> np.uint64(11)) * 2.0**-53
