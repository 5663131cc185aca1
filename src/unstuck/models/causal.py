"""A causal language model, as users hold it."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from unstuck.models.engine import Engine
from unstuck.models.model import Ids, Model, listed, one_reply_each
from unstuck.models.network import Rows


class CausalModel(Model):
    @cached_property
    def engine(self) -> Engine:
        """Samples from the weights as they were at its first use. A trainer puts its own here after each update."""
        return Engine(self.network)

    @torch.no_grad()
    def logits(self, ids: Ids) -> Tensor:
        """[len(ids), vocabulary]. Row i predicts the token after position i, as in transformers."""
        network, tokens = self.network, listed(ids)
        network.check(tokens)
        return network.head(network.hidden(Rows.of([tokens], network.device))[0])

    def generate(
        self,
        prompts: Sequence[Ids],
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
    ) -> list[list[int]]:
        """Each prompt's new ids, up to and including a stop token. The folder's own sampling settings play no part."""
        return one_reply_each(prompts, seed, partial(self.engine.sample, limit=max_new_tokens, temperature=temperature))
