"""φ: how well a model restores a span of tokens, on average over random masks (Eq. 2 of Reflect Reverse).

The exact scorer makes one full pass for each mask. The default one makes a single full pass with the whole span
masked, keeps its keys and values, and for each mask computes only the span and the continuation again. That is an
approximation: the rest of the context never sees the span's unmasked tokens. For the same reason it cannot leak them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unstuck.errors import InputError
from unstuck.models.attention import Source
from unstuck.models.network import Network, Rows, pad

Masks = NDArray[np.bool_]  # [M, L]

MASKS = 32


@lru_cache(maxsize=64)  # a decision asks once for each candidate
def draw_masks(length: int, count: int, seed: int) -> Masks:
    """Masks whose sizes are uniform on 1..length and evenly spread, as in LLaDA's estimator.

    Candidates mostly differ in one or two tokens' probabilities, so chance in a token's weight is most of the noise.
    Each mask therefore prefers the tokens that have had the least weight so far. No token is favoured from the
    start, so each mask on its own is still uniform, and φ is unbiased.
    """
    rng = np.random.default_rng(seed)
    sizes = (rng.integers(length) + np.arange(count) * length) // count + 1
    masks, weights = np.zeros((count, length), dtype=bool), np.zeros(length)
    for mask, size, noise in zip(masks, sizes.tolist(), rng.random((count, length)), strict=True):
        mask[(weights * size + noise).argsort()[:size]] = True
        weights += mask / size
    return masks


@dataclass(frozen=True)
class Query:
    ids: Sequence[int]
    span: tuple[int, int]
    tail: int
    """Where the continuation starts."""
    masks: Masks


@dataclass(frozen=True)
class Score:
    phi: float
    tokens: int
    """Tokens that went through the network, padding aside."""


@dataclass(frozen=True)
class _Plan:
    """The rows that one query needs: one for each distinct mask."""

    ids: NDArray[np.int64]
    context: NDArray[np.int64]  # the span masked
    fresh: NDArray[np.int64]  # [n]: the positions that are computed for each mask
    masked: Masks  # [rows, n]
    weights: NDArray[np.float64]  # [rows]: of one masked token's log-probability in φ


def score(network: Network, queries: Sequence[Query], exact: bool = False) -> list[Score]:
    cached = network.shares and not exact
    plans = [_plan(network, query, cached) for query in queries]
    phi = network.squeeze.run("scoring", lambda: _score_all(network, plans, cached))
    if not np.isfinite(phi).all():
        raise FloatingPointError("the model's log-probabilities are not finite; its weights may be damaged")
    return [
        Score(value, plan.masked.size + cached * len(plan.ids)) for value, plan in zip(phi.tolist(), plans, strict=True)
    ]


def _plan(network: Network, query: Query, cached: bool) -> _Plan:
    network.check(query.ids)
    start, end = query.span
    if not 0 <= start < end <= len(query.ids):
        raise InputError(f"the span {query.span} is empty or lies outside the {len(query.ids)} tokens")
    if query.masks.shape[1:] != (end - start,) or not len(query.masks) or not query.masks.any(1).all():
        raise InputError(f"each mask must have the span's length, {end - start}, and hide at least one token")
    ids = np.array(query.ids)
    fresh = np.arange(len(ids))
    if cached:
        fresh = fresh[((fresh >= start - network.traits.shift) & (fresh < end)) | (fresh >= query.tail)]
    in_span = (fresh >= start) & (fresh < end)
    context = ids.copy()
    context[start:end] = network.traits.mask_id

    distinct = {mask.tobytes(): [i, 0] for i, mask in enumerate(query.masks)}
    for mask in query.masks:
        distinct[mask.tobytes()][1] += 1
    which, repeats = np.array(list(distinct.values())).T
    masked = np.zeros((len(which), len(fresh)), dtype=bool)
    masked[:, in_span] = query.masks[which]
    return _Plan(ids, context, fresh, masked, repeats / masked.sum(1) / len(query.masks))


def _score_all(network: Network, plans: Sequence[_Plan], cached: bool) -> NDArray[np.float64]:
    phi = np.zeros(len(plans))
    groups = [[i] for i in range(len(plans))]
    if cached:
        lengths = [len(plan.ids) for plan in plans]
        groups = list(network.batches([len(plan.ids) + plan.masked.size for plan in plans], lengths))
    for group in groups:
        phi[group] = _score_together(network, [plans[i] for i in group], cached)
    return phi


def _score_together(network: Network, plans: Sequence[_Plan], cached: bool) -> NDArray[np.float64]:
    device = network.device
    positions, valid = pad([plan.fresh.tolist() for plan in plans], device)  # [C, n]
    targets, _ = pad([plan.ids[plan.fresh].tolist() for plan in plans], device)
    n = positions.shape[1]
    owner = np.repeat(np.arange(len(plans)), [len(plan.masked) for plan in plans])
    masked = np.zeros((len(owner), n), dtype=bool)
    for i, plan in enumerate(plans):
        masked[owner == i, : len(plan.fresh)] = plan.masked
    weights = np.concatenate([plan.weights for plan in plans])

    cache = None
    if cached:
        cache = network.cache(Rows.of([plan.context.tolist() for plan in plans], device))
        for i, plan in enumerate(plans):
            cache.visible[i, torch.from_numpy(plan.fresh).to(device)] = False

    padded = not valid.all()
    sums: list[Tensor] = []
    most = max(network.squeeze.less(network.pass_tokens) // n, 1)
    for start in range(0, len(owner), most):
        own, hide = (torch.from_numpy(array[start : start + most]).to(device) for array in (owner, masked))
        rows = Rows(
            targets[own].masked_fill(hide, network.traits.mask_id), positions[own], valid[own] if padded else None
        )
        hidden = network.hidden(rows, [] if cache is None else [Source(cache, own)])
        row, column = hide.nonzero(as_tuple=True)
        table = torch.zeros(hide.shape, device=device)
        table[row, column] = network.log_probs(hidden[row, network.predictor(column)], targets[own[row], column])
        sums.append(table.sum(1))
    return np.bincount(owner, torch.cat(sums).cpu().numpy() * weights).astype(np.float64)
