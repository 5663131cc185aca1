"""The tree update: sequences that share prefixes, with each distinct prefix computed forward and backward once.

Sorted, the sequences are a depth-first walk of their prefix tree: each adds one run of tokens to what it shares with
the one before. The walk is cut into passes. A pass reads the keys of the path above it as detached leaves, which
collect gradient, and goes backward as soon as the walk has left it for good. So memory holds one path, not the
tree, and the gradient is the same wherever the cuts fall. Passes far down a path that is itself too long for memory
keep only their keys, and go forward a second time.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unstuck.models import fused
from unstuck.models.attention import attend_causally
from unstuck.models.network import Network
from unstuck.models.prefixes import common_length

_READS = 16  # keys that the CUDA path lays out in a pass, for each token that the pass may have

Loss = Callable[[Tensor, Tensor], Tensor]
"""The numbers of some trained tokens, counted through all branches, and their log-probabilities, to their loss."""


class Branch(NamedTuple):
    """A reply, which is trained, under the context in which it stands."""

    context: Sequence[int]
    reply: Sequence[int]
    temperature: float = 1.0

    @property
    def scale(self) -> float:
        """How many tokens each trained one stands for."""
        return 1.0


class _Run(NamedTuple):
    depth: int  # the position of its first token
    start: int  # in the walk
    length: int


@dataclass
class _Pass:
    runs: list[_Run]
    above: list[tuple[Tensor, int]]
    """The `leaf` of each pass on the path above, and how many of its tokens are on that path."""
    outputs: list[Tensor] = field(default_factory=list)
    gradient: Tensor | None = None
    leaf: Tensor | None = None  # [layers, 2, kv heads, tokens, d]: the path at the pass's end, from `depth` on

    @property
    def depth(self) -> int:
        return self.runs[0].depth

    @property
    def size(self) -> int:
        return sum(run.length for run in self.runs)


class Tree:
    def __init__(self, network: Network, branches: Sequence[Branch], dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the arithmetic; weights and gradients keep their own."""
        self.network, self.dtype = network, dtype
        # The last token predicts nothing.
        keys = [np.array([*branch.context, *branch.reply[:-1]], dtype=np.int64).tobytes() for branch in branches]
        predictors, walk = [np.arange(0)] * len(keys), []
        self._runs: list[_Run] = []
        self._forks: set[int] = set()
        self.tokens, path, previous = 0, np.arange(0), b""
        for i in sorted(range(len(keys)), key=keys.__getitem__):
            shared = common_length(previous, keys[i])
            if not network.shares and shared < len(path):
                shared = 0
            walk.append(np.frombuffer(keys[i], np.int64)[shared:])
            if shared and shared == len(path):
                self._runs[-1] = self._runs[-1]._replace(length=self._runs[-1].length + len(walk[-1]))
            else:
                self._runs.append(_Run(shared, self.tokens, len(walk[-1])))
                self._forks.update((path[:shared][-1:] + 1).tolist())
            path = np.concatenate([path[:shared], np.arange(self.tokens, self.tokens + len(walk[-1]))])
            predictors[i], previous = path[len(branches[i].context) - 1 :].copy(), keys[i]
            self.tokens += len(walk[-1])

        device = network.device
        self._ids = torch.from_numpy(np.concatenate(walk)).to(device)
        self._targets = torch.tensor([token for branch in branches for token in branch.reply], device=device)
        self._temperatures = torch.tensor([b.temperature for b in branches for _ in b.reply], device=device)
        self._order = np.concatenate(predictors).argsort(kind="stable")
        self._predictors = np.concatenate(predictors)[self._order]

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        """Of every reply's tokens, in the order of the branches."""
        return self.backward(None)

    def backward(self, loss: Loss | None) -> Tensor:
        """Add the gradient of the summed loss to the weights', and return the log-probabilities.

        If memory runs out, the gradients are put back as they were and the walk starts again in smaller passes. For
        that, those that are not zero at the start are first copied to the host.
        """
        weights = [] if loss is None else list(self.network.module.parameters())
        before = [w.grad.to("cpu", copy=True) if w.grad is not None and w.grad.any() else None for w in weights]

        def undo() -> None:
            for weight, gradient in zip(weights, before, strict=True):
                if weight.grad is not None:
                    weight.grad.zero_() if gradient is None else weight.grad.copy_(gradient)

        return self.network.squeeze.run("scoring" if loss is None else "the update", lambda: self._walk(loss), undo)

    def _walk(self, loss: Loss | None) -> Tensor:
        log_probs = torch.zeros(len(self._targets), device=self.network.device)
        stack: list[_Pass] = []
        with torch.autocast(self.network.device.type, self.dtype, enabled=self.dtype != torch.float32):
            self._fuses = self.network.fuses(self.network.arithmetic())
            graph_tokens, tree_tokens = self.network.tree_sizes()
            for runs in self._cut(tree_tokens if self.network.shares else 0):
                while stack and stack[-1].depth >= runs[0].depth:
                    self._finish(stack.pop())
                ends = [*(above.depth for above in stack), runs[0].depth][1:]
                this = _Pass(
                    runs, [(p.leaf, end - p.depth) for p, end in zip(stack, ends, strict=True) if p.leaf is not None]
                )
                held = sum(above.size for above in stack if above.outputs)
                keep = loss is not None and (not stack or held + this.size <= graph_tokens)
                with torch.set_grad_enabled(keep):
                    outputs = self._forward(this)
                this.gradient = self._head(this, outputs[0], loss, log_probs)
                this.leaf = outputs[1].detach().float().requires_grad_(loss is not None)
                this.outputs = outputs if keep else []
                del outputs
                stack.append(this)
            while stack:
                self._finish(stack.pop())
        return log_probs

    def _cut(self, most: int) -> Iterator[list[_Run]]:
        runs: list[_Run] = []
        total = reads = 0
        for piece in self._pieces(most) if most else self._runs:
            full = total + piece.length > most or (self._fuses and reads > _READS * most)
            # A pass never climbs above its first token, so each one on the stack owns a stretch of the path.
            if runs and (full or piece.depth < runs[0].depth):
                yield runs
                runs, total, reads = [], 0, 0
            if runs and piece.depth == runs[-1].depth + runs[-1].length:
                runs[-1] = runs[-1]._replace(length=runs[-1].length + piece.length)
            else:
                runs.append(piece)
                reads += piece.depth
            total += piece.length
        yield runs

    def _pieces(self, most: int) -> Iterator[_Run]:
        """Cut at forks, or a whole pass would stay in memory for the sake of a few shared tokens at its start."""
        forks = sorted(self._forks)
        for depth, start, length in self._runs:
            inside = forks[bisect_right(forks, start) : bisect_left(forks, start + length)]
            for first, end in pairwise([start, *inside, start + length]):
                parts = -(-(end - first) // most)
                for a, b in pairwise(first + (end - first) * part // parts for part in range(parts + 1)):
                    yield _Run(depth + a - start, a, b - a)

    def _forward(self, this: _Pass) -> list[Tensor]:
        """The hidden states that predict trained tokens, and the keys and values that later passes may read."""
        runs, device = this.runs, self.network.device
        above = torch.cat([leaf[..., :count, :] for leaf, count in this.above], -2).unbind() if this.above else None
        attend, paths = (_attend_at_once(runs, device) if self._fuses else partial(_attend_in_turn, runs)), []

        def attend_runs(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            fresh = torch.cat([key.to(value.dtype), value])  # [2, kv heads, n, d]
            out, path = attend(query.to(value.dtype), fresh[:, :, :0] if above is None else above[layer], fresh, scale)
            paths.append(path)
            return out

        ids = self._ids[runs[0].start : runs[0].start + this.size]
        positions = np.concatenate([np.arange(run.depth, run.depth + run.length) for run in runs])
        hidden = self.network.run(ids[None], torch.from_numpy(positions).to(device)[None], attend_runs)[0]
        wanted = torch.from_numpy(self._predictors[self._trained(this)] - runs[0].start).to(device)
        return [hidden.index_select(0, wanted), torch.stack(paths) if paths else torch.zeros(0)]

    def _trained(self, this: _Pass) -> slice:
        return slice(*self._predictors.searchsorted([this.runs[0].start, this.runs[0].start + this.size]))

    def _head(self, this: _Pass, hidden: Tensor, loss: Loss | None, log_probs: Tensor) -> Tensor | None:
        """The gradient at `hidden`. Each chunk of logits goes backward at once, and is gone before the next."""
        numbers = torch.from_numpy(self._order[self._trained(this)]).to(hidden.device)
        hidden = hidden.detach().requires_grad_(loss is not None)
        for chunk, chosen in self.network.picks(hidden, self._targets[numbers], self._temperatures[numbers]):
            own = numbers[chunk]
            log_probs[own] = chosen.detach()
            if loss is not None:
                self._back([(loss(own, chosen), None)])
        return hidden.grad

    def _finish(self, this: _Pass) -> None:
        gradients = [this.gradient, None if this.leaf is None else this.leaf.grad]
        if any(gradient is not None for gradient in gradients):
            outputs = this.outputs or self._forward(this)
            self._back([(out, grad) for out, grad in zip(outputs, gradients, strict=True) if grad is not None])
        this.outputs = []

    def _back(self, pairs: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        with torch.autocast(self.network.device.type, enabled=False):
            torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])


def _attend_in_turn(
    runs: Sequence[_Run], query: Tensor, above: Tensor, fresh: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Each run attends to its own path. Also gives the last path's keys and values, less those `above`."""
    path, lengths, outputs = above.to(fresh.dtype), [run.length for run in runs], []
    for run, queries, own in zip(runs, query.split(lengths, 2), fresh.split(lengths, 2), strict=True):
        path = torch.cat([path[:, :, : run.depth], own], 2) if run.depth else own
        keys, values = path.split(1)
        outputs.append(attend_causally(queries, keys, values, scale))
    return torch.cat(outputs, 2), path[:, :, runs[0].depth :]


def _attend_at_once(runs: Sequence[_Run], device: torch.device) -> Callable[..., tuple[Tensor, Tensor]]:
    """The same in one kernel, over all the runs' paths end to end."""
    depth = runs[0].depth
    paths = [np.arange(depth)]  # as places among the keys above, followed by the fresh ones
    for run in runs:
        paths.append(np.append(paths[-1][: run.depth], depth + run.start - runs[0].start + np.arange(run.length)))
    queries = fused.Spans.of([run.length for run in runs], device)
    keys = fused.Spans.of([len(path) for path in paths[1:]], device)
    places, last = (torch.from_numpy(own).to(device) for own in (np.concatenate(paths[1:]), paths[-1][depth:] - depth))

    def attend(query: Tensor, above: Tensor, fresh: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        # In float32, so that the gradients of a key that many runs read add up without loss.
        both = torch.cat([above.float().transpose(1, 2), fresh.float().transpose(1, 2)], 1)
        key, value = both.index_select(1, places).to(fresh.dtype)
        out, _ = fused.flash(query[0].transpose(0, 1), key, value, queries, keys, True, scale)
        return out.transpose(0, 1)[None], fresh.index_select(2, last)

    return attend
