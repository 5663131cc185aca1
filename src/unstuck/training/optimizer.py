"""The update, and a checkpoint from which it goes on exactly."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from unstuck.errors import InputError
from unstuck.runs.folder import replacing


class Optimizer:
    """AdamW; with `muon`, Muon for the layers' matrices, which teaches a small new model in far fewer steps."""

    def __init__(self, module: nn.Module, *, muon: bool, beta2: float, weight_decay: float) -> None:
        self.weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        for weight in self.weights.values():  # made once, or they would end up scattered among a pass's activations
            weight.grad = torch.zeros_like(weight)
        matrices = {name for name, weight in self.weights.items() if muon and weight.ndim == 2 and ".layers." in name}
        rest = [(name, weight) for name, weight in self.weights.items() if name not in matrices]
        adam = torch.optim.AdamW(rest, betas=(0.9, beta2), weight_decay=weight_decay, fused=True)
        self.parts: list[torch.optim.Optimizer] = [adam]
        if matrices:
            chosen = [(name, self.weights[name]) for name in sorted(matrices)]
            self.parts.append(torch.optim.Muon(chosen, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"))

    def step(self, lr: float) -> float:
        """Apply and clear the gradient; returns its norm."""
        norm = nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite; try a lower lr")
        for part in self.parts:
            part.param_groups[0]["lr"] = lr
            part.step()
            part.zero_grad(set_to_none=False)
        return float(norm)

    def save(self, path: Path, step: int) -> None:
        tensors = {"step": torch.tensor(step)} | {f"weight/{name}": w.detach() for name, w in self.weights.items()}
        for i, part in enumerate(self.parts):
            for j, state in part.state_dict()["state"].items():
                tensors |= {f"state/{i}/{j}/{key}": value for key, value in state.items()}
        with replacing(path) as partial:
            save_file(tensors, partial)

    def load(self, path: Path) -> int:
        """Returns the number of steps done."""
        try:
            tensors = load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}); delete it to start again") from None
        with torch.no_grad():
            for name, weight in self.weights.items():
                weight.copy_(tensors[f"weight/{name}"])
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in self.parts]
        for name, value in tensors.items():
            if name.startswith("state/"):
                _, i, j, key = name.split("/")
                states[int(i)].setdefault(int(j), {})[key] = value
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(part.state_dict() | {"state": state})
        return int(tensors["step"])
