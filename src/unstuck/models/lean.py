"""The same functions as the stock layers', keeping half as much for the backward pass.

Autograd keeps the result of every small step. These keep their inputs alone, and work the rest out again.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from unstuck.models.fused import fuse


def make_lean(module: nn.Module) -> None:
    """For a Llama-like model."""
    for name, layer in module.named_modules():
        if name.endswith(("layernorm", ".norm")):
            layer.forward = MethodType(_norm, layer)
        elif name.endswith(".mlp"):
            layer.forward = MethodType(_mlp, layer)


def pick(logits: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
    """The log-probability of each row's target, in float32."""
    picked: Tensor = _Pick.apply(logits, targets, temperatures)
    return picked


def _norm(layer: Any, x: Tensor) -> Any:
    # Under autocast each product would otherwise make and keep a narrow copy of its own.
    narrow = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if narrow else x.dtype
    return _Norm.apply(x, layer.weight, layer.variance_epsilon, dtype)


def _mlp(layer: Any, x: Tensor) -> Any:
    return layer.down_proj(_Gate.apply(layer.gate_proj(x), layer.up_proj(x)))


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _gated_back(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(gradient * up, gate), silu(gate).mul_(gradient)


def _normed(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_() / x.shape[-1] + eps).rsqrt_()
    return (wide * scale).mul_(weight).to(dtype), scale


def _normed_back(gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    unit, gradient = x * scale, gradient.to(torch.float32, copy=True)
    both = (gradient * unit).flatten(0, -2)
    along = (both @ weight.float()).view_as(scale) / x.shape[-1]
    return gradient.mul_(weight).addcmul_(unit, -along).mul_(scale), both.sum(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Any:
        normed, scale = fuse(_normed, x.device, dtype)(x.detach(), weight.detach(), eps, dtype)
        ctx.save_for_backward(x, weight, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (gradient,), saved = gradients, (tensor.detach() for tensor in ctx.saved_tensors)
        return *fuse(_normed_back, gradient.device, gradient.dtype)(gradient, *saved), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Any:
        ctx.save_for_backward(gate, up)
        return fuse(gated, gate.device, gate.dtype)(gate.detach(), up.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (gradient,), saved = gradients, (tensor.detach() for tensor in ctx.saved_tensors)
        return fuse(_gated_back, gradient.device, gradient.dtype)(gradient, *saved)


class _Pick(torch.autograd.Function):
    """One float32 table serves both directions, so it can go backward only once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        table = logits.to(torch.float32, copy=True).div_(temperatures[:, None])
        chosen = table.sub_(table.amax(-1, keepdim=True)).gather(1, targets[:, None])[:, 0]
        total = table.exp_().sum(-1)
        ctx.kept = table, total, targets, temperatures
        return chosen - total.log()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (table, total, targets, temperatures), ctx.kept = ctx.kept, None
        gradient = (gradients[0] / temperatures)[:, None]
        return table.mul_(-gradient / total[:, None]).scatter_add_(1, targets[:, None], gradient), None, None
