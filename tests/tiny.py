"""Tiny random checkpoints in each family's layout on disk, and a plain oracle for them."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedTokenizerFast

FAMILIES = ("llada", "illada", "Dream", "a2d-qwen3", "modernbert")
VOCABULARY = 272
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false and think %}<think>\n\n</think>\n\n{% endif %}"
)
# The first six tokens. The last is the mask, the second ends a text and the third a turn.
_SPECIAL = {
    "llada": "<|startoftext|> <|endoftext|> <|eot_id|> <|start_header_id|> <|end_header_id|> <|mdm_mask|>",
    "illada": "<[BOS]> <[PAD]> <[EOS]> <a> <b> <[MASK]>",
    "Dream": "<|im_start|> <|endoftext|> <|im_end|> <a> <b> <|mask|>",
    "a2d-qwen3": "<|im_start|> <|endoftext|> <|im_end|> <a> <b> <|mask|>",
    "modernbert": "[CLS] [PAD] [SEP] <a> <b> [MASK]",
}
_TEMPLATES = {
    "llada": "<|startoftext|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}",
    "illada": "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "<[BOS]>{{ m.role }}\n{{ m.content | trim }}<[EOS]>{% endfor %}<[BOS]>assistant{{ '\n' }}",
    "Dream": _CHATML,
    "a2d-qwen3": "{% set think = true %}" + _CHATML,
}
_LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "mlp.": "",
}


def write_checkpoint(folder, family, shards=1, context=4096):
    """Returns the same weights in a stock model with stock attention."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shape = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    shape |= {"num_attention_heads": 4, "max_position_embeddings": context}
    torch.manual_seed(0)
    if family == "modernbert":
        ids = {"cls_token_id": 0, "bos_token_id": 0, "pad_token_id": 1, "sep_token_id": 2, "eos_token_id": 2}
        stock = AutoModelForMaskedLM.from_config(AutoConfig.for_model(family, **shape, **ids, local_attention=12))
        config = stock.config.to_dict()
    else:
        shape |= {"num_key_value_heads": 2, "rope_theta": 5000.0, "rms_norm_eps": 1e-5}
        shape |= {"tie_word_embeddings": family in ("illada", "a2d-qwen3")} | (
            {"head_dim": 16} if "qwen" in family else {}
        )
        kind = {"Dream": "qwen2", "a2d-qwen3": "qwen3"}.get(family, "llama")
        stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape, is_causal=False))
        config = shape | {"model_type": family, "eos_token_id": 2 if family == "illada" else 1}
        config |= {} if family == "illada" else {"mask_token_id": 5}
    for weight in stock.parameters():  # large enough that attention matters, and no bias or norm is neutral
        weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 2 else 0.1)
    weights = {name: weight.detach().clone() for name, weight in stock.named_parameters()}
    if family == "llada":
        config = {"model_type": "llada", "d_model": 32, "n_layers": 3, "n_heads": 4, "n_kv_heads": 2, "mlp_ratio": 4}
        config |= {"mlp_hidden_size": 48, "embedding_size": VOCABULARY, "max_sequence_length": context}
        config |= {
            "rope_theta": 5000.0,
            "rms_norm_eps": 1e-5,
            "weight_tying": False,
            "mask_token_id": 5,
            "eos_token_id": 1,
        }
        for new, old in _LLADA_NAMES.items():
            weights = {name.replace(new, old): weight for name, weight in weights.items()}

    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    remote = {
        "auto_map": dict.fromkeys(
            ["AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM"], "remote.X"
        )
    }
    (folder / "config.json").write_text(json.dumps(config | remote))
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
    if shards == 1:
        files = dict.fromkeys(weights, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    for file in set(files.values()):
        save_file(
            {name: weight for name, weight in weights.items() if files[name] == file}, folder / file, {"format": "pt"}
        )
    _write_tokenizer(folder, family)
    return stock.eval()


CAUSAL = ("llama", "qwen2", "qwen3", "smollm3", "gpt2")
_PAST = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\n' }}"
)
_DROPPING = _PAST.replace("CONTENT", "m.content.split('</think>')[-1].lstrip() if m.role == 'assistant' else m.content")
TEMPLATES = {
    "keeps thoughts": _PAST.replace("CONTENT", "m.content"),
    "drops thoughts": _DROPPING,
    "opens a thought": _DROPPING + "<think>{{ '\n' }}",
}


def write_causal(folder, kind="llama", context=4096, template="keeps thoughts", dtype=torch.float32, **shape):
    """A stock causal checkpoint whose replies end at token 2 or 1. Returns the stock model."""
    shape = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4} | shape
    shape |= {"max_position_embeddings": context, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    if kind != "gpt2":
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": kind == "qwen3"}
    shape |= {"qwen3": {"head_dim": 16}, "smollm3": {"no_rope_layers": [1, 0, 1]}}.get(kind, {})
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape)).eval()
    for weight in stock.parameters():
        weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 2 else 0.1)
        weight.data = weight.data.to(dtype)
    stock.generation_config.update(eos_token_id=[2, 1], do_sample=True, top_k=1)
    stock.save_pretrained(folder)

    special = _SPECIAL["a2d-qwen3"].split()[:3]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "hel", "lo", "hello"]
    merges = [("h", "e"), ("he", "l"), ("l", "o"), ("hel", "lo")]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    roles = dict.fromkeys(["eos_token", "pad_token"], special[2])
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATES[template], **roles).save_pretrained(
        folder
    )
    return stock


def stock_log_probs(stock, context, reply, temperature=1.0):
    """One sequence, through transformers' own attention."""
    logits = stock(torch.tensor([[*context, *reply]])).logits[0, len(context) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(reply)), list(reply)]


def _write_tokenizer(folder, family):
    special = _SPECIAL[family].split()
    vocabulary = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    if family == "Dream":  # it has no tokenizer.json, and names a remote class
        (folder / "vocab.json").write_text(json.dumps(vocabulary))
        (folder / "merges.txt").write_text("#version: 0.2\n")
        settings = {"tokenizer_class": "DreamTokenizer", "auto_map": {"AutoTokenizer": ["remote.X", None]}}
        settings |= {
            "added_tokens_decoder": {i: {"content": token, "special": True} for i, token in enumerate(special)}
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _CHATML}))
        return
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special[:5])
    backend.add_tokens(special[5:])  # not marked as special
    roles = {"eos_token": special[2 if family == "illada" else 1]}
    if family == "modernbert":
        roles = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATES.get(family), **roles).save_pretrained(
        folder
    )


class Oracle:
    """Caching with no cache: the canvas is run as it was, and after it the tokens that are computed again.

    A mask keeps the first part from seeing the second, and the second from seeing its own stale copies.
    """

    def __init__(self, stock, shift):
        self.stock, self.shift = stock, shift

    @torch.no_grad()
    def logits(self, *passes):
        """Each pass is (ids, the positions that it computes). Returns the last one's predictions by position."""
        ids, positions, sees, newest = [], [], [], {}
        for canvas, fresh in passes:
            newest |= {position: len(ids) + i for i, position in enumerate(fresh)}
            ids += [canvas[position] for position in fresh]
            positions += fresh
            sees += [list(newest.values())] * len(fresh)
        mask = torch.zeros(len(ids), len(ids), dtype=torch.bool)
        for row, columns in enumerate(sees):
            mask[row, columns] = True
        mask, where = mask[None, None], torch.tensor([positions])
        if self.stock.config.model_type == "modernbert":
            near = (where[0, :, None] - where[0]).abs() <= self.stock.config.local_attention // 2
            mask = {"full_attention": mask, "sliding_attention": mask & near}
        logits = self.stock(torch.tensor([ids]), attention_mask=mask, position_ids=where).logits[0]
        return {position: logits[newest[max(position - self.shift, 0)]] for position in fresh}
