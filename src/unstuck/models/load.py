"""Loads a checkpoint into a stock class, strictly: every tensor is accounted for."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, PretrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerFast as Tokenizer
from transformers.utils import logging as transformers_logging

from unstuck.errors import InputError, first_line, unknown
from unstuck.models.causal import CausalModel
from unstuck.models.chat import Chat, read_tokenizer
from unstuck.models.diffusion import DiffusionModel
from unstuck.models.families import CAUSAL, FAMILIES, LLAMA_LIKE, NO_MASK, SECTION, STOCK, Traits, identify
from unstuck.models.linear import has_fast_bfloat16
from unstuck.models.locate import base_of, locate, read_config
from unstuck.models.lora import merge_adapter
from unstuck.models.model import FORMAT
from unstuck.models.network import Network

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_SMALL_BYTES = 100_000_000  # below this, bfloat16 gains little, and float32 repeats better
# BERT's checkpoints carry the heads of its other pre-training task.
_UNUSED_HEADS = ("pooler.", "cls.seq_relationship.")


def load_model(name: str | Path, *, dtype: str = "auto", device: str = "auto") -> DiffusionModel | CausalModel:
    """Load a starter, a folder, a LoRA adapter's folder or a hub id. No code from the checkpoint ever runs."""
    wanted, where = named_dtype(dtype), choose_device(device)
    folder = base_of(named := locate(name))
    raw = read_config(folder)
    try:
        saved = raw.get(SECTION, {})
        if saved.get("format", FORMAT) > FORMAT:
            raise InputError("it was saved by a later unstuck; upgrade to open it")
        with _quiet():
            family_name, config, renames = identify(raw)
            family = FAMILIES.get(family_name, STOCK)
            size = sum(map(_checked_size, _weight_files(folder)))
            tokenizer = read_tokenizer(folder, family)
            if family_name == CAUSAL and not saved:
                traits = _causal_traits(folder, config, tokenizer)
            else:
                traits = _traits(family_name, raw, config, tokenizer)
            auto = AutoModelForCausalLM if traits.causal or config.model_type in LLAMA_LIKE else AutoModelForMaskedLM
            module = _read_weights(folder, auto, config, renames, wanted or _choose_dtype(where, size))
            if named != folder:
                merge_adapter(module, named)
        torch.nn.Module.to(module, where).eval()
    except (torch.OutOfMemoryError, MemoryError):
        raise InputError(
            f"the model in {named} does not fit the free memory; free some, or use a smaller one"
        ) from None
    except Exception as error:  # transformers and tokenizers report a damaged file in many ways
        raise InputError(f"cannot load the model in {named}: {first_line(error)}") from error
    network = Network(module, traits)
    if not network.shares:
        logging.getLogger(__name__).warning("%s models run on the plain path, with no caches", config.model_type)
    chat = None if tokenizer is None else Chat(tokenizer, family, {traits.mask_id, *traits.stop_ids} - {NO_MASK})
    return (CausalModel if traits.causal else DiffusionModel)(network, chat, saved.get("agent", {}), named)


def named_dtype(name: str) -> torch.dtype | None:
    """None for "auto"."""
    if name != "auto" and name not in DTYPES:
        raise unknown("dtype", name, ["auto", *DTYPES])
    return DTYPES.get(name)


def choose_device(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name == "auto" else torch.device(name)
    except RuntimeError:
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:N", "mps"]) from None
    if device.type != "cpu" and (device.type != best.type or (device.index or 0) >= torch.accelerator.device_count()):
        raise InputError(f"this machine's torch has no device {name!r}")
    return device


def _choose_dtype(device: torch.device, stored_bytes: int) -> torch.dtype:
    # Twice the memory of an 8B model is worse than slow arithmetic.
    worthwhile = stored_bytes > _SMALL_BYTES and (has_fast_bfloat16(device) or stored_bytes > 8e9)
    return torch.bfloat16 if worthwhile else torch.float32


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _checked_size(path: Path) -> int:
    if not path.exists():
        raise InputError(f"{path.name} is missing (only safetensors weights are read)")
    try:
        with safe_open(path, "pt"):
            return path.stat().st_size
    except SafetensorError as error:
        raise InputError(f"{path.name} is cut short or damaged ({error}); download it again") from None


def _read_weights(
    folder: Path, auto: Any, config: PretrainedConfig, renames: dict[str, str], dtype: torch.dtype
) -> PreTrainedModel:
    # The class itself, since an Auto class would read the folder's own `auto_map`.
    stock = auto._model_mapping[type(config)]
    module, report = stock.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        key_mapping=renames or None,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    faults = {
        "missing": sorted(report["missing_keys"]),
        "unexpected": sorted(key for key in report["unexpected_keys"] if not any(h in key for h in _UNUSED_HEADS)),
        "of the wrong shape": sorted(key for key, *_ in report["mismatched_keys"]),
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(f"tensor {keys[0]} is {fault}" + f", and {len(keys) - 1} more" * (len(keys) > 1))
    if config.tie_word_embeddings:  # even where the checkpoint also stores a head
        module.get_output_embeddings().weight = module.get_input_embeddings().weight
    assert isinstance(module, PreTrainedModel)
    return module


def _causal_traits(folder: Path, config: PretrainedConfig, tokenizer: Tokenizer | None) -> Traits:
    """Of `generation_config.json`, only the stop tokens count. A run's own settings say how to sample."""
    name = "generation_config.json"
    declared = [tokenizer.eos_token_id if tokenizer is not None else None, getattr(config, "eos_token_id", None)]
    declared += [read_config(folder, name).get("eos_token_id")] if (folder / name).exists() else []
    return Traits(CAUSAL, NO_MASK, _stop_ids(declared), config.max_position_embeddings, shift=True)


def _stop_ids(declared: list[Any]) -> tuple[int, ...]:
    """Each entry is an id, a list of ids or None."""
    stops = (stop for ids in declared for stop in (ids if isinstance(ids, list) else [ids]))
    return tuple(dict.fromkeys(stop for stop in stops if stop is not None))


def _traits(name: str, raw: dict[str, Any], config: PretrainedConfig, tokenizer: Tokenizer | None) -> Traits:
    if saved := raw.get(SECTION):
        return Traits(name, saved["mask_id"], tuple(saved["stop_ids"]), saved["context"], saved["shift"])
    family = FAMILIES.get(name, STOCK)
    known = {} if tokenizer is None else tokenizer.get_vocab()
    spelled = known.get(family.mask_token or str(tokenizer and tokenizer.mask_token))
    claims = {claim for claim in (raw.get("mask_token_id", family.mask_id), spelled) if claim is not None}
    if len(claims) != 1 or not 0 <= min(claims) < config.vocab_size:
        raise InputError(f"its config and tokenizer name no one mask token in the vocabulary (found {sorted(claims)})")

    stops = [known.get(family.end_of_turn or ""), raw.get("eos_token_id")]
    if tokenizer is not None:
        stops += [tokenizer.eos_token_id, tokenizer.sep_token_id]
        # dllm-hub's ModernBERT models pad their replies with [PAD].
        stops += [tokenizer.pad_token_id] * (family is STOCK)
    context = min(config.max_position_embeddings, family.context or 10**9)
    if family is STOCK and tokenizer is not None:  # RoBERTa counts two positions that no token can take
        context = min(context, tokenizer.model_max_length)
    return Traits(name, claims.pop(), _stop_ids(stops), context, family.shift)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' load report, since each fault in it becomes an error of one line here."""
    level, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
        if bars:
            transformers_logging.enable_progress_bar()
