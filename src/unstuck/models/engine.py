"""Sampling from a causal model: many rows at once, each prefix computed once.

Rows advance in rounds of a few steps. Between rounds the finished ones leave, waiting ones join, and the new keys
enter the cache, where the next turn, another episode of the group or a retry finds them.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unstuck.errors import InputError
from unstuck.models.decoder import Decoder
from unstuck.models.draws import Samples, invert, uniform
from unstuck.models.network import Network, Rows
from unstuck.models.pool import Pool, Round
from unstuck.models.prefixes import Array

_STEPS = 32  # in a round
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
        self.network, self.pool = network, None
        if network.shares:
            decoder = Decoder(network.module, dtype or network.module.dtype, copy=dtype is not None)
            self.pool = Pool(decoder, int(cache_gb * 1e9) if cache_gb else network.memory // 4)
        elif dtype is not None:
            self.network = deepcopy(network)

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
                self._advance(live, limit, temperature)
                live = [row for row in live if not row.done]
        except BaseException:
            self.forget()  # slots may have been promised and not filled
            raise
        return [
            Samples([row.reply for row in own], sum(row.tokens for row in own), [row.log_probs for row in own])
            for own in rows
        ]

    def _advance(self, live: Sequence[_Row], limit: int, temperature: float) -> None:
        """One round, for as many of the first rows as fit."""
        steps = min(_STEPS, limit - min(len(row.reply) for row in live))
        widths = np.maximum.accumulate([len(row.ids) + steps for row in live])
        if self.pool:
            self.pool.reserve(len(live[0].ids) - len(live[0].reply) + limit + _STEPS)
        room = self.pool.capacity if self.pool else self.network.pass_tokens
        fitting = int((widths * np.arange(1, len(live) + 1) <= room).sum())
        rows = live[: max(min(fitting, _LOGITS // self.network.vocabulary), 1)]

        sequences = [row.ids for row in rows]
        passes = Round(self.pool, sequences, steps) if self.pool else _PlainRound(self.network, sequences)
        written = np.array([len(row.reply) for row in rows])
        seeds = np.array([row.seed for row in rows], dtype=np.uint64)
        last, running = np.array([ids[-1] for ids in sequences]), np.arange(len(rows))
        for step in range(steps):
            logits = passes.step(last)[torch.from_numpy(running)]
            noise = uniform(seeds[running], written[running] + step)
            last[running], log_probs = _draw(logits, noise, temperature, [rows[i].guide for i in running.tolist()])
            for i, token, log_prob in zip(running.tolist(), last[running].tolist(), log_probs, strict=True):
                row = rows[i]
                row.reply.append(token)
                row.log_probs.append(log_prob)
                row.done = token in self.network.traits.stop_ids or len(row.reply) == limit
                if row.guide and not row.done:
                    row.guide.advance(token)
            running = running[[not rows[i].done for i in running.tolist()]]
            if 2 * len(running) <= len(rows):  # laying the rest out anew costs about one step
                break
        for row, before, prefilled in zip(rows, written.tolist(), passes.prefilled, strict=True):
            row.ids = np.append(row.ids, row.reply[before:])
            row.tokens += prefilled + len(row.reply) - before
        passes.close([row.ids for row in rows])


class _PlainRound:
    """For any architecture: no cache, and a whole pass for each token."""

    def __init__(self, network: Network, sequences: Sequence[Array]) -> None:
        self.network, self.sequences = network, [ids[:-1].tolist() for ids in sequences]
        self.prefilled = [0] * len(sequences)

    def step(self, ids: Array) -> Tensor:
        for i, token in enumerate(ids.tolist()):
            self.prefilled[i] += len(self.sequences[i])
            self.sequences[i].append(token)
            del self.sequences[i][self.network.traits.context :]  # a finished row is still fed
        hidden = self.network.hidden(Rows.of(self.sequences, self.network.device))
        return self.network.head(hidden[range(len(ids)), [len(own) - 1 for own in self.sequences]])

    def close(self, sequences: Sequence[Array]) -> None:
        """There is nothing to keep."""


def _draw(
    logits: Tensor, noise: NDArray[np.float64], temperature: float, guides: Sequence[Guide | None]
) -> tuple[Array, list[float]]:
    """A token for each row, and its log-probability under the whole tempered distribution, whatever a guide allows."""
    log_probs = choices = (logits / (temperature or 1.0)).log_softmax(-1)
    if any(guides):
        allowed = torch.from_numpy(np.stack([guide.allowed() for guide in guides if guide])).to(logits.device)
        choices = log_probs.masked_fill(~allowed, -torch.inf).log_softmax(-1)
    rows = torch.arange(len(logits), device=logits.device)
    tokens = invert(choices.exp(), rows, noise) if temperature else choices.argmax(-1)
    chosen = log_probs[rows, tokens]
    if not chosen.isfinite().all():
        raise FloatingPointError("the model's logits are not finite; its weights may be damaged")
    return tokens.cpu().numpy(), chosen.tolist()
