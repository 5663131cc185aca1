"""A new, untrained diffusion model: a small Llama with a byte-level BPE tokenizer of its own."""

from collections.abc import Iterable

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from unstuck.models.chat import Chat
from unstuck.models.diffusion import DiffusionModel
from unstuck.models.families import STOCK, Traits
from unstuck.models.network import Network

HEAD_SIZE = 32
CONTEXT = 1024
_VOCABULARY = 1024
# A word is the same token wherever it stands, which makes copying it easy to learn.
_WORDS = r" ?[\p{L}/]+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+"


def new_model(texts: Iterable[str], width: int, layers: int, seed: int, device: torch.device) -> DiffusionModel:
    tokenizer = _train_tokenizer(texts)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_SIZE,
        max_position_embeddings=CONTEXT,
        rope_theta=10_000.0,
        tie_word_embeddings=True,
        initializer_range=0.5 * width**-0.5,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        is_causal=False,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = AutoModelForCausalLM.from_config(config)
    traits = Traits("scratch", tokenizer.mask_token_id, (tokenizer.eos_token_id,), CONTEXT)
    return DiffusionModel(Network(module.to(device).eval(), traits), Chat(tokenizer, STOCK, []))


def _train_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        special_tokens=["<|end|>", "<|mask|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", mask_token="<|mask|>")
