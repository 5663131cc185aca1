"""The kernels of the CUDA path: variable-length flash attention, and compiled elementwise steps.

Sequences lie end to end in one tensor, and offsets say where each begins. So there is no mask and no padding, and
one call serves a whole ragged batch.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

PLAIN = "UNSTUCK_PLAIN"


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Flash attention has no float32, and needs an Ampere GPU or a later one."""
    if device.type != "cuda" or dtype != torch.bfloat16 or os.environ.get(PLAIN, "0") not in ("", "0"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def fuse(function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    """On the CUDA path, `function` compiled: once in a process, for all shapes and all models."""
    return compiled(function) if serves(device, dtype) else function


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


class Spans(NamedTuple):
    """Where the sequences of a packed tensor lie."""

    starts: Tensor  # int32 [sequences + 1]
    longest: int  # or any bound above it
    used: Tensor | None = None  # int32 [sequences]: the keys that are filled so far, in decoding

    @classmethod
    def of(cls, lengths: ArrayLike, device: torch.device) -> Self:
        starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
        # Told of one query a sequence, the kernel takes its route for decoding, which lays heads out another way.
        return cls(torch.from_numpy(starts).to(device), max(int(np.max(lengths)), 2))


def flash(
    query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """[queries, heads, d] and [keys, kv heads, d], to the output and its log-sum-exp [heads, queries].

    Under `causal`, a sequence's queries are those of its last keys. Only the output has a gradient.
    """
    # The kernel behind torch.nn.attention.varlen, whose own arguments vary between torch's versions.
    out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
        query.to(value.dtype).contiguous(),  # autocast leaves rotated tensors in float32
        key.to(value.dtype),
        value,
        queries.starts,
        keys.starts,
        queries.longest,
        keys.longest,
        0.0,
        causal,
        False,
        scale=scale,
        seqused_k=keys.used,
    )
    return out, lse


class Reading:
    """The n tokens of each row i of a pass read the visible keys of row owner[i] of a table [C, kv heads, T, d]."""

    def __init__(self, visible: Tensor, owner: Tensor, n: int) -> None:
        used, group, readers = owner.unique(return_inverse=True, return_counts=True)
        self.order = group.argsort(stable=True)  # the readers of one row of keys are one sequence of queries
        self.back = self.order.argsort()
        visible = visible[used]
        row, self.columns = visible.nonzero(as_tuple=True)
        self.rows, counts = used[row], visible.sum(1)
        self.queries, self.keys = (Spans.of(own.tolist(), owner.device) for own in (readers * n, counts))
        self.blind = (counts == 0)[group, None, None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """[N, heads, n, d] to the same, and the log-sum-exp [N, heads, n]."""
        if len(self.rows) == 0:
            return value.new_zeros(query.shape), torch.full(query.shape[:3], -torch.inf, device=query.device)
        together = query.transpose(1, 2).index_select(0, self.order)
        key, value = (part.transpose(1, 2)[self.rows, self.columns].contiguous() for part in (key, value))
        out, lse = flash(together.flatten(0, 1), key, value, self.queries, self.keys, False, scale)
        out, lse = (part.unflatten(0, together.shape[:2]).index_select(0, self.back) for part in (out, lse.T))
        # For a sequence without keys, the kernel gives an output of 0 and a log-sum-exp of +inf.
        return out.transpose(1, 2), lse.transpose(1, 2).masked_fill(self.blind, -torch.inf)
