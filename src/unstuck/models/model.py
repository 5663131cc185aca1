"""What diffusion and causal models have in common."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from shutil import copymode
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from unstuck.errors import InputError
from unstuck.models.chat import Chat
from unstuck.models.draws import Samples
from unstuck.models.families import SECTION
from unstuck.models.network import Network
from unstuck.seeds import derive_seed

FORMAT = 1
Ids = Sequence[int] | Tensor


@dataclass
class Model:
    network: Network
    chat: Chat | None
    agent_defaults: dict[str, Any] = field(default_factory=dict)
    """Agent settings that the model was trained for, such as its prompt. They are saved with it."""
    folder: Path | None = None

    @property
    def context(self) -> int:
        return self.network.traits.context

    def require_chat(self) -> Chat:
        if self.chat is None:
            raise InputError(f"the model in {self.folder} has no tokenizer, so it cannot read or write text")
        return self.chat

    def save(self, folder: str | Path, masters: dict[str, Tensor] | None = None) -> None:
        """Write a Hugging Face folder that also records the family, the mask id and the logit shift.

        `masters` are float32 weights to write in place of the module's own.
        """
        module, traits, folder = self.network.module, self.network.traits, Path(folder)
        config = deepcopy(module.config)
        config.update({SECTION: {"format": FORMAT, **asdict(traits), "agent": self.agent_defaults}})
        config.update({"architectures": [type(module).__name__], "dtype": torch.float32 if masters else module.dtype})
        config.save_pretrained(folder)
        # Not save_pretrained, which would turn the names back into the checkpoint's, under a stock config.
        weights = {name: tensor.contiguous() for name, tensor in (module.state_dict() | (masters or {})).items()}
        for tied in module.all_tied_weights_keys:
            del weights[tied]
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        copymode(folder / "config.json", folder / "model.safetensors")  # safetensors lets only the owner read it
        if traits.causal and traits.stop_ids:
            GenerationConfig(eos_token_id=list(traits.stop_ids)).save_pretrained(folder)
        if self.chat is not None:
            self.chat.tokenizer.save_pretrained(folder)


def one_reply_each(
    prompts: Sequence[Ids],
    seed: int | Sequence[int],
    sample: Callable[[Sequence[Sequence[int]], Sequence[Sequence[int]]], list[Samples]],
) -> list[list[int]]:
    """A reply depends on its prompt and its seed alone. Given one seed, copies of a prompt still differ."""
    keys = [tuple(listed(prompt)) for prompt in prompts]
    if not isinstance(seed, int) and len(seed) != len(keys):
        raise InputError(f"{len(seed)} seeds were given for {len(keys)} prompts")
    seeds: dict[tuple[int, ...], list[int]] = {}
    for i, prompt in enumerate(keys):
        own = seeds.setdefault(prompt, [])
        own.append(derive_seed(seed, len(own), *prompt) if isinstance(seed, int) else seed[i])
    samples = sample(list(seeds), list(seeds.values()))
    replies = {prompt: iter(result.replies) for prompt, result in zip(seeds, samples, strict=True)}
    return [next(replies[prompt]) for prompt in keys]


def listed(ids: Ids) -> list[int]:
    return ids.tolist() if isinstance(ids, Tensor) else [int(token) for token in ids]
