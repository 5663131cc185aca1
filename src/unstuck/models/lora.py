"""LoRA adapters, through peft. It changes a model's layers in place, so everything else goes on using the model."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers import PreTrainedModel

from unstuck.errors import InputError
from unstuck.models.draws import seeded


def add_adapter(module: PreTrainedModel, rank: int, seed: int) -> Any:
    """Freeze the weights and add float32 adapters to all the layers' matrices. Returns what `save_adapter` takes."""
    from peft import LoraConfig, get_peft_model

    with seeded(seed):
        task = "CAUSAL_LM" if module.can_generate() else None
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task)
        return get_peft_model(module, config).eval()


def save_adapter(adapted: Any, base: str, folder: Path) -> None:
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(folder, save_embedding_layers=False)


def merge_adapter(module: PreTrainedModel, folder: Path) -> None:
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    config = LoraConfig.from_pretrained(str(folder))
    # megatron_config would make peft import a module that the adapter names.
    if config.peft_type != "LORA" or config.megatron_config:
        raise InputError("only plain LoRA adapters are read")
    config.base_model_name_or_path, config.init_lora_weights = None, True
    adapted: Any = get_peft_model(module, config)
    weights = load_file(folder / "adapter_model.safetensors")
    if odd := sorted(weights.keys() ^ get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()):
        raise InputError(f"tensor {odd[0]} is {'unexpected' if odd[0] in weights else 'missing'}")
    set_peft_model_state_dict(adapted, weights)
    adapted.merge_and_unload().requires_grad_()
