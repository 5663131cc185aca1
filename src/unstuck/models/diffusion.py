"""A masked diffusion model, as users hold it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors.torch import save_file
from torch import Tensor

from unstuck.errors import InputError
from unstuck.models.chat import Chat
from unstuck.models.families import SECTION
from unstuck.models.network import Network, Rows
from unstuck.models.sampler import Sampling, sample
from unstuck.models.scorer import MASKS, Query, draw_masks, score
from unstuck.seeds import derive_seed

FORMAT = 1
Ids = Sequence[int] | Tensor


@dataclass
class DiffusionModel:
    network: Network
    chat: Chat | None
    agent_defaults: dict[str, Any] = field(default_factory=dict)
    """Agent settings that the model was trained for, such as its prompt. They are saved with it."""
    folder: Path | None = None

    @property
    def mask_id(self) -> int:
        return self.network.traits.mask_id

    @torch.no_grad()
    def logits(self, ids: Ids) -> Tensor:
        """[len(ids), vocabulary]. Row i predicts position i, whatever the family's logit shift."""
        network, tokens = self.network, _listed(ids)
        network.check(tokens)
        hidden = network.hidden(Rows.of([tokens], network.device))[0]
        return network.head(hidden[network.predictor(torch.arange(len(tokens), device=network.device))])

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Ids], *, seed: int | Sequence[int] = 0, **sampling: Any) -> list[list[int]]:
        """Each prompt's new ids, up to and including a stop token. Keywords are the fields of `Sampling`.

        A reply depends on its prompt and its seed alone. Given one seed, copies of a prompt still get different
        random numbers.
        """
        listed = [tuple(_listed(prompt)) for prompt in prompts]
        if not isinstance(seed, int) and len(seed) != len(listed):
            raise InputError(f"{len(seed)} seeds were given for {len(listed)} prompts")
        seeds: dict[tuple[int, ...], list[int]] = {}
        for i, prompt in enumerate(listed):
            own = seeds.setdefault(prompt, [])
            own.append(derive_seed(seed, len(own), *prompt) if isinstance(seed, int) else seed[i])
        samples = sample(self.network, list(seeds), list(seeds.values()), Sampling(**sampling))
        replies = {prompt: iter(result.replies) for prompt, result in zip(seeds, samples, strict=True)}
        return [next(replies[prompt]) for prompt in listed]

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
        context, (start, end) = _listed(ids), span
        if not 0 <= start < end <= len(context):
            raise InputError(f"the span {span} is empty or lies outside the {len(context)} tokens")
        if isinstance(masks, int) and masks < 1:
            raise InputError("scoring needs at least one mask")
        table = draw_masks(end - start, masks, seed) if isinstance(masks, int) else np.asarray(masks).astype(bool)
        queries = [Query(context + _listed(tail), span, len(context), table) for tail in continuations]
        return [result.phi for result in score(self.network, queries, exact)]

    def save(self, folder: str | Path) -> None:
        """Write a Hugging Face folder that also records the family, the mask id and the logit shift."""
        module, folder = self.network.module, Path(folder)
        config = deepcopy(module.config)
        config.update({SECTION: {"format": FORMAT, **asdict(self.network.traits), "agent": self.agent_defaults}})
        config.update({"architectures": [type(module).__name__], "dtype": module.dtype})
        config.save_pretrained(folder)
        # Not save_pretrained, which would turn the names back into the checkpoint's, under a stock config.
        weights = {name: tensor.contiguous() for name, tensor in module.state_dict().items()}
        for tied in module.all_tied_weights_keys:
            del weights[tied]
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        if self.chat is not None:
            self.chat.tokenizer.save_pretrained(folder)


def _listed(ids: Ids) -> list[int]:
    return ids.tolist() if isinstance(ids, Tensor) else [int(token) for token in ids]
