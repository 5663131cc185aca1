"""A causal language model, as users hold it."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from unstuck.models.engine import Engine
from unstuck.models.model import Ids, Model, listed, one_reply_each
from unstuck.models.network import Rows
from unstuck.models.tree import Branch, Tree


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

    @torch.inference_mode()
    def log_likelihoods(self, branches: Sequence[Branch]) -> tuple[list[float], int]:
        """Of each reply under its context, exactly, with each prefix computed once; and the tokens that this took."""
        if not branches:
            return [], 0
        for branch in branches:
            self.network.check(branch.context, len(branch.reply))
        tree = Tree(self.network, branches)
        log_probs = tree.log_probs().cpu().double()
        if not log_probs.isfinite().all():
            raise FloatingPointError("the model's log-probabilities are not finite; its weights may be damaged")
        return [float(own.sum()) for own in log_probs.split([len(branch.reply) for branch in branches])], tree.tokens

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
