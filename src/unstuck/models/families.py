"""How each family of checkpoints maps onto transformers' own classes, so that no remote code ever runs.

LLaDA and iLLaDA are Llama, Dream is Qwen2 and the dllm-hub MDLM is Qwen3, each with bidirectional attention.
"""

from dataclasses import dataclass, field
from typing import Any

from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from unstuck.errors import InputError

SECTION = "unstuck"
"""The key in `config.json` under which a model that we save records what it is."""

LLAMA_LIKE = ("llama", "qwen2", "qwen3", "smollm3")
CAUSAL, SCRATCH = "causal", "scratch"
NO_MASK = -1


@dataclass(frozen=True)
class Traits:
    """What makes a stack of layers this model."""

    family: str
    mask_id: int
    stop_ids: tuple[int, ...]
    """The first ends an assistant's turn."""
    context: int
    shift: bool = False
    """The prediction for position i is the output at i - 1."""

    @property
    def causal(self) -> bool:
        return self.mask_id == NO_MASK


@dataclass(frozen=True)
class Family:
    architecture: str
    mask_token: str | None = None
    mask_id: int | None = None
    """For checkpoints whose config does not say."""
    end_of_turn: str | None = None
    shift: bool = False
    context: int | None = None
    system_role: bool = True
    prefill: str = ""
    """Opens each reply."""
    keys: dict[str, str] = field(default_factory=dict)
    """Config key of the checkpoint -> transformers' key."""
    required: dict[str, Any] = field(default_factory=dict)
    """Options of the remote code that the stock class matches only at these values."""
    tensors: dict[str, str] = field(default_factory=dict)


_SHAPE_KEYS = (
    "attention_bias head_dim hidden_act hidden_size intermediate_size max_position_embeddings mlp_bias "
    "num_attention_heads num_hidden_layers num_key_value_heads rms_norm_eps rope_parameters rope_theta "
    "tie_word_embeddings vocab_size"
)
_SAME_KEYS = {key: key for key in _SHAPE_KEYS.split()}
_PLAIN = {"rope_scaling": None, "use_sliding_window": False}
_LLADA_OFF = (
    "alibi attention_layer_norm bias_for_layer_norm clip_qkv include_bias include_qkv_bias input_emb_norm "
    "multi_query_attention scale_logits"
)
_LLADA_LAYER = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}

FAMILIES = {
    "llada": Family(
        "llama",
        mask_token="<|mdm_mask|>",
        end_of_turn="<|eot_id|>",
        keys={
            "d_model": "hidden_size",
            "n_layers": "num_hidden_layers",
            "n_heads": "num_attention_heads",
            "n_kv_heads": "num_key_value_heads",
            "mlp_hidden_size": "intermediate_size",
            "embedding_size": "vocab_size",
            "max_sequence_length": "max_position_embeddings",
            "rope_theta": "rope_theta",
            "rms_norm_eps": "rms_norm_eps",
            "weight_tying": "tie_word_embeddings",
        },
        required={"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "rope": True}
        | dict.fromkeys(_LLADA_OFF.split(), False),
        tensors={
            r"^model\.transformer\.wte\.": "model.embed_tokens.",
            r"^model\.transformer\.ln_f\.": "model.norm.",
            r"^model\.transformer\.ff_out\.": "lm_head.",
        }
        | {
            rf"^model\.transformer\.blocks\.(\d+)\.{old}\.": rf"model.layers.\1.{new}."
            for old, new in _LLADA_LAYER.items()
        },
    ),
    "illada": Family(
        "llama",
        mask_token="<[MASK]>",
        mask_id=5,
        end_of_turn="<[EOS]>",
        system_role=False,
        prefill="</think>\n",
        keys=_SAME_KEYS,
        required=_PLAIN | {"layer_norm_eps": None},
    ),
    # Dream's config allows 131,072 positions, but it was trained on 2,048.
    "Dream": Family(
        "qwen2", "<|mask|>", None, "<|im_end|>", shift=True, context=2048, keys=_SAME_KEYS, required=_PLAIN
    ),
    "a2d-qwen3": Family("qwen3", "<|mask|>", 151669, "<|im_end|>", keys=_SAME_KEYS, required=_PLAIN),
}
STOCK = Family("")
"""Masked and causal LMs that transformers has itself, and models trained here from scratch."""


def identify(raw: dict[str, Any]) -> tuple[str, PretrainedConfig, dict[str, str]]:
    """From a `config.json`: the family's name, the stock config, and how to rename the tensors."""
    kind = raw.get("model_type")
    masked = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if SECTION in raw or masked or (kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and raw.get("is_causal", True)):
        name = raw[SECTION]["family"] if SECTION in raw else "masked-lm" if masked else CAUSAL
        return name, AutoConfig.for_model(**{key: raw[key] for key in raw.keys() - {"auto_map", SECTION}}), {}
    if kind not in FAMILIES:
        raise InputError(
            f"model_type {kind!r} is none that unstuck knows "
            "(LLaDA, iLLaDA, Dream, Qwen3 MDLM, or one of transformers' own masked or causal LMs)"
        )
    family = FAMILIES[kind]
    for key, value in family.required.items():
        if (raw.get(key, value) or None) != (value or None):
            raise InputError(f"config.json has {key} = {raw[key]!r}; only {value!r} is supported")
    settings = {ours: raw[theirs] for theirs, ours in family.keys.items() if raw.get(theirs) is not None}
    # transformers would fill these in with defaults, and the tensors' shapes would not give that away.
    for key in ("rms_norm_eps", "num_attention_heads", "rope_parameters" if "rope_parameters" in raw else "rope_theta"):
        if key not in settings:
            raise InputError(f"config.json gives no value for {key}")
    # A pad id would freeze that token's embedding in training, and these models pad with EOS.
    config = AutoConfig.for_model(family.architecture, **settings, pad_token_id=None, is_causal=False)
    return kind, config, family.tensors
