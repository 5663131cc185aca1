"""Finding the final answer in a worked solution."""

import re

_LINE = re.compile(r"^[ \t*#]*(?:final )?answer[ \t*]*:[ \t*]*(\S.*)", re.IGNORECASE | re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")


def last_box(text: str) -> str:
    """What the last `\\boxed{...}` holds; empty if there is none, or it is never closed."""
    start, depth = max((box.end() for box in _BOX.finditer(text)), default=len(text)), 1
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[start : brace.start()].strip()
    return ""


def stated_answer(text: str, boxed: bool) -> str:
    """The last line that begins "Answer:". With `boxed`, a box comes first."""
    return (last_box(text) if boxed else "") or "".join(_LINE.findall(text)[-1:]).strip()
