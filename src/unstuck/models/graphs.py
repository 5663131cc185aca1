"""A causal model's cache and decoding on the CUDA path: rows end to end, and each step one replay of a CUDA graph.

A graph fixes addresses and shapes. So a step reads its tokens, positions and offsets from buffers that stay where
they are, and rows are padded to a power of two. The rows' lengths are data, which a graph does not fix.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from unstuck.garbage import no_collection
from unstuck.models import fused
from unstuck.models.decoder import Attend
from unstuck.models.fused import Spans
from unstuck.models.pool import Pool
from unstuck.models.prefixes import PADDING, Array

ROWS = 512  # in a step
_FEWEST_ROWS, _FEWEST_KEYS = 16, 2048

Step = Callable[[], Tensor]


class Graphs:
    """They share their memory, so a step's result lasts only until any of them runs again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replays: dict[tuple[int, int], Step] = {}
        self._first: torch.cuda.CUDAGraph | None = None

    def capture(self, step: Step) -> Step:
        """`step` must do no harm when it runs twice."""
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self.device)
        with torch.cuda.device(self.device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # compiling and a library's first call cannot be captured
            torch.cuda.current_stream().wait_stream(stream)
            memory = None if self._first is None else self._first.pool()
            # Under "global", a call from NCCL's watchdog thread would end the capture. So would the
            # collector, by destroying an old graph or unloading a kernel.
            with (
                no_collection(),
                torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"),
            ):
                result = step()
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class PackedPool(Pool):
    """Its store and its workspace are [layers, 2, slots, kv heads, d]."""

    pass_tokens = 8192

    def release(self) -> None:
        super().release()
        self.graphs = Graphs(self.device)

    def step(self, rows: int, longest: int) -> Step:
        """Feeds `ids` at `positions` to the rows at `starts` in the workspace, and gives their logits."""
        keys = _FEWEST_KEYS
        while keys < longest:
            keys *= 4
        if (rows, keys) not in self.graphs.replays:
            self.graphs.replays[rows, keys] = self.graphs.capture(partial(self._step, rows, keys))
        return self.graphs.replays[rows, keys]

    def _allocate(self, capacity: int) -> None:
        layers, _, heads, size = self._shape
        self.store = self.decoder.embeddings.new_empty(layers, 2, capacity + 1, heads, size)
        self.store[:, :, PADDING] = 0
        self.workspace = self.store.new_empty(layers, 2, capacity + ROWS, heads, size)
        self.ids, self.positions = (torch.zeros(ROWS, dtype=torch.int64, device=self.device) for _ in range(2))
        self.starts = torch.zeros(ROWS + 1, dtype=torch.int32, device=self.device)

    def _attention(self, pieces: Sequence[tuple[Array, Array]], targets: Tensor) -> Attend:
        queries, keys = (Spans.of([len(piece[part]) for piece in pieces], self.device) for part in (0, 1))
        sources = self.tensor(np.concatenate([slots for _, slots in pieces]))

        def attend(layer: int, query: Tensor, fresh: Tensor) -> Tensor:
            self.store[layer].index_copy_(1, targets, fresh.transpose(0, 1))
            if layer == len(self.store) - 1:
                return query
            key, value = self.store[layer].index_select(1, sources)
            return fused.flash(query, key, value, queries, keys, True, 1.0)[0]

        return attend

    def _step(self, rows: int, longest: int) -> Tensor:
        positions, starts = self.positions[:rows], self.starts[: rows + 1]
        queries = Spans(torch.arange(rows + 1, dtype=torch.int32, device=self.device), 1)
        keys, targets = Spans(starts, longest, (positions + 1).int()), starts[:-1] + positions

        def attend(layer: int, query: Tensor, fresh: Tensor) -> Tensor:
            key, value = self.workspace[layer].index_copy_(1, targets, fresh.transpose(0, 1))
            return fused.flash(query, key, value, queries, keys, False, 1.0)[0]

        logits = self.decoder.run(self.ids[:rows], positions, attend)
        assert logits is not None
        return logits


class GraphRound:
    """As `Round`, but no step waits for the device. Each row has its keys, then room for the steps to come."""

    def __init__(self, pool: PackedPool, sequences: Sequence[Array], steps: int) -> None:
        self.pool, self.count = pool, len(sequences)
        slots, self.prefilled = pool.prefill([ids[:-1] for ids in sequences], self.count * steps)
        rows = max(1 << (self.count - 1).bit_length(), _FEWEST_ROWS)
        # A row of padding has one slot, and stays at position 0.
        lengths, room = np.zeros(rows, dtype=np.int64), np.ones(rows, dtype=np.int64)
        lengths[: self.count], room[: self.count] = [len(own) for own in slots], steps
        self.starts = np.append(0, np.cumsum(lengths + room))
        pool.positions[:rows], pool.starts[: rows + 1] = pool.tensor(lengths), pool.tensor(self.starts)

        empty = np.full(steps, PADDING)
        table = pool.tensor(np.concatenate([part for own in slots for part in (own, empty)]))
        for stored, laid in zip(pool.store.flatten(0, 1), pool.workspace.flatten(0, 1), strict=True):
            torch.index_select(stored, 0, table, out=laid[: len(table)])
        self._step = pool.step(rows, int(lengths.max()) + steps)

    def step(self, ids: Tensor) -> Tensor:
        self.pool.ids[: self.count] = ids
        logits = self._step()
        self.pool.positions[: self.count] += 1
        return logits[: self.count]

    def close(self, sequences: Sequence[Array]) -> None:
        sources, targets = [], []
        for start, ids in zip(self.starts, sequences, strict=False):
            slots, known = self.pool.prefixes.add(ids[:-1])
            sources.append(start + np.arange(known, len(slots)))
            targets.append(slots[known:])
        source, target = (self.pool.tensor(np.concatenate(parts)) for parts in (sources, targets))
        self.pool.store.index_copy_(2, target, self.pool.workspace.index_select(2, source))
