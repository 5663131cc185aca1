"""A stock transformers model, as the passes that the sampler and the scorer are built from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from unstuck.errors import InputError
from unstuck.models import fused
from unstuck.models.attention import IMPLEMENTATION, Arrangement, Cache, Recorded, Source, View, attend_causally
from unstuck.models.families import LLAMA_LIKE, Traits
from unstuck.models.lean import make_lean, pick
from unstuck.models.linear import speed_up
from unstuck.models.memory import Squeeze, free_memory


class Heads(NamedTuple):
    query: int
    key: int
    size: int


@dataclass(frozen=True)
class Rows:
    """Token rows padded on the right."""

    ids: Tensor  # [N, n]
    positions: Tensor  # [N, n]
    valid: Tensor | None = None  # [N, n]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], device: torch.device) -> Self:
        ids, valid = pad(sequences, device)
        positions = torch.arange(ids.shape[1], device=device).expand_as(ids)
        return cls(ids, positions, valid if len(set(map(len, sequences))) > 1 else None)


def pad(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The sequences in one table, and which of its cells they fill."""
    lengths = np.array([len(sequence) for sequence in sequences])
    valid = np.arange(lengths.max()) < lengths[:, None]
    table = np.zeros(valid.shape, dtype=np.int64)
    table[valid] = np.concatenate(sequences)
    return torch.from_numpy(table).to(device), torch.from_numpy(valid).to(device)


class Network:
    def __init__(self, module: PreTrainedModel, traits: Traits) -> None:
        self.module, self.traits = module, traits
        config = module.config
        self.shares = _can_share(config)
        if self.shares:
            module.set_attn_implementation(IMPLEMENTATION)
        speed_up(module)
        if self.shares and traits.causal:
            make_lean(module)
        self.device, self.vocabulary = module.device, int(config.vocab_size)

        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        self.heads = Heads(heads, getattr(config, "num_key_value_heads", heads), head_size)
        self.fast, self.checked = self.shares and head_size % 8 == 0 and head_size <= 256, False  # flash's limits

        # A pass holds about this many tokens, so that memory stays level however much is asked for at once.
        # On a CPU, larger passes fall out of the processor's cache and are no faster.
        self.squeeze, free, on_gpu = Squeeze(), free_memory(self.device), self.device.type == "cuda"
        cached_width = 2 * config.num_hidden_layers * self.heads.key * head_size
        budget = 2**27 if self.device.type == "cpu" else min(2**32, free // 4 if on_gpu else free)
        self.pass_tokens = min(max(budget // (cached_width * module.dtype.itemsize), 1024), 8192)
        self._head_rows = max(budget // (8 * self.vocabulary), 16)

        # With gradients: at most the tokens whose activations are in memory together, and those of one pass.
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        self._token_bytes = config.num_hidden_layers * (24 * config.hidden_size + 6 * inner)
        self.graph_tokens, self.tree_tokens = self._fitting()

    def fuses(self, dtype: torch.dtype) -> bool:
        """Whether arithmetic in `dtype` takes the CUDA path, which checks itself before its first use."""
        if not (self.fast and fused.serves(self.device, dtype)):
            return False
        if not self.checked:
            from unstuck.models.selfcheck import verify  # which is built on this module

            verify(self.heads, self.traits.causal, self.device, dtype)
            self.checked = True
        return True

    def arithmetic(self) -> torch.dtype:
        narrow = torch.is_autocast_enabled(self.device.type)
        return torch.get_autocast_dtype(self.device.type) if narrow else self.module.dtype

    def tree_sizes(self) -> tuple[int, int]:
        """`graph_tokens` and `tree_tokens`, within the memory that is free now."""
        graph, tree = self._fitting()
        return self.squeeze.less(min(graph, self.graph_tokens)), self.squeeze.less(min(tree, self.tree_tokens))

    def _fitting(self) -> tuple[int, int]:
        # On a GPU, half is left for a pass that goes forward a second time, and for the head.
        on_gpu = self.device.type == "cuda"
        graph = max(free_memory(self.device) // (2 if on_gpu else 1) // self._token_bytes, 512)
        return graph, min(max(graph // (2 if on_gpu else 20), 512), 16384 if on_gpu else 4096)

    def check(self, ids: Sequence[int], extra: int = 0) -> None:
        """Refuse what would otherwise fail deep inside torch, or go wrong unnoticed."""
        if len(ids) == 0:
            raise InputError("the sequence of token ids is empty")
        if len(ids) + extra > self.traits.context:
            raise InputError(f"{len(ids) + extra:,} tokens do not fit the model's context of {self.traits.context:,}")
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            raise InputError(f"token ids must lie between 0 and {self.vocabulary - 1}")

    def hidden(self, rows: Rows, sources: Sequence[Source] = ()) -> Tensor:
        """[N, n, width]: what `head` turns into logits."""
        if self.traits.causal:  # padding follows the tokens, so none of them sees it
            return self.run(rows.ids, rows.positions, lambda _, *parts: attend_causally(*parts))
        return self._run(rows, View(rows.positions, rows.valid, sources))

    def run(self, ids: Tensor, positions: Tensor, arrangement: Arrangement) -> Tensor:
        return self._run(Rows(ids, positions), arrangement)

    def hidden_and_cache(self, rows: Rows, sources: Sequence[Source] = ()) -> tuple[Tensor, Cache]:
        cache = _empty_cache(rows)
        return self._run(rows, View(rows.positions, rows.valid, sources, cache)), cache

    def cache(self, rows: Rows) -> Cache:
        cache = _empty_cache(rows)
        with suppress(Recorded):
            self._run(rows, View(rows.positions, rows.valid, (), cache, self.module.config.num_hidden_layers - 1))
        return cache

    def predictor(self, columns: Tensor) -> Tensor:
        """The columns whose outputs predict the tokens in `columns`."""
        return (columns - 1).clamp(min=0) if self.traits.shift else columns

    def head(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden).float()

    def _logits(self, hidden: Tensor) -> Tensor:
        if not self.shares:
            return hidden
        if self.module.config.model_type == "modernbert":
            hidden = self.module.get_submodule("head")(hidden)
        logits: Tensor = self.module.get_output_embeddings()(hidden)
        return logits

    def chunks(self, count: int) -> list[slice]:
        """Over a large vocabulary, the logits of all wanted positions at once would dwarf the pass itself."""
        # Going backward, each chunk also costs a pass over the head's gradient, so there they are larger.
        rows = self.squeeze.less(self._head_rows if torch.is_grad_enabled() else -(-self._head_rows // 8))
        return [slice(start, start + rows) for start in range(0, count, rows)]

    def picks(self, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk, with its targets' log-probabilities."""
        for own in self.chunks(len(hidden)):
            yield own, pick(self._logits(hidden[own]), targets[own], temperatures[own])

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return torch.cat([own for _, own in self.picks(hidden, targets, torch.ones(len(targets), device=self.device))])

    def batches(self, sizes: Sequence[int], lengths: Sequence[int] | None = None) -> Iterator[list[int]]:
        """Indices in groups of similar length, whose sizes in tokens add up to about one pass."""
        batch: list[int] = []
        total = 0
        for i in sorted(range(len(sizes)), key=(lengths or sizes).__getitem__):
            if batch and total + sizes[i] > self.squeeze.less(self.pass_tokens):
                yield batch
                batch, total = [], 0
            batch.append(i)
            total += sizes[i]
        if batch:
            yield batch

    def _run(self, rows: Rows, view: View | Arrangement) -> Tensor:
        fuses = self.fuses(self.arithmetic())
        if isinstance(view, View):
            view.fused = fuses
        if self.shares:
            output = self.module.base_model(rows.ids, position_ids=rows.positions, use_cache=False, view=view)
        else:
            output = self.module(input_ids=rows.ids, attention_mask=rows.valid)
        hidden: Tensor = output[0]
        return hidden


def _can_share(config: PretrainedConfig) -> bool:
    """Whether cached passes are tested against plain ones for this architecture, with these options."""
    if config.model_type not in LLAMA_LIKE:
        return config.model_type == "modernbert"
    # Under other position schemes a key depends on the length of its sequence.
    positions = config.rope_parameters["rope_type"] in ("default", "linear", "llama3", "yarn")
    return positions and config.hidden_act == "silu" and not getattr(config, "use_sliding_window", False)


def _empty_cache(rows: Rows) -> Cache:
    return Cache(rows.positions, torch.ones_like(rows.ids, dtype=torch.bool) if rows.valid is None else rows.valid)
