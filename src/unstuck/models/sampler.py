"""Block diffusion over a ragged batch of prompts.

The canvas is the prompt followed by masks, which are filled block by block, the most confident positions first.
What the first pass of a block computes, and what its later passes do, depends on the cache:

    none     the whole canvas; the whole canvas again
    prefix   the whole canvas; from the block to the canvas's end
    dual     the whole canvas; the block
    frozen   the reply, against the prompt's keys from one pass at the very start; the block

All but `none` are approximations. Two savings are exact: samples of equal prompts share a pass for as long as their
canvases are equal, and a sample leaves the batch once its reply has ended. A sample's random numbers depend on its
own seed alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unstuck.errors import InputError, unknown
from unstuck.models.attention import Cache, Source
from unstuck.models.draws import Samples, invert, uniform
from unstuck.models.network import Network, Rows

CacheMode = Literal["none", "prefix", "dual", "frozen"]
Indices = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0
    block: int = 32
    threshold: float = 0.9
    """A pass commits its most confident position, and every other at least this confident."""
    steps: int | None = None
    """In place of the threshold: this many passes over the whole reply, shared equally among the blocks."""
    cache: CacheMode = "frozen"
    stop: bool = True
    """Whether a reply ends at its first stop token."""

    def __post_init__(self) -> None:
        if self.cache not in get_args(CacheMode):
            raise unknown("cache", self.cache, get_args(CacheMode))
        if self.max_new_tokens < 1 or self.block < 1:
            raise InputError("the reply and its blocks must be at least 1 token long")
        if not (0 <= self.temperature < np.inf and self.threshold >= 0):
            raise InputError("temperature and threshold must be numbers, not negative")
        if self.steps is not None and (self.steps < 1 or self.steps % self.blocks):
            raise InputError(f"{self.steps} steps cannot be shared equally among {self.blocks} blocks")

    @property
    def blocks(self) -> int:
        return -(-self.max_new_tokens // self.block)


def sample(
    network: Network,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    sampling: Sampling,
    complete: Callable[[list[int]], bool] | None = None,
) -> list[Samples]:
    """One reply for each of a prompt's seeds. `complete` may end a reply early, given its settled first tokens."""
    askers: dict[tuple[int, ...], list[int]] = {}
    for i, prompt in enumerate(prompts):
        network.check(prompt, sampling.max_new_tokens)
        askers.setdefault(tuple(prompt), []).append(i)
    pooled = [[seed for i in own for seed in seeds[i]] for own in askers.values()]
    work = partial(_sample, network, list(askers), pooled, sampling, complete, max(map(len, seeds), default=1))
    drawn = network.squeeze.run("sampling", work)

    results: dict[int, Samples] = {}
    for own, samples in zip(askers.values(), drawn, strict=True):
        replies, (each, extra) = iter(samples.replies), divmod(samples.tokens, len(own))
        results |= {i: Samples(list(islice(replies, len(seeds[i]))), each + (n < extra)) for n, i in enumerate(own)}
    return [results[i] for i in range(len(prompts))]


def _sample(
    network: Network,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    sampling: Sampling,
    complete: Callable[[list[int]], bool] | None,
    together: int,
) -> list[Samples]:
    length, room = sampling.max_new_tokens, network.squeeze.less(network.pass_tokens)
    mode = sampling.cache if network.shares else "none"

    def size(prompt: int, samples: int) -> int:
        if mode == "frozen" or (mode != "none" and sampling.blocks == 1):
            return prompt + length * (samples + 1)
        return (prompt + length) * samples

    # Samples that would not fit one pass are split up. Where they share their prompt's keys and memory has held, as
    # many as one decision draws stay `together`.
    jobs: list[tuple[int, Sequence[int]]] = []
    for i, (prompt, own) in enumerate(zip(prompts, seeds, strict=True)):
        shared = size(len(prompt), 2) < 2 * size(len(prompt), 1)
        fitting = room // (length if shared else size(len(prompt), 1))
        most = max(together if shared and not network.squeeze.halvings else 1, fitting, 1)
        jobs += [(i, own[start : start + most]) for start in range(0, len(own), most)]

    done: dict[int, Samples] = {}
    sizes, lengths = [size(len(prompts[i]), len(own)) for i, own in jobs], [len(prompts[i]) for i, _ in jobs]
    for batch in network.batches(sizes, lengths):
        canvases = _Canvases(network, [prompts[jobs[j][0]] for j in batch], [jobs[j][1] for j in batch], sampling, mode)
        done.update(zip(batch, canvases.fill(complete), strict=True))

    results = [Samples([], 0) for _ in prompts]
    for j, (i, _) in enumerate(jobs):
        results[i] = Samples(results[i].replies + done[j].replies, results[i].tokens + done[j].tokens)
    return results


class _Canvases:
    """The R samples of a few prompts. Bookkeeping is in numpy, where small operations are cheap."""

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[Sequence[int]],
        sampling: Sampling,
        mode: CacheMode,
    ) -> None:
        self.network, self.prompts, self.sampling, self.mode = network, prompts, sampling, mode
        self.mask = network.traits.mask_id
        self.prompt_of = np.repeat(np.arange(len(prompts)), [len(own) for own in seeds])  # [R]
        self.seeds = np.array([seed % 2**64 for own in seeds for seed in own], dtype=np.uint64)  # [R]
        self.offsets = np.array([len(prompt) for prompt in prompts])[self.prompt_of]  # [R]: where the reply starts
        self.last = np.array([prompt[-1] for prompt in prompts])[self.prompt_of]  # [R]
        self.replies = np.full((len(self.seeds), sampling.max_new_tokens), self.mask)  # [R, G]
        self.tokens = np.zeros(len(prompts), dtype=np.int64)
        # With a logit shift, the token before a stretch predicts its first position, so it is computed with it.
        self.lead = int(network.traits.shift)
        # Each cache comes with the row of it that each sample reads: [R].
        self.frozen: list[tuple[Cache, Indices]] = []
        self.caches: list[tuple[Cache, Indices]] = []

    def fill(self, complete: Callable[[list[int]], bool] | None) -> list[Samples]:
        count, length = self.replies.shape
        ends = np.full(count, length)
        settled = np.zeros(count, dtype=np.int64)
        running = np.ones(count, dtype=bool)
        for start in range(0, length, self.sampling.block):
            block = slice(start, min(start + self.sampling.block, length))
            for step in range(block.stop - start):
                rows = np.flatnonzero(running & (self.replies[:, block] == self.mask).any(1))
                if len(rows) == 0:
                    break
                self._step(rows, block, step)

                known = np.cumprod(self.replies[rows] != self.mask, axis=1).astype(bool)
                if self.sampling.stop:
                    stops = known & np.isin(self.replies[rows], self.network.traits.stop_ids)
                    stopped = stops.any(1)
                    ends[rows[stopped]], running[rows[stopped]] = stops[stopped].argmax(1) + 1, False
                if complete is not None:
                    for row, grown in zip(rows, known.sum(1), strict=True):
                        if running[row] and grown > settled[row] and complete(self.replies[row, :grown].tolist()):
                            ends[row], running[row] = grown, False
                        settled[row] = grown
        results = [Samples([], tokens) for tokens in self.tokens.tolist()]
        for i, reply, end in zip(self.prompt_of.tolist(), self.replies.tolist(), ends.tolist(), strict=True):
            results[i].replies.append(reply[:end])
        return results

    def _step(self, rows: Indices, block: slice, step: int) -> None:
        """One pass for `rows`, and its commits."""
        seen: dict[tuple[int, bytes], int] = {}
        twin = np.array([seen.setdefault((self.prompt_of[r], self.replies[r].tobytes()), len(seen)) for r in rows])
        distinct = rows[np.unique(twin, return_index=True)[1]]
        reader = np.zeros(len(self.replies), dtype=np.int64)
        reader[rows] = twin
        hidden, origin = self._pass(distinct, reader, block, step)

        masked = self.replies[distinct, block] == self.mask  # [distinct, B]
        at_row, at_column = np.nonzero(masked)
        columns = self.network.predictor(self._tensor(origin[at_row] + block.start + at_column))
        hidden = hidden[self._tensor(at_row), columns]

        # Twins share logits and differ in their draws.
        row, column = np.nonzero(masked[twin])
        wanted = (np.cumsum(masked) - 1).reshape(masked.shape)[twin[row], column]
        noise = uniform(self.seeds[rows[row]], (block.start + column) * self.sampling.block + step)
        drawn = np.zeros(masked[twin].shape, dtype=np.int64)
        confidence = np.full(drawn.shape, -1.0)
        drawn[row, column], confidence[row, column] = self._draw(hidden, wanted, noise)

        place = np.argsort(np.argsort(-confidence, axis=1, kind="stable"), axis=1)
        if self.sampling.steps is None:
            commit = (place == 0) | (confidence >= self.sampling.threshold)
        else:
            each, extra = divmod(block.stop - block.start, self.sampling.steps // self.sampling.blocks)
            commit = place < each + (step < extra)
        self.replies[rows, block] = np.where(commit, drawn, self.replies[rows, block])

    def _pass(self, rows: Indices, reader: Indices, block: slice, step: int) -> tuple[Tensor, Indices]:
        """The hidden states, and the column of each row's at which its reply starts (which may lie outside)."""
        length = self.replies.shape[1]
        fresh_end = length if self.mode == "prefix" or step == 0 else block.stop
        if self.mode == "none" or (step == 0 and not self.frozen):
            canvas = [[*self.prompts[self.prompt_of[r]], *self.replies[r].tolist()] for r in rows]
            batch, origin, sources = Rows.of(canvas, self.network.device), self.offsets[rows], []
            np.add.at(self.tokens, self.prompt_of[rows], origin + length)
        else:
            start = block.start if step else 0
            ids = np.column_stack([self.last[rows], self.replies[rows]])[:, 1 + start - self.lead : 1 + fresh_end]
            positions = self.offsets[rows, None] + np.arange(start - self.lead, fresh_end)
            batch, origin = Rows(self._tensor(ids), self._tensor(positions)), np.full(len(rows), self.lead - start)
            sources = [Source(cache, self._tensor(row[rows])) for cache, row in (self.caches if step else self.frozen)]
            np.add.at(self.tokens, self.prompt_of[rows], ids.shape[1])
        if self.mode == "none" or step:
            return self.network.hidden(batch, sources), origin

        self.caches = []  # frees the last block's before the next is built
        hidden, cache = self.network.hidden_and_cache(batch, sources)
        offsets = self._tensor(self.offsets[rows])
        later = cache.hiding(
            offsets + block.start - self.lead, offsets + (length if self.mode == "prefix" else block.stop)
        )
        self.caches = [*self.frozen, (later, reader)]
        if self.mode == "frozen" and not self.frozen:
            self.frozen = [(cache.hiding(offsets - self.lead, offsets + length), reader)]
        return hidden, origin

    def _draw(self, hidden: Tensor, wanted: Indices, noise: NDArray[np.float64]) -> tuple[Indices, NDArray[np.float64]]:
        """For each entry of `wanted`, a token from that row of `hidden`, and its untempered probability.

        One float64 number inverts the cumulative distribution. That is the same law as float64 Gumbel noise on
        every logit, for a vocabulary's fewer random numbers.
        """
        tokens, confidence = np.zeros(len(wanted), dtype=np.int64), np.zeros(len(wanted))
        for chunk in self.network.chunks(len(hidden)):
            logits = self.network.head(hidden[chunk])
            here = np.flatnonzero((wanted >= chunk.start) & (wanted < chunk.stop))
            row = self._tensor(wanted[here] - chunk.start)
            total = logits.logsumexp(-1)
            logits[:, self.mask] = -torch.inf  # a drawn mask would never leave the canvas
            if self.sampling.temperature == 0:
                token = logits.argmax(-1)[row]
            else:
                tempered = (logits - logits.amax(-1, keepdim=True)).div_(self.sampling.temperature).exp_()
                token = invert(tempered, row, noise[here])
            tokens[here] = token.cpu().numpy()
            confidence[here] = (logits[row, token] - total[row]).exp().cpu().numpy()
        if np.isnan(confidence).any():
            raise FloatingPointError("the model's logits are not finite; its weights may be damaged")
        return tokens, confidence

    def _tensor(self, array: Indices) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.network.device)
