"""A new, untrained model: a small Llama with a byte-level BPE tokenizer of its own."""

from collections.abc import Iterable
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from unstuck.models.causal import CausalModel
from unstuck.models.chat import Chat
from unstuck.models.diffusion import DiffusionModel
from unstuck.models.draws import seeded
from unstuck.models.families import NO_MASK, SCRATCH, STOCK, Traits
from unstuck.models.network import Network

HEAD_SIZE = 32
CONTEXT = 1024
_VOCABULARY = 1024
# A word is the same token wherever it stands, which makes copying it easy to learn.
_WORDS = r" ?[\p{L}/]+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+"
# A reflection's keys, with the punctuation around them, and the labels of steps become one token each.
_JSON = r""""?[{,] ?"\w+": "?| ?#\d+"""


def new_model(
    texts: Iterable[str], causal: bool, width: int, layers: int, seed: int, device: torch.device
) -> DiffusionModel | CausalModel:
    tokenizer = _train_tokenizer(texts, f"{_JSON}|{_WORDS}" if causal else _WORDS)
    heads, context = width // HEAD_SIZE, CONTEXT * (2 if causal else 1)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        # Reading the cache is most of a small causal model's decoding.
        num_key_value_heads=heads // 2 if causal and heads % 2 == 0 else heads,
        max_position_embeddings=context,
        rope_theta=100_000.0 if causal else 10_000.0,
        attention_bias=causal,
        tie_word_embeddings=True,
        initializer_range=0.5 * width**-0.5,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        is_causal=causal,
    )
    with seeded(seed):
        module = AutoModelForCausalLM.from_config(config)
        _prime(module)
        if causal and layers > 1:
            _prime_induction(module)
    traits = Traits(SCRATCH, NO_MASK if causal else tokenizer.mask_token_id, (tokenizer.eos_token_id,), context, causal)
    kind = CausalModel if causal else DiffusionModel
    return kind(Network(module.to(device).eval(), traits), Chat(tokenizer, STOCK, []))


@torch.no_grad()
def _prime(module: PreTrainedModel) -> None:
    """Start with heads that find equal tokens and copy what they attend to.

    An agent mostly matches and copies names. From a plain random start, finding that out takes most of a short run.
    """
    weights = module.state_dict()
    for layer in range(module.config.num_hidden_layers):
        query, key, value, out = (weights[f"model.layers.{layer}.self_attn.{part}_proj.weight"] for part in "qkvo")
        query *= 1.7
        key *= 1.7
        group = len(query) // len(key)
        key[: len(key) // 2] = query.view(-1, group, HEAD_SIZE, query.shape[1])[:, 0].flatten(0, 1)[: len(key) // 2]
        out.copy_(value.view(-1, HEAD_SIZE, value.shape[1]).repeat_interleave(group, 0).flatten(0, 1).T / group)
        weights[f"model.layers.{layer}.mlp.down_proj.weight"].zero_()
    # Large embeddings keep a token's identity above what the layers add; the tied head's scale stays as it was.
    weights["model.embed_tokens.weight"] *= 8
    weights["model.norm.weight"] /= 8


@torch.no_grad()
def _prime_induction(module: Any) -> None:
    """Start with a way to find what followed a token earlier, such as the number after "mug".

    The first layer's last heads look one and two tokens back, by position alone. In the second layer, a head matches
    the current token against what the first of them wrote.
    """
    first, second = (layer.self_attn for layer in module.model.layers[:2])
    group, half, last = first.num_key_value_groups, HEAD_SIZE // 2, slice(-HEAD_SIZE, None)
    frequencies = module.model.rotary_emb.inv_freq
    fast = frequencies > 0.05  # the pairs of dimensions that tell near positions apart; the others can hold content
    first.k_proj.weight[last] *= 0.1
    first.k_proj.bias[last][:half] = 6.0 * fast
    heads = torch.arange(first.q_proj.out_features).view(-1, HEAD_SIZE)[-group:]
    for back, head in enumerate(heads, 1):
        first.q_proj.weight[head] *= 0.1
        first.q_proj.bias[head] = (
            6.0 * torch.cat([(back * frequencies).cos(), -(back * frequencies).sin()]) * fast.repeat(2)
        )
        first.o_proj.weight[:, head] = (
            1.6 * module.config.initializer_range * torch.randn(module.config.hidden_size, HEAD_SIZE)
        )
    content = 2.0 * (~fast).repeat(2)[:, None]
    second.q_proj.weight[heads[0]] = content * first.v_proj.weight[last]
    second.k_proj.weight[last] = content * first.o_proj.weight[:, heads[0]].T


def _train_tokenizer(texts: Iterable[str], words: str) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        special_tokens=["<|end|>", "<|mask|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", mask_token="<|mask|>")
