"""Whether two math answers are equal. All but `at_a_glance` runs in a worker, since sympy may never return."""

import re
from functools import lru_cache
from typing import Any

from unstuck.envs.questions.answers import last_box

_INTEGER = re.compile(r"-?(?:\d{1,30}|[1-9]\d{0,2}(?:,\d{3}){1,9})")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?)0*(\d{1,3})\b")
_PROSE = re.compile(r"(?:^I|(?<![\\\w{])[A-Za-z]{2,}) [A-Za-z]{2,}[ :]")
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:[./]\d+)?")
_SMALL = 1e-3


def at_a_glance(gold: str, answer: str) -> bool | None:
    """None unless the texts are the same, or both are integers."""
    if gold == answer:
        return True
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(answer):
        return int(gold.replace(",", "")) == int(answer.replace(",", ""))
    return None


def is_equal(gold: str, answer: str) -> bool:
    """`answer` is bare, or a solution that ends in a box, in `####` or in a sentence."""
    from math_verify import verify

    answer = answer.rpartition("####")[2].strip()
    if _plain(gold) == _plain(last_box(answer) or answer):
        return True
    wanted, given = _parse(_boxed(gold)), _parse(answer if last_box(answer) else _boxed(_last_value(answer)))
    if not verify(wanted, given, timeout_seconds=None):
        return False
    # math-verify rounds to six decimal places, under which 2.55e-10 equals 7e-9.
    ours, theirs = _value(wanted[0]), _value(given[0])
    return ours is None or theirs is None or abs(ours) > _SMALL or abs(theirs - ours) <= _SMALL * abs(ours)


def warm_up() -> None:
    is_equal(r"\frac{x}{2}", "0.5 x")


@lru_cache(maxsize=1024)
def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    text = _SCIENTIFIC.sub(r"\1 \\times 10^{\2\3}", text)
    # LaTeX alone: plain expressions would go through sympy's parser, which is built on eval.
    return list(parse(text, [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None))


def _boxed(text: str) -> str:
    return "\\boxed{" + re.sub(r"(?<!\\)\$", "", text).strip().removesuffix(".") + "}"


def _last_value(text: str) -> str:
    """Of a sentence, its last formula or else its last number."""
    if not _PROSE.search(text) or "\\text" in text:
        return text
    return str([text, *(re.findall(r"(?<!\\)\$([^$]+)\$", text) or _NUMBER.findall(text))][-1])


def _plain(text: str) -> str:
    """Words are the same in any letter case; single letters are variables."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text).replace("$", "").strip()
    return text.lower() if re.fullmatch(r"[A-Za-z ]{3,}", text) else text


def _value(parsed: Any) -> complex | None:
    try:
        return complex(parsed)
    except (TypeError, ValueError, OverflowError, AttributeError):
        return None
