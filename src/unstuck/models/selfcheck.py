"""The CUDA path's check of itself, before its first use in a process.

On real weights, rounding in bfloat16 grows with depth and with a few huge activations, until no tolerance tells it
from a fault. So the check runs on a twin: two layers of seeded weights with the model's own heads, in which attention
is sharp and rounding is small and known. The twin runs on the CUDA path, and on the plain path in float32 on the CPU.
"""

from copy import deepcopy
from functools import cache
from random import Random

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from unstuck.errors import InputError, first_line
from unstuck.models.attention import Source
from unstuck.models.draws import seeded
from unstuck.models.engine import Engine
from unstuck.models.families import NO_MASK, Traits
from unstuck.models.fused import PLAIN
from unstuck.models.network import Heads, Network, Rows
from unstuck.models.tree import Branch, Tree

TOLERANCE = 0.15
_WIDTH, _VOCABULARY, _LAYERS = 128, 256, 2
_LENGTHS = (1, 3, 9, 10, 150)  # one wrong key matters most in a short row; the longest spans two of the kernel's tiles


@cache
def verify(heads: Heads, causal: bool, device: torch.device, dtype: torch.dtype) -> None:
    remedy = f"set {PLAIN}=1 to use the portable kernels, which are slower"
    try:
        found = differences(heads, causal, device, dtype)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"the CUDA path failed its self-check ({first_line(error)}); {remedy}") from error
    for name, difference in found.items():
        if not difference <= TOLERANCE:
            cause = f"{name} differ from the plain path's by {difference:.2f}, where {TOLERANCE} is allowed"
            raise InputError(f"the CUDA path failed its self-check ({cause}); {remedy}")


def differences(heads: Heads, causal: bool, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Each as a share of the plain result's size."""
    # The first use may come from inside any of these modes.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        plain, fast = _twins(heads, causal, device)
        rng = Random(0)
        trunk = rng.choices(range(_VOCABULARY), k=max(_LENGTHS))
        prompts = [trunk[: n // 2] + rng.choices(range(_VOCABULARY), k=n - n // 2) for n in _LENGTHS]
        found = (_causal if causal else _diffusion)(plain, fast, prompts, dtype)
        pairs = zip(fast.module.parameters(), plain.module.parameters(), strict=True)
        gradients = [_difference(a.grad, b.grad) for a, b in pairs if a.grad is not None and b.grad is not None]
        return found | {"gradients": float(torch.tensor(gradients).max())}


def _twins(heads: Heads, causal: bool, device: torch.device) -> tuple[Network, Network]:
    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=_VOCABULARY,
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        num_hidden_layers=_LAYERS,
        num_attention_heads=heads.query,
        num_key_value_heads=heads.key,
        head_dim=heads.size,
        is_causal=causal,
    )
    with seeded(0), torch.device("cpu"), torch.no_grad():
        module = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for name, weight in module.named_parameters():
            if weight.ndim == 2:
                weight.normal_(std=0.5 if "embed" in name else weight.shape[1] ** -0.5)
    traits = Traits("twin", NO_MASK if causal else 0, (), config.max_position_embeddings, causal)
    fast, plain = Network(deepcopy(module).to(device), traits), Network(module, traits)
    fast.checked, plain.fast = True, False
    return plain, fast


def _causal(plain: Network, fast: Network, prompts: list[list[int]], dtype: torch.dtype) -> dict[str, float]:
    """Two turns of sampling, then an update on them. The plain path scores the very tokens that were drawn."""
    engine = Engine(fast, dtype, cache_gb=1024 * 4 * _LAYERS * fast.heads.key * fast.heads.size * dtype.itemsize / 1e9)
    branches, sampled = [], []
    for turn in range(2):
        samples = engine.sample(prompts, [[turn]] * len(prompts), 6, 1.0)
        branches += [Branch(prompt, own.replies[0]) for prompt, own in zip(prompts, samples, strict=True)]
        sampled += [log_prob for own in samples for log_prob in own.log_probs[0]]
        prompts = [[*branch.context, *branch.reply, 1, 2] for branch in branches]
    fast.tree_tokens = 100  # so that passes read the keys of others
    expected = Tree(plain, branches).backward(lambda _, own: own.sum())
    updated = Tree(fast, branches, dtype).backward(lambda _, own: own.sum())
    # Logits have a spread of 1, so log-probabilities need no scaling.
    return {
        "sampled log-probabilities": float((torch.tensor(sampled) - expected).abs().max()),
        "log-probabilities in a tree": float((updated.cpu() - expected).abs().max()),
    }


def _diffusion(plain: Network, fast: Network, prompts: list[list[int]], dtype: torch.dtype) -> dict[str, float]:
    """A ragged pass, forward and backward, then rows that read its cache. The first row's is all hidden."""

    def passes(network: Network, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        device = network.device
        rows, owner = Rows.of(prompts, device), torch.tensor([4, 0, 2, 4, 1], device=device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            whole = network.hidden(rows)[rows.valid]
            with torch.no_grad():
                start = torch.tensor([0, 1, 2, 2, 70], device=device)
                source = Source(network.cache(rows).hiding(start, start + 3), owner)
                later = network.hidden(Rows(rows.ids[:, :3], start[owner, None] + rows.positions[:, :3]), [source])
        whole.backward(torch.randn(whole.shape, generator=torch.Generator().manual_seed(0)).to(whole))
        return whole.detach(), later

    names = "hidden states", "hidden states over a cache"
    results = zip(names, passes(fast, dtype), passes(plain, torch.float32), strict=True)
    return {name: _difference(found, expected, -1) for name, found, expected in results}


def _difference(found: Tensor, expected: Tensor, dim: int | None = None) -> float:
    return float(((found.cpu() - expected).norm(dim=dim) / expected.norm(dim=dim)).max())
