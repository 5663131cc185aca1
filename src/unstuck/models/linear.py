"""Matrix products on x86 CPUs, through oneDNN.

torch's default route is up to 2.4 times slower in float32 on AMD processors, and lays a bfloat16 weight out anew on
every call, which is most of the time of a product with few rows.
"""

from typing import Any

import torch
from torch import Tensor, nn

_LARGEST_PACKED = 500_000_000  # parameters of a model; packed weights are a second copy
_ROWS = 8192


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def training_dtype(device: torch.device) -> torch.dtype:
    """Of the arithmetic. Trained weights stay in float32, in which small updates are not lost."""
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32


class Linear(nn.Linear):
    """Takes a stock layer's place."""

    def forward(self, input: Tensor) -> Tensor:
        device = input.device.type
        if torch.is_autocast_enabled(device):
            input = input.to(torch.get_autocast_dtype(device))
        elif not (_on_onednn(self.weight) and input.ndim > 1 and input.numel()):
            return super().forward(input)
        elif not torch.is_grad_enabled():
            return _product(input, self.weight, self.bias)
        product: Tensor = _apply(input, self.weight)
        return product if self.bias is None else product + self.bias.to(input.dtype)


class _Trained(torch.autograd.Function):
    """A product in x's dtype. Autocast would keep a narrow copy of every weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _times(x, weight.to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (x, weight), (gradient,) = ctx.saved_tensors, gradients
        below = _times(gradient, weight.to(gradient.dtype))
        if x is None:
            return below, None
        x, by_output = x.flatten(0, -2).contiguous(), gradient.flatten(0, -2).T
        if weight.grad is None or len(weight) <= _ROWS:
            return below, _times(by_output, x)
        # A head's whole gradient would be the largest thing in memory, so it is added a few rows at a time.
        for total, part in zip(weight.grad.split(_ROWS), by_output.split(_ROWS), strict=True):
            total.add_(_times(part, x))
        return below, None


_apply: Any = _Trained.apply


class Matrix:
    """A layer whose weights no longer change."""

    def __init__(self, weight: Tensor, bias: Tensor | None, model_size: int) -> None:
        self._onednn = _on_onednn(weight)
        pack = self._onednn and model_size <= _LARGEST_PACKED
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 16) if pack else weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return (_product if self._onednn else nn.functional.linear)(x, self._weight, self._bias)


def speed_up(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def _on_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in _ONEDNN_TYPES


def _times(left: Tensor, right: Tensor) -> Tensor:
    """In bfloat16, torch takes oneDNN by itself."""
    return _product(left, right.T, None) if right.dtype == torch.float32 and _on_onednn(right) else left @ right


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


_X86 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
_ONEDNN_TYPES = [torch.float32, torch.bfloat16][: 1 + has_fast_bfloat16(torch.device("cpu"))] if _X86 else []
