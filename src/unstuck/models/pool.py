"""The keys and values of a causal model's recent sequences, within a memory bound, and the passes that use them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unstuck.models.attention import attend, attend_causally
from unstuck.models.decoder import Attend, Decoder
from unstuck.models.memory import Squeeze
from unstuck.models.prefixes import PADDING, Array, Prefixes

_SLOTS = 2**22  # a tiny model would otherwise fill a large GPU with slots that nothing uses


class Pool:
    pass_tokens = 2048  # in prefilling

    def __init__(self, decoder: Decoder, memory: int, squeeze: Squeeze) -> None:
        """Half of `memory`, in bytes, holds the cache, and half the rows of a `Round`."""
        self.decoder, self.device, self._squeeze = decoder, decoder.embeddings.device, squeeze
        self._shape = (len(decoder.layers), 2, decoder.kv_heads, decoder.head_size)
        self._bound = min(memory // (2 * int(np.prod(self._shape)) * decoder.embeddings.itemsize), _SLOTS)
        self.release()

    def release(self) -> None:
        """Give the memory back, until the next `reserve`."""
        self.capacity, self.prefixes = 0, Prefixes(0)
        self.store = self.workspace = torch.empty(0)

    def reserve(self, sequence: int) -> None:
        """One sequence of this length must fit, whatever the bound."""
        capacity = max(self._squeeze.less(self._bound), sequence)
        if capacity > self.capacity:
            self.release()
            self._allocate(capacity)
            self.capacity, self.prefixes = capacity, Prefixes(capacity)

    def prefill(self, sequences: Sequence[Array], spare: int) -> tuple[list[Array], list[int]]:
        """Compute what is not cached, once, and leave `spare` slots. Gives each one's slots and its fresh tokens."""
        if sum(map(len, sequences)) + spare > self.prefixes.free:
            needed = sum(len(ids) - len(self.prefixes.find(ids)) for ids in sequences) + spare
            if needed > self.prefixes.free:
                self.prefixes.evict(sequences, needed)
        # A later sequence may find slots that an earlier one is about to fill, so they are computed in this order.
        added = [self.prefixes.add(ids) for ids in sequences]
        pieces: list[tuple[Array, Array]] = []
        total, most = 0, self._squeeze.less(self.pass_tokens)
        for ids, (slots, known) in zip(sequences, added, strict=True):
            for start in range(known, len(ids), most):
                fresh = ids[start : start + most]
                if total + len(fresh) > most:
                    self._fill(pieces)
                    pieces, total = [], 0
                pieces.append((fresh, slots[: start + len(fresh)]))
                total += len(fresh)
        if pieces:
            self._fill(pieces)
        return [slots for slots, _ in added], [len(slots) - known for slots, known in added]

    def tensor(self, array: Array | NDArray[np.bool_]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def rows(self, slots: Array) -> Tensor:
        """Where slots [...] lie among the rows of one layer's store: [2 * kv heads, ...]."""
        planes = np.arange(2 * self.decoder.kv_heads) * (self.capacity + 1)
        return self.tensor(np.add.outer(planes, slots))

    def _allocate(self, capacity: int) -> None:
        layers, _, heads, size = self._shape
        # On a CPU, untouched pages cost nothing, and the lowest slots are used first.
        self.store = self.decoder.embeddings.new_empty(layers, 2, heads, capacity + 1, size)
        self.store[:, :, :, PADDING] = 0
        self.workspace = self.store.new_empty(self.store.numel())

    def _fill(self, pieces: Sequence[tuple[Array, Array]]) -> None:
        """Each piece is some fresh tokens, and the slots of its sequence up to their end."""
        positions = np.concatenate([np.arange(len(slots) - len(ids), len(slots)) for ids, slots in pieces])
        targets = self.tensor(np.concatenate([slots[-len(ids) :] for ids, slots in pieces]))
        ids = self.tensor(np.concatenate([ids for ids, _ in pieces]))
        self.decoder.run(ids, self.tensor(positions), self._attention(pieces, targets), logits=False)

    def _attention(self, pieces: Sequence[tuple[Array, Array]], targets: Tensor) -> Attend:
        """It first stores the fresh keys and values, in the slots `targets`."""
        lengths = [len(ids) for ids, _ in pieces]
        sources = [self.rows(slots).flatten() for _, slots in pieces]
        layers, _, heads, size = self._shape

        def attend_pieces(layer: int, queries: Tensor, fresh: Tensor) -> Tensor:
            store = self.store[layer]
            store[:, :, targets] = fresh.permute(1, 2, 0, 3)
            if layer == layers - 1:
                return queries
            outputs, flat = [], store.view(-1, size)
            for query, rows in zip(queries.transpose(0, 1)[None].split(lengths, 2), sources, strict=True):
                key, value = flat.index_select(0, rows).view(2, 1, heads, -1, size)
                outputs.append(attend_causally(query, key, value, 1.0))
            return torch.cat(outputs, 2)[0].transpose(0, 1)

        return attend_pieces


class Round:
    """A few decoding steps for a fixed set of rows. Their keys are laid side by side once; no step copies them."""

    def __init__(self, pool: Pool, sequences: Sequence[Array], steps: int) -> None:
        """Each sequence's last token is the first to be fed. rows × (longest + steps) must fit the pool."""
        self.pool, self.sequences, count = pool, sequences, len(sequences)
        slots, self.prefilled = pool.prefill([ids[:-1] for ids in sequences], count * steps)
        lengths = np.array([len(own) for own in slots])
        self.start = self.column = int(lengths.max())
        filled = np.arange(self.start + steps) < lengths[:, None]
        table = np.full(filled.shape, PADDING)
        table[filled] = np.concatenate(slots)

        layers, _, heads, _, size = pool.store.shape
        rows = pool.rows(table).flatten()
        dense = pool.workspace[: layers * len(rows) * size].view(layers, -1, size)
        for layer in range(layers):
            torch.index_select(pool.store[layer].view(-1, size), 0, rows, out=dense[layer])
        self.dense = dense.view(layers, 2, heads, count, -1, size)
        self.layers = [(both, *both.view(2, heads * count, 1, -1, size)) for both in self.dense]
        self.bias = torch.where(pool.tensor(filled), 0.0, -torch.inf).to(dense.dtype).repeat(heads, 1)[:, None, None]
        self.positions = pool.tensor(lengths)

    def step(self, ids: Tensor) -> Tensor:
        """The logits that follow one more token in each row."""
        self.bias[..., self.column] = 0
        logits = self.pool.decoder.run(ids, self.positions + (self.column - self.start), self._attend)
        self.column += 1
        assert logits is not None
        return logits

    def close(self, sequences: Sequence[Array]) -> None:
        """Cache the rows' steps. `sequences` are what the rows have become, with a last token that was never fed."""
        rows, columns, targets = [], [], []
        for row, (before, after) in enumerate(zip(self.sequences, sequences, strict=True)):
            slots, known = self.pool.prefixes.add(after[:-1])
            rows.append(np.full(len(slots) - known, row))
            columns.append(np.arange(known, len(slots)) + self.start - (len(before) - 1))
            targets.append(slots[known:])
        row_of, column_of, slot_of = (self.pool.tensor(np.concatenate(parts)) for parts in (rows, columns, targets))
        self.pool.store[:, :, :, slot_of] = self.dense[:, :, :, row_of, column_of]

    def _attend(self, layer: int, queries: Tensor, fresh: Tensor) -> Tensor:
        both, key, value = self.layers[layer]
        _, heads, count, _, size = both.shape
        both[:, :, :, self.column] = fresh.permute(1, 2, 0, 3)
        # The query heads that share a key head are its queries: [kv heads * rows, 1, group, d].
        grouped = queries.view(count, heads, -1, size).transpose(0, 1).reshape(heads * count, 1, -1, size)
        return attend(grouped, key, value, self.bias, 1.0, few=True).view(heads, count, -1, size).transpose(0, 1)
