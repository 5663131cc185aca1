"""A masked diffusion model, as users hold it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from unstuck.errors import InputError
from unstuck.models.model import Ids, Model, listed, one_reply_each
from unstuck.models.network import Rows
from unstuck.models.sampler import Sampling, sample
from unstuck.models.scorer import MASKS, Query, draw_masks, score


class DiffusionModel(Model):
    @property
    def mask_id(self) -> int:
        return self.network.traits.mask_id

    @torch.no_grad()
    def logits(self, ids: Ids) -> Tensor:
        """[len(ids), vocabulary]. Row i predicts position i, whatever the family's logit shift."""
        network, tokens = self.network, listed(ids)
        network.check(tokens)
        hidden = network.hidden(Rows.of([tokens], network.device))[0]
        return network.head(hidden[network.predictor(torch.arange(len(tokens), device=network.device))])

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Ids], *, seed: int | Sequence[int] = 0, **sampling: Any) -> list[list[int]]:
        """Each prompt's new ids, up to and including a stop token. Keywords are the fields of `Sampling`."""
        return one_reply_each(prompts, seed, partial(sample, self.network, sampling=Sampling(**sampling)))

    @torch.inference_mode()
    def score_span(
        self,
        ids: Ids,
        span: tuple[int, int],
        continuations: Sequence[Ids],
        *,
        exact: bool = False,
        masks: int | ArrayLike = MASKS,
        seed: int = 0,
    ) -> list[float]:
        """φ of ids[start:end] with each continuation appended, under the same masks.

        `masks` is their number, or a boolean table [masks, end - start] of the tokens that each hides.
        """
        context, (start, end) = listed(ids), span
        if not 0 <= start < end <= len(context):
            raise InputError(f"the span {span} is empty or lies outside the {len(context)} tokens")
        if isinstance(masks, int) and masks < 1:
            raise InputError("scoring needs at least one mask")
        table = draw_masks(end - start, masks, seed) if isinstance(masks, int) else np.asarray(masks).astype(bool)
        queries = [Query(context + listed(tail), span, len(context), table) for tail in continuations]
        return [result.phi for result in score(self.network, queries, exact)]
