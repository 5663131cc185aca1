"""Which tokens' keys and values are cached, and in which slots. A prefix that sequences share has one set of slots."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.int64]
PADDING = 0
"""A slot that is never handed out."""


def common_length(a: bytes, b: bytes) -> int:
    """The leading tokens that two sequences share, given as the bytes of their int64 arrays."""
    if b.startswith(a) or a.startswith(b):
        return min(len(a), len(b)) // 8
    count = min(len(a), len(b)) // 8
    return int((np.frombuffer(a, np.int64, count) != np.frombuffer(b, np.int64, count)).argmax())


class Prefixes:
    """In sorted order, the sequence that shares most with another is its neighbour, so a list serves as the tree."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._sorted: list[bytes] = []
        self._slots: dict[bytes, Array] = {}  # the least recently used first
        self._free = np.arange(1, self.capacity + 1)

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, ids: Array) -> Array:
        """The slots of the longest cached prefix."""
        key = ids.tobytes()
        at = bisect_left(self._sorted, key)
        near = (self._slots[other][: common_length(key, other)] for other in self._sorted[max(at - 1, 0) : at + 1])
        return max(near, key=len, default=self._free[:0])

    def add(self, ids: Array) -> tuple[Array, int]:
        """Slots for all of `ids`, and how many were cached. The caller fills the rest before it reads any."""
        known = self.find(ids)
        count = len(ids) - len(known)
        assert count <= self.free
        slots, self._free = np.concatenate([known, self._free[:count]]), self._free[count:]
        self._remember(ids.tobytes(), slots)
        return slots, len(known)

    def evict(self, wanted: Iterable[Array], room: int) -> None:
        """Free `room` slots or more. What is cached of `wanted` stays, and so do the latest sequences that fit."""
        kept = [(ids[: len(slots)].tobytes(), slots) for ids in wanted if len(slots := self.find(ids))]
        used = np.zeros(self.capacity + 1, dtype=bool)
        for _, slots in kept:
            used[slots] = True
        # Freeing more than is asked for keeps the sweep rare.
        spare = self.capacity - int(used.sum()) - max(room, self.capacity // 8)
        for key, slots in reversed(self._slots.items()):
            spare -= int((~used[slots]).sum())
            if spare < 0:
                break
            used[slots] = True
            kept.append((key, slots))
        self._sorted, self._slots, self._free = [], {}, np.flatnonzero(~used)[1:]
        for key, slots in reversed(kept):
            self._remember(key, slots)

    def _remember(self, key: bytes, slots: Array) -> None:
        at = bisect_left(self._sorted, key)
        if at < len(self._sorted) and self._sorted[at].startswith(key):  # a longer one holds it
            self._slots[self._sorted[at]] = self._slots.pop(self._sorted[at])
            return
        self._sorted.insert(at, key)
        self._slots[key] = slots
        if at and key.startswith(self._sorted[at - 1]):
            del self._slots[self._sorted.pop(at - 1)]
