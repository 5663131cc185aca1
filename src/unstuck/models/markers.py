"""The tokens that a chat template puts between messages.

A conversation is built from these and from the sampled ids, so no reply is ever encoded again. They are found by
rendering short conversations of placeholders.
"""

from dataclasses import dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from unstuck.errors import InputError, first_line

Ids = tuple[int, ...]
THINK, END_THINK = "<think>", "</think>"
_S, _U, _A, _V, _T = (f"\0{letter}\0" for letter in "SUAVT")
# Some templates state the date. A prompt must be the same on the day that a run is resumed.
_TODAY = date(2024, 7, 26)


@dataclass(frozen=True)
class Markers:
    start: Ids = ()
    """Before the system message."""
    to_user: Ids = ()
    """From the system message to the first of the user's."""
    to_guidance: Ids = ()
    """From the user's message to a further system message."""
    to_reply: Ids = ()
    to_answer: Ids = ()
    """To a reply that is to hold no thought."""
    to_old_reply: Ids | None = None
    """Where the template drops the thoughts of earlier turns: what stands before the rest of such a reply."""
    after_reply: Ids = ()
    """To the user's next message. The first token ends the reply."""
    opener: str = ""
    """What `to_reply` has already written of the reply."""


def read_markers(tokenizer: PreTrainedTokenizerFast) -> Markers:
    if not tokenizer.chat_template:
        raise InputError("the model has no chat template; use an instruct checkpoint, or --prompt compact to teach one")

    def render(*turns: tuple[str, str], **options: Any) -> str:
        messages = [{"role": role, "content": text} for role, text in [("system", _S), ("user", _U), *turns]]
        options |= {"add_generation_prompt": True, "tokenize": False, "strftime_now": _TODAY.strftime}
        return str(tokenizer.apply_chat_template(messages, **options))

    def between(text: str, first: str, second: str) -> str:
        return text[text.index(first) + len(first) : text.index(second)]

    try:
        first, later = render(), render(("assistant", f"{THINK}\n{_T}\n{END_THINK}\n\n{_A}"), ("user", _V))
        texts = {"start": first[: first.index(_S)], "to_user": between(first, _S, _U)}
        texts |= {"to_reply": first.partition(_U)[2], "after_reply": between(later, _A, _V)}
        if _T not in later:
            texts["to_old_reply"] = between(later, _U, _A)
        answer = render(enable_thinking=False).partition(_U)[2]
        texts["to_answer"] = answer + f"{END_THINK}\n\n" * answer.rstrip().endswith(THINK)
    except (TemplateError, ValueError) as error:
        raise InputError(f"the chat template takes no system, user and assistant turns: {first_line(error)}") from None
    try:
        guided = render(("system", _V))
        texts["to_guidance"] = between(guided, _U, _V)
    except (TemplateError, ValueError):
        guided = ""
    if not guided.endswith(_V + texts["to_reply"]):  # no later system message is allowed, so it joins the user's
        texts["to_guidance"] = "\n\n"
    ids: dict[str, Any] = {
        name: tuple(tokenizer.encode(text, add_special_tokens=False)) for name, text in texts.items()
    }
    return Markers(**ids, opener=THINK * texts["to_reply"].rstrip().endswith(THINK))
