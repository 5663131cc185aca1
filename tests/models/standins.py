"""The CUDA path on a CPU. Only the flash kernel and the graph capture are stood in for; the rest is the product's."""

from functools import cache
from itertools import pairwise

import torch

from unstuck.models import fused, graphs, selfcheck


def use_cuda_path(monkeypatch, dtypes=(torch.float32, torch.bfloat16)):
    """Returns a list that grows with each capture."""
    captures = []

    def capture(_, step):
        captures.append(step)
        result = step()  # a real capture also runs the step first, and every replay then fills one tensor
        return lambda: result.copy_(step())

    _register_kernels()
    monkeypatch.setattr(fused, "serves", lambda _, dtype: dtype in dtypes)
    monkeypatch.setattr(fused, "compiled", lambda function: function)
    monkeypatch.setattr(graphs.Graphs, "capture", capture)
    monkeypatch.setattr(selfcheck, "verify", cache(selfcheck.verify.__wrapped__))
    return captures


@cache
def _register_kernels():
    """Under torch's own operators, so that their signatures and their derivative are the real ones."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library


def _sequences(query, key, value, query_starts, key_starts, longest_query, longest_key, causal, scale, used=None):
    """Each one's slices, and its scores [heads, queries, keys]. It refuses what the real kernel cannot take."""
    assert query.dtype == key.dtype == value.dtype
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert all(own.dtype == torch.int32 for own in (query_starts, key_starts, used) if own is not None)
    assert query_starts[-1] == len(query)
    assert key_starts[-1] <= len(key)
    spans = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    for i, ((a, b), (c, end)) in enumerate(spans):
        d = end if used is None else c + int(used[i])
        assert d <= end
        assert 0 < b - a <= longest_query
        assert d - c <= longest_key
        scores = _heads(query[a:b], query) @ _heads(key[c:d], query).mT * scale
        hidden = torch.ones(b - a, d - c, dtype=torch.bool).triu(d - c - (b - a) + 1) & causal
        yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -torch.inf)


def _heads(packed, query):
    return packed.float().repeat_interleave(query.shape[1] // packed.shape[1], 1).transpose(0, 1)


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, *layout, scale, seqused_k=None):
    *layout, _dropout, causal, _debug = layout
    out, lse = torch.zeros_like(query), torch.full((query.shape[1], len(query)), torch.inf)
    for rows, columns, scores in _sequences(query, key, value, *layout, causal, scale, seqused_k):
        if scores.numel():
            weights = scores.softmax(-1).to(query.dtype).float()  # the real kernel rounds them too
            out[rows], lse[:, rows] = (weights @ _heads(value[columns], query)).transpose(0, 1), scores.logsumexp(-1)
    return out, lse, torch.empty(2), torch.empty(()), torch.empty(0)


@torch.autocast("cpu", enabled=False)
def _backward(gradient, query, key, value, _out, _lse, *layout, scale):
    *layout, _dropout, causal, _state, _unused = layout
    found = [torch.zeros_like(part) for part in (query, key, value)]
    for rows, columns, scores in _sequences(query, key, value, *layout, causal, scale):
        q, k, v, g = (_heads(part, query) for part in (query[rows], key[columns], value[columns], gradient[rows]))
        weights, along = scores.softmax(-1), g @ v.mT
        back = (weights * (along - (weights * along).sum(-1, keepdim=True))).to(query.dtype).float() * scale
        for total, own, part in zip(
            found, (rows, columns, columns), (back @ k, back.mT @ q, weights.mT @ g), strict=True
        ):
            total[own] = part.unflatten(0, (total.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(found)
