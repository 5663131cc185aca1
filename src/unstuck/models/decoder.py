"""The sampling copy of a Llama-like model: its layers with fused weights, no modules and no gradients.

At one token a row, the stock classes spend more time in Python and in small products than in arithmetic. A copy is
also what lets float32 master weights, with or without LoRA, be sampled in bfloat16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from unstuck.models import fused
from unstuck.models.lean import gated
from unstuck.models.linear import Matrix

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""A layer's number, scaled queries [N, heads, d] and keys with values [N, 2, kv heads, d], to [N, heads, d]."""


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Matrix
    qk_norm: Tensor | None  # [heads + kv heads, d]
    rotates: bool
    out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Decoder:
    @torch.no_grad()
    def __init__(self, module: Any, dtype: torch.dtype, copy: bool) -> None:
        """Without `copy`, the module's weights must stay as they are, and the two share their memory."""
        config, size = module.config, module.num_parameters()
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.eps = config.rms_norm_eps
        self.head_size: int = module.model.layers[0].self_attn.head_dim
        self.rotary = module.model.rotary_emb

        def own(weight: Tensor) -> Tensor:
            return weight.detach().to(dtype, copy=copy)

        def matrix(*parts: Any) -> Matrix:
            weights = [_merged(part).to(dtype, copy=copy and len(parts) == 1) for part in parts]
            joined = torch.cat(weights) if len(parts) > 1 else weights[0]
            if not copy and len(parts) > 1:
                for part, rows in zip(parts, joined.split([len(weight) for weight in weights]), strict=True):
                    part.weight.data = rows
            bias = None if parts[0].bias is None else torch.cat([own(part.bias) for part in parts])
            return Matrix(joined, bias, size)

        def layer(stock: Any) -> _Layer:
            attention, mlp, qk_norm = stock.self_attn, stock.mlp, None
            if hasattr(attention, "q_norm"):
                norms = [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * self.kv_heads
                qk_norm = own(torch.stack(norms))
            return _Layer(
                own(stock.input_layernorm.weight),
                matrix(attention.q_proj, attention.k_proj, attention.v_proj),
                qk_norm,
                bool(getattr(attention, "use_rope", True)),  # SmolLM3 leaves some layers without positions
                matrix(attention.o_proj),
                own(stock.post_attention_layernorm.weight),
                matrix(mlp.gate_proj, mlp.up_proj),
                matrix(mlp.down_proj),
            )

        self.embeddings, self.norm = own(module.model.embed_tokens.weight), own(module.model.norm.weight)
        self.layers = [layer(stock) for stock in module.model.layers]
        self.head = Matrix(self.embeddings, None, size) if config.tie_word_embeddings else matrix(module.lm_head)

    def run(self, ids: Tensor, positions: Tensor, attend: Attend, logits: bool = True) -> Tensor | None:
        """N tokens, which `attend` arranges into sequences, to [N, vocabulary]. Without `logits`, a pass that only
        fills the cache: it ends once the last layer has handed over its keys."""
        x, heads, size = self.embeddings[ids], self.heads, self.head_size
        cos, sin = (part[0, :, None] for part in self.rotary(x, positions[None]))
        sin[..., : size // 2].neg_()
        compiles = fused.serves(x.device, x.dtype)
        for number, layer in enumerate(self.layers):
            qkv = layer.qkv(self._norm(x, layer.attention_norm)).view(len(x), -1, size)
            qk = qkv[:, : heads + self.kv_heads]
            if layer.qk_norm is not None:
                torch.mul(self._norm(qk, None), layer.qk_norm, out=qk)
            if layer.rotates and compiles:
                qk.copy_(fused.compiled(_rotated)(qk, cos, sin))
            elif layer.rotates:
                _rotated(qk, cos, sin, out=qk)
            attended = attend(number, qkv[:, :heads] * size**-0.5, qkv[:, heads:].view(len(x), 2, -1, size))
            if not logits and layer is self.layers[-1]:
                return None
            x += layer.out(attended.reshape(len(x), -1))
            gate, up = layer.gate_up(self._norm(x, layer.mlp_norm)).chunk(2, -1)
            x += layer.down((fused.compiled(gated) if compiles else gated)(gate, up))
        return self.head(self._norm(x, self.norm)).float()

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return rms_norm(x, [x.shape[-1]], weight, self.eps)


def _rotated(qk: Tensor, cos: Tensor, sin: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(qk * cos, qk.roll(qk.shape[-1] // 2, -1), sin, out=out)


def _merged(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.detach()
    return weight + layer.get_delta_weight("default") if hasattr(layer, "lora_A") else weight
