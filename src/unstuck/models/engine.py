"""Sampling from a causal model: many rows at once, each prefix computed once.

Rows advance in rounds of a few steps. Between rounds the finished ones leave, waiting ones join, and the new keys
enter the cache, where the next turn, another episode of the group or a retry finds them.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unstuck.errors import InputError
from unstuck.models.decoder import Decoder
from unstuck.models.draws import Samples, invert, uniform
from unstuck.models.graphs import ROWS, GraphRound, PackedPool
from unstuck.models.memory import Squeeze, free_memory, out_of_memory
from unstuck.models.network import Network, Rows
from unstuck.models.pool import Pool, Round
from unstuck.models.prefixes import Array

_STEPS = 32  # in a round
_BURST = 16  # steps that the CUDA path takes before the host looks at their tokens
_LOGITS = 2**26  # in a step


class Guide(Protocol):
    """Narrows what one row may write."""

    def allowed(self) -> NDArray[np.bool_]: ...

    def advance(self, token: int) -> None: ...


class Forced:
    """Writes given tokens, for the sake of their log-probabilities."""

    def __init__(self, ids: Sequence[int], vocabulary: int) -> None:
        self._left, self._tokens = list(reversed(ids)), np.arange(vocabulary)

    def allowed(self) -> NDArray[np.bool_]:
        allowed: NDArray[np.bool_] = self._tokens == self._left[-1]
        return allowed

    def advance(self, token: int) -> None:
        self._left.pop()


@dataclass
class _Row:
    ids: Array
    seed: int
    guide: Guide | None
    reply: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    tokens: int = 0
    done: bool = False


class Engine:
    def __init__(self, network: Network, dtype: torch.dtype | None = None, cache_gb: float | None = None) -> None:
        """Given a `dtype`, it samples from its own copy of the weights, which later updates leave alone."""
        self.network, self._squeeze = network, Squeeze()
        self._rows = 0  # the most that a round was asked to take, which is what running out of memory halves
        self.pool: Pool | None = None
        try:
            if network.shares:
                kind = PackedPool if network.fuses(dtype or network.module.dtype) else Pool
                decoder = Decoder(network.module, dtype or network.module.dtype, copy=dtype is not None)
                share = free_memory(network.device) // (2 if network.device.type == "cuda" else 4)
                self.pool = kind(decoder, int(cache_gb * 1e9) if cache_gb else share, self._squeeze)
            elif dtype is not None:
                self.network = deepcopy(network)
        except torch.OutOfMemoryError:
            raise out_of_memory("copying the weights for sampling") from None

    def forget(self) -> None:
        if self.pool:
            self.pool.prefixes.clear()

    @torch.inference_mode()
    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[Sequence[int]],
        limit: int,
        temperature: float,
        guides: Sequence[Guide] | None = None,
    ) -> list[Samples]:
        """One reply of at most `limit` tokens for each of a prompt's seeds. A guide serves a prompt with one seed."""
        if limit < 1 or not 0 <= temperature < np.inf:
            raise InputError("a reply needs room for a token, and a temperature that is not negative")
        rows = []
        for i, (prompt, own) in enumerate(zip(prompts, seeds, strict=True)):
            self.network.check(prompt, limit)
            ids = np.array(prompt, dtype=np.int64)
            rows.append([_Row(ids, seed % 2**64, guides[i] if guides else None) for seed in own])
        live = sorted((row for own in rows for row in own), key=lambda row: len(row.ids))
        try:
            while live:
                self._squeeze.run("sampling", partial(self._advance, live, limit, temperature), self._shrink)
                live = [row for row in live if not row.done]
        except BaseException:
            self.forget()  # slots may have been promised and not filled
            raise
        return [
            Samples([row.reply for row in own], sum(row.tokens for row in own), [row.log_probs for row in own])
            for own in rows
        ]

    def _shrink(self) -> None:
        """Replies keep what they have so far. Only the cache is lost, which is computed again."""
        if self.pool:
            self.pool.release()

    def _advance(self, waiting: Sequence[_Row], limit: int, temperature: float) -> None:
        """One round, for as many of the first unfinished rows as fit."""
        live = [row for row in waiting if not row.done]  # an attempt that ran out of memory may have finished some
        if not live:
            return
        pool, steps = self.pool, min(_STEPS, limit - min(len(row.reply) for row in live))
        most = min(_LOGITS // self.network.vocabulary, ROWS if isinstance(pool, PackedPool) else len(live))
        self._rows = max(self._rows, min(most, len(live)))
        if pool:
            pool.reserve(len(live[0].ids) - len(live[0].reply) + limit + _STEPS)
        widths = np.maximum.accumulate([len(row.ids) + steps for row in live])
        room = pool.capacity if pool else self.network.pass_tokens
        fitting = int((widths * np.arange(1, len(live) + 1) <= room).sum())
        rows = live[: max(min(fitting, self._squeeze.less(self._rows)), 1)]

        passes: _Passes
        sequences, written = [row.ids for row in rows], [len(row.reply) for row in rows]
        if isinstance(pool, PackedPool):
            passes = GraphRound(pool, sequences, steps)
        else:
            passes = Round(pool, sequences, steps) if pool else _PlainRound(self.network, sequences)
        try:
            self._write(passes, rows, steps, limit, temperature)
        finally:
            for row, before, prefilled in zip(rows, written, passes.prefilled, strict=True):
                row.ids = np.append(row.ids, np.array(row.reply[before:], dtype=np.int64))
                row.tokens += prefilled + len(row.reply) - before
        passes.close([row.ids for row in rows])

    def _write(self, passes: "_Passes", rows: Sequence[_Row], steps: int, limit: int, temperature: float) -> None:
        """Within a burst, tokens stay on the device. A row that ends in it runs on, and the surplus is dropped."""
        device, stops = self.network.device, self.network.traits.stop_ids
        burst = _BURST if isinstance(passes, GraphRound) and not any(row.guide for row in rows) else 1
        written = np.array([len(row.reply) for row in rows])
        seeds = np.array([row.seed for row in rows], dtype=np.uint64)
        last, running = torch.from_numpy(np.array([row.ids[-1] for row in rows])).to(device), np.arange(len(rows))
        for first in range(0, steps, burst):
            places = written[running] + np.arange(first, min(first + burst, steps))[:, None]
            noise = torch.from_numpy(uniform(seeds[running], places))
            own, index = [rows[i] for i in running.tolist()], torch.from_numpy(running).to(device)
            guides, drawn = [row.guide for row in own], []
            for numbers in noise.to(device) if burst > 1 else noise:
                drawn.append(_draw(passes.step(last)[index], numbers, temperature, guides))
                last[index] = drawn[-1][0]
            tokens, log_probs = (torch.stack(part).cpu() for part in zip(*drawn, strict=True))
            if not log_probs.isfinite().all():
                raise FloatingPointError("the model's logits are not finite; its weights may be damaged")
            for step in zip(tokens.tolist(), log_probs.tolist(), strict=True):
                for row, token, log_prob in zip(own, *step, strict=True):
                    if row.done:
                        continue
                    row.reply.append(token)
                    row.log_probs.append(log_prob)
                    row.done = token in stops or len(row.reply) == limit
                    if row.guide and not row.done:
                        row.guide.advance(token)
            running = running[[not row.done for row in own]]
            if 2 * len(running) <= len(rows):  # laying the rest out anew costs about one step
                break


class _PlainRound:
    """For any architecture: no cache, and a whole pass for each token."""

    def __init__(self, network: Network, sequences: Sequence[Array]) -> None:
        self.network, self.sequences = network, [ids[:-1].tolist() for ids in sequences]
        self.prefilled = [0] * len(sequences)

    def step(self, ids: Tensor) -> Tensor:
        for i, token in enumerate(ids.tolist()):
            self.prefilled[i] += len(self.sequences[i])
            self.sequences[i].append(token)
            del self.sequences[i][self.network.traits.context :]  # a finished row is still fed
        hidden = self.network.hidden(Rows.of(self.sequences, self.network.device))
        return self.network.head(hidden[range(len(ids)), [len(own) - 1 for own in self.sequences]])

    def close(self, sequences: Sequence[Array]) -> None:
        """There is nothing to keep."""


_Passes = Round | GraphRound | _PlainRound


def _draw(logits: Tensor, noise: Tensor, temperature: float, guides: Sequence[Guide | None]) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability under the whole tempered distribution, whatever a guide allows."""
    log_probs = choices = (logits / (temperature or 1.0)).log_softmax(-1)
    if any(guides):
        allowed = torch.from_numpy(np.stack([guide.allowed() for guide in guides if guide])).to(logits.device)
        choices = log_probs.masked_fill(~allowed, -torch.inf).log_softmax(-1)
    rows = torch.arange(len(logits), device=logits.device)
    tokens = invert(choices.exp(), rows, noise) if temperature else choices.argmax(-1)
    return tokens, log_probs[rows, tokens]
