"""FSDP2 under passes that differ from rank to rank.

FSDP2 usually gathers a layer at each forward pass and scatters its gradient at each backward one, so all ranks must
make the same passes. Ours walk trees of their own, or none. Here the hooks sit on holders that no pass calls. Every
rank computes with whole weights in the arithmetic's dtype, and adds up float32 gradients by itself. Once a step, a
layer at a time, those are reduced and scattered; the master weights and the optimizer's state exist only in shards.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from unstuck.runs.ranks import Ranks


class _Holder(nn.Module):
    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, x: Tensor) -> Tensor:
        return x + 0


class Shards:
    def __init__(self, module: Any, ranks: Ranks, dtype: torch.dtype) -> None:
        self._module, self._device = module, module.device
        mesh = init_device_mesh(self._device.type, (ranks.size,))  # named, since the default one can be a GPU's
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        layers = max((one for one in module.modules() if isinstance(one, nn.ModuleList)), key=len)
        self._holders: list[Any] = []
        taken: set[nn.Parameter] = set()
        for part in [*layers, module]:  # the last gets the embeddings, the final norm and the head
            holder = fully_shard(
                _Holder(part), mesh=mesh, mp_policy=policy, reshard_after_forward=False, ignored_params=set(taken)
            )
            holder.set_gradient_divide_factor(1.0)  # the loss already has the whole job's denominator
            holder.set_force_sum_reduction_for_comms(True)
            self._holders.append(holder)
            taken |= set(part.parameters())
        self.masters: dict[str, Any] = dict(module.named_parameters())

    def gather(self) -> None:
        """Give the module whole weights, from the shards as they are now."""
        for holder in self._holders:
            holder.reshard()
            holder.unshard()

    def open_gradients(self) -> None:
        """They take more memory than the weights, so they exist only during an update."""
        for weight in self._module.parameters():
            if weight.grad is None:
                weight.grad_dtype = torch.float32
                weight.grad = torch.zeros_like(weight, dtype=torch.float32)

    def reduce(self) -> None:
        """Sum all ranks' gradients into the masters', and free the whole weights."""
        self.open_gradients()
        for holder in self._holders:
            holder(torch.zeros(1, device=self._device, requires_grad=True)).sum().backward()
