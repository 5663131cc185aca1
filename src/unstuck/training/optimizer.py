"""The update from all ranks' gradients, and a checkpoint from which it goes on exactly."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unstuck.errors import InputError
from unstuck.runs.ranks import ALONE, Ranks
from unstuck.training import checkpoints


class Optimizer:
    """AdamW; with `muon`, Muon for the layers' matrices, which teaches a small new model in far fewer steps."""

    def __init__(
        self,
        module: nn.Module,
        *,
        muon: bool,
        beta2: float,
        weight_decay: float,
        ranks: Ranks = ALONE,
        sharded_in: torch.dtype | None = None,
    ) -> None:
        """With `sharded_in`, the module computes with weights of that dtype, and the float32 ones lie in shards."""
        self.ranks, self.shards = ranks, None
        if sharded_in is None:
            self.weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
            for weight in self.weights.values():  # made once, or they would end up scattered among activations
                weight.grad = torch.zeros_like(weight)
        else:
            from unstuck.training.sharding import Shards  # FSDP takes a second to import

            self.shards = Shards(module, ranks, sharded_in)
            self.weights = self.shards.masters
            self.shards.gather()
        matrices = {name for name, weight in self.weights.items() if muon and weight.ndim == 2 and ".layers." in name}
        rest = [(name, weight) for name, weight in self.weights.items() if name not in matrices]
        adam = torch.optim.AdamW(rest, betas=(0.9, beta2), weight_decay=weight_decay, fused=True)
        self.parts: list[torch.optim.Optimizer] = [adam]
        if matrices:
            chosen = [(name, self.weights[name]) for name in sorted(matrices)]
            self.parts.append(torch.optim.Muon(chosen, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"))

    def begin(self) -> None:
        """Before a step's first backward pass."""
        if self.shards:
            self.shards.open_gradients()

    def step(self, lr: float) -> float:
        """Sum the ranks' gradients, apply and clear them; returns the norm. Every rank calls this, work or none."""
        self.ranks.wait()
        if self.shards:
            self.shards.reduce()
        elif self.ranks.size > 1:
            for work in [torch.distributed.all_reduce(weight.grad, async_op=True) for weight in self.weights.values()]:
                work.wait()
        norm = _whole(nn.utils.clip_grad_norm_(self.weights.values(), 1.0))
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite; try a lower lr")
        for part in self.parts:
            part.param_groups[0]["lr"] = lr
            part.step()
            part.zero_grad(set_to_none=self.shards is not None)
        if self.shards:
            self.shards.gather()
        return float(norm)

    def masters(self) -> dict[str, Tensor]:
        """The float32 weights that the module lacks because they lie in shards. All ranks call; the first gets them."""
        whole = ((name, _whole(weight.detach())) for name, weight in self.weights.items() if self.shards)
        return {name: weight.cpu() for name, weight in whole if self.ranks.leads}

    def save(self, folder: Path, step: int, kept: int) -> None:
        tensors = {"step": torch.tensor(step)} | {f"weight/{name}": w.detach() for name, w in self.weights.items()}
        for i, part in enumerate(self.parts):
            for j, state in part.state_dict()["state"].items():
                tensors |= {f"state/{i}/{j}/{key}": value for key, value in state.items()}
        checkpoints.write(tensors, folder, step, self.ranks)
        self.ranks.first(lambda: checkpoints.remove(checkpoints.saved_in(folder)[:-kept]))

    def load(self, path: Path) -> int:
        """Returns the number of steps done."""

        def like(name: str, single: bool) -> Tensor:
            kind, *place = name.split("/")
            if kind == "weight":
                return self.weights[place[0]].detach()
            if single:
                return torch.zeros((), dtype=torch.int64 if kind == "step" else torch.float32)
            return torch.zeros_like(self.parts[int(place[0])].param_groups[0]["params"][int(place[1])])

        tensors = checkpoints.read(path, like)
        if missing := [name for name in self.weights if f"weight/{name}" not in tensors]:
            raise InputError(f"{path} lacks {missing[0]}; delete it to go on from the one before")
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in self.parts]
        for name, value in tensors.items():
            if name.startswith("state/"):
                _, i, j, key = name.split("/")
                states[int(i)].setdefault(int(j), {})[key] = value
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(part.state_dict() | {"state": state})
        if self.shards:
            self.shards.gather()
        return int(tensors["step"])


def should_shard(asked: bool | None, ranks: Ranks, full_weights: bool, small: bool) -> bool:
    """Sharding saves nothing on one rank, and little on adapters or a model that was trained here from scratch."""
    return ranks.size > 1 and full_weights and (not small if asked is None else asked)


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole
