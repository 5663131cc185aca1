"""The masked bound on a diffusion model's likelihood, token by token. It offers what a causal model's `Tree` does."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from unstuck.models.network import Network, Rows
from unstuck.models.tree import Loss


class Masked(NamedTuple):
    ids: Sequence[int]
    positions: Sequence[int]
    """Those that are hidden, and trained."""
    scale: float = 1.0
    """How many tokens each of them stands for."""

    @property
    def reply(self) -> list[int]:
        return [self.ids[position] for position in self.positions]


class MaskedBatch:
    def __init__(self, network: Network, rows: Sequence[Masked], dtype: torch.dtype = torch.float32) -> None:
        self.network, self.dtype, self._count = network, dtype, 0
        # A group's episodes often agree, and share their masks. Each distinct row goes through the model once.
        self._cells: dict[tuple[tuple[int, ...], frozenset[int]], list[tuple[int, int]]] = {}
        for ids, positions, _ in rows:
            self._cells.setdefault((tuple(ids), frozenset(positions)), []).extend(enumerate(positions, self._count))
            self._count += len(positions)
        self.tokens = sum(len(ids) for ids, _ in self._cells)

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        """Of every row's hidden tokens, in the order of the rows."""
        return self.network.squeeze.run("scoring", partial(self._walk, None))

    def backward(self, loss: Loss) -> Tensor:
        """Give the weights the gradient of the summed loss, and return the log-probabilities. Theirs must be 0."""
        undo = partial(self.network.module.zero_grad, set_to_none=False)
        return self.network.squeeze.run("the update", partial(self._walk, loss), undo)

    def _walk(self, loss: Loss | None) -> Tensor:
        network, device = self.network, self.network.device
        found, distinct = torch.zeros(self._count, device=device), list(self._cells)
        for part in network.batches([len(ids) for ids, _ in distinct]):
            rows = Rows.of([distinct[i][0] for i in part], device)
            cells = [(r, c, n) for r, i in enumerate(part) for n, c in self._cells[distinct[i]]]
            row, column, numbers = torch.tensor(cells, device=device).T
            targets = rows.ids[row, column]
            rows.ids[row, column] = network.traits.mask_id
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                log_probs = network.log_probs(network.hidden(rows)[row, network.predictor(column)], targets)
            if loss is not None:
                loss(numbers, log_probs).backward()
            found[numbers] = log_probs.detach()
        return found
