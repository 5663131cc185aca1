"""Text to tokens and back. Only the chat template may produce special tokens; all other text stays text."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from unstuck.errors import InputError
from unstuck.models.families import STOCK, Family

_SLOT = "\0"

# A masked LM has no template of its own. These are the markers that the dllm-hub ModernBERT chat models learnt.
_MARKED_TURNS = (
    "{% for message in messages %}{% set tag = 'SYS' if message.role == 'system' else 'Question' %}"
    "[{{ tag }}]\n{{ message.content }}\n[/{{ tag }}]\n\n{% endfor %}[Answer]{{ '\n' }}"
)


def read_tokenizer(folder: Path, family: Family) -> PreTrainedTokenizerFast | None:
    """Always one of transformers' own classes, whatever class the folder names."""
    tokenizer: Any
    if family is STOCK and ((folder / "tokenizer.json").exists() or (folder / "vocab.txt").exists()):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    elif (folder / "tokenizer.json").exists():
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    elif family.architecture.startswith("qwen") and (folder / "vocab.json").exists():
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
    else:
        return None
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise InputError(f"its tokenizer, {type(tokenizer).__name__}, is not built on the tokenizers library")
    return tokenizer


class Chat:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, family: Family, control_ids: Iterable[int]) -> None:
        self.tokenizer, self.family = tokenizer, family
        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        # Some checkpoints leave their mask token unmarked, and text could then spell it.
        controls = filter(None, map(self._plain.id_to_token, control_ids))
        self._plain.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in controls])
        self._plain.encode_special_tokens = True
        # Most of a prompt's pieces were in the last prompt too.
        self.encode = lru_cache(maxsize=2**14)(self._encode)
        self.frame = lru_cache(maxsize=16)(self._frame)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._plain.decode(ids, skip_special_tokens=True))

    def _encode(self, text: str) -> tuple[int, ...]:
        # Lone surrogates, which JSON can carry, are no text to the tokenizer.
        return tuple(self._plain.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids)

    def _frame(self, system: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens before the user's text, and those after it up to the reply. `system` is our own text."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": _SLOT}]
        if not self.family.system_role:
            messages = [{"role": "user", "content": f"{system}\n\n{_SLOT}"}]
        template = None if self.tokenizer.chat_template else _MARKED_TURNS
        text = self.tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        before, after = f"{text}{self.family.prefill}".split(_SLOT)
        if template and self.tokenizer.cls_token:
            before = self.tokenizer.cls_token + before
        return (
            tuple(self.tokenizer.encode(before, add_special_tokens=False)),
            tuple(self.tokenizer.encode(after, add_special_tokens=False)),
        )
