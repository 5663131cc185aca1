"""The one attention function, through which stock transformers classes share context.

A pass has N rows of n fresh tokens. Each token sees its own row and any number of `Source`s: keys and values kept
from earlier passes. Many rows can read one cached row without copying it: their queries are laid side by side and
attend to it together, and the parts are then merged by their log-sum-exp, which is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from unstuck.models.fused import Reading

IMPLEMENTATION = "unstuck"
_BAND = 256  # queries that share one slice of keys, under a sliding window or a causal mask
# Multiplications. A CPU compiles a bfloat16 kernel for each new shape, which takes longer than fewer do in float32.
_WORTH_A_KERNEL = 2**25


@dataclass(frozen=True)
class Cache:
    positions: Tensor  # [C, T]
    visible: Tensor  # [C, T]
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # rotated keys, values: [C, kv heads, T, d]

    def hiding(self, start: Tensor, end: Tensor) -> Self:
        """Without positions start[c] <= p < end[c], which the next pass computes afresh."""
        inside = (self.positions >= start[:, None]) & (self.positions < end[:, None])
        return replace(self, visible=self.visible & ~inside)


class Source:
    """A cache, and which of its rows each row of a pass reads."""

    def __init__(self, cache: Cache, owner: Tensor) -> None:
        self.cache, self.owner = cache, owner
        self.used, self.group, counts = owner.unique(return_inverse=True, return_counts=True)
        self.width = int(counts.max())
        # Row i of the pass is the slot[i]-th reader of cache row used[group[i]].
        self.slot = torch.empty_like(owner)
        order = self.group.argsort(stable=True)
        self.slot[order] = (
            torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[self.group[order]]
        )
        self._plans: dict[int | None, tuple[slice, Tensor]] = {}

    def attend(
        self, layer: int, query: Tensor, positions: Tensor, window: int | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        if window not in self._plans:
            self._plans[window] = self._plan(positions, window, self.cache.layers[layer][1].dtype)
        columns, bias = self._plans[window]
        key, value = (self._rows(part[:, :, columns]) for part in self.cache.layers[layer])
        n = query.shape[2]
        together = self._side_by_side(query).transpose(1, 2).flatten(2, 3)  # [C, heads, width * n, d]
        out, lse = attend_with_lse(together, key, value, bias, scale)
        mine = (self.group, slice(None), self.slot)
        return out.unflatten(2, (self.width, n))[mine], lse.unflatten(2, (self.width, n))[mine]

    def _plan(self, positions: Tensor, window: int | None, dtype: torch.dtype) -> tuple[slice, Tensor]:
        """The columns that some query sees, and the mask over them."""
        sees = self._rows(self.cache.visible)[:, None]
        if window is not None:
            readers = self._side_by_side(positions + 1).flatten(1) - 1  # -1 in slots that no row fills
            sees = sees & _within(readers, self._rows(self.cache.positions), window) & (readers >= 0)[..., None]
        seen = sees.flatten(0, 1).any(0).nonzero()
        columns = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(0, 1)
        return columns, _bias(sees[..., columns], dtype)

    def _rows(self, cached: Tensor) -> Tensor:
        return cached if len(self.used) == len(cached) else cached[self.used]

    def _side_by_side(self, rows: Tensor) -> Tensor:
        table = rows.new_zeros(len(self.used), self.width, *rows.shape[1:])
        table[self.group, self.slot] = rows
        return table


class Recorded(Exception):
    """Ends a pass that was made only for its cache, before the last layer's attention and MLP."""


@dataclass
class View:
    """What the tokens of one pass may see."""

    positions: Tensor  # [N, n], consecutive within a row unless there are sources
    valid: Tensor | None  # [N, n]; None where no row is padded
    sources: Sequence[Source] = ()
    record: Cache | None = None
    stop_at_layer: int | None = None
    fused: bool = False
    """Whether layers without a sliding window take the CUDA path."""

    @cached_property
    def readings(self) -> list[Reading]:
        """Of the rows themselves, then of each source."""
        rows, n = self.positions.shape
        valid = torch.ones_like(self.positions, dtype=torch.bool) if self.valid is None else self.valid
        own = Reading(valid, torch.arange(rows, device=valid.device), n)
        return [own, *(Reading(source.cache.visible, source.owner, n) for source in self.sources)]


Arrangement = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""In place of a view: the caller's own attention, from a layer's number, queries, keys, values and scale."""


def attention(
    module: nn.Module,
    query: Tensor,  # [N, heads, n, d]
    key: Tensor,  # [N, kv heads, n, d]
    value: Tensor,
    attention_mask: None,
    *,
    view: View | Arrangement,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = module.layer_idx
    assert isinstance(layer, int)
    if not isinstance(view, View):
        return view(layer, query, key, value, scaling).transpose(1, 2), None
    if view.record is not None:
        # A slice of a fused projection would keep the queries alive too.
        view.record.layers[layer] = (key.contiguous(), value.contiguous())
        if layer == view.stop_at_layer:
            raise Recorded
    if view.fused and sliding_window is None:
        tables = [(key, value), *(source.cache.layers[layer] for source in view.sources)]
        parts = [own.attend(query, *table, scaling) for own, table in zip(view.readings, tables, strict=True)]
    elif view.sources:
        sees = _own_mask(view, sliding_window, slice(None), slice(None))
        parts = [attend_with_lse(query, key, value, None if sees is None else _bias(sees, value.dtype), scaling)]
        parts += [source.attend(layer, query, view.positions, sliding_window, scaling) for source in view.sources]
    else:
        return _attend_within_rows(query, key, value, view, sliding_window, scaling).transpose(1, 2), None

    out, lse = parts[0]
    for other, other_lse in parts[1:]:
        out = torch.lerp(out, other, torch.sigmoid(other_lse - lse)[..., None].to(out.dtype))
        lse = torch.logaddexp(lse, other_lse)
    return out.transpose(1, 2), None


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, few: bool = False) -> Tensor:
    """`few` says that there are only a few queries to a key head."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves rotated tensors in float32
    narrow = query.is_cpu and value.dtype == torch.bfloat16 and not few
    if narrow and query.numel() * key.shape[2] < _WORTH_A_KERNEL:
        with torch.autocast("cpu", enabled=False):
            bias = None if bias is None else bias.float()
            return attend(query.float(), key.float(), value.float(), bias, scale).to(value.dtype)
    if not (query.is_cpu and (few or (narrow and query.requires_grad))):
        return scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)
    # With few queries, or backward in bfloat16, the CPU's fused kernel is two to four times slower than products.
    shape, query = query.shape, query if scale == 1 else query * scale
    scores = (query.reshape(shape[0], key.shape[1], -1, shape[3]) @ key.mT).view(*shape[:3], -1)
    weights = (scores if bias is None else scores + bias).softmax(-1)
    return (weights.view(shape[0], key.shape[1], -1, key.shape[2]) @ value).view(shape)


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The queries are those of the last keys' tokens."""
    count, total = query.shape[2], key.shape[2]
    if query.is_cuda:
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        return attend(query, key, value, causal_lower_right(count, total), scale)
    triangle = _triangle(max(1 << total.bit_length(), _BAND), value.dtype, value.device)
    # In bands, so that no mask is large and most of the hidden half is never computed.
    parts, end = [], total - count
    for band in query.chunk(-(-count // _BAND), 2) if count > _BAND else [query]:
        end += band.shape[2]
        seen = (key[:, :, :end], value[:, :, :end]) if end < total else (key, value)
        own = partial(attend, bias=triangle[-band.shape[2] :, -end:], scale=scale)
        # Plain products would keep their weights, a third of all that a layer keeps.
        if band.requires_grad and value.dtype == torch.bfloat16 and band.numel() * end >= _WORTH_A_KERNEL:
            own = partial(checkpoint, own, use_reentrant=False, preserve_rng_state=False)
        parts.append(own(band, *seen))
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _triangle(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A causal bias whose every lower right corner is one too."""
    return torch.full((_BAND, width), -torch.inf, dtype=dtype, device=device).triu(width - _BAND + 1)


def attend_with_lse(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention, and the log-sum-exp of each query's scores: [N, heads, n, d] and [N, heads, n]."""
    query, key = query.to(value.dtype), key.to(value.dtype)
    # Query heads that share a key head become more queries of it, so keys are never repeated.
    groups = query.shape[1] // key.shape[1]
    shape = query.shape
    query = query.reshape(shape[0], key.shape[1], -1, shape[3])
    if bias is not None and bias.shape[2] > 1:
        bias = bias.repeat(1, 1, groups, 1) if groups > 1 else bias
    kernel = _cpu_kernel if query.device.type == "cpu" else portable_kernel
    out, lse = kernel(query, key, value, bias, scale)
    return out.reshape(shape), lse.reshape(shape[:3])


def portable_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    scores = ((query * scale) @ key.mT).float()
    if bias is not None:
        scores += bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def _cpu_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    # The kernel behind scaled_dot_product_attention, which does not pass the log-sum-exp on.
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=bias, scale=scale
    )
    return out, lse


def _attend_within_rows(
    query: Tensor, key: Tensor, value: Tensor, view: View, window: int | None, scale: float
) -> Tensor:
    def part(rows: slice, columns: slice) -> Tensor:
        sees = _own_mask(view, window, rows, columns)
        bias = None if sees is None else _bias(sees, value.dtype)
        return attend(query[:, :, rows], key[:, :, columns], value[:, :, columns], bias, scale)

    if window is None:
        return part(slice(None), slice(None))
    starts = range(0, query.shape[2], _BAND)
    return torch.cat([part(slice(i, i + _BAND), slice(max(0, i - window), i + _BAND + window)) for i in starts], dim=2)


def _own_mask(view: View, window: int | None, rows: slice, columns: slice) -> Tensor | None:
    sees = None if view.valid is None else view.valid[:, None, columns]
    if window is None:
        return sees
    near = _within(view.positions[:, rows], view.positions[:, columns], window)
    return near if sees is None else near & sees


def _within(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    return (queries[:, :, None] - keys[:, None, :]).abs() < window


def _bias(sees: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, 1, queries or 1, keys]. Finite, so that a query that sees nothing in one part gives it weight 0, not NaN."""
    return torch.zeros(sees.shape, dtype=dtype, device=sees.device).masked_fill_(~sees, -1e30)[:, None]


AttentionInterface.register(IMPLEMENTATION, attention)
