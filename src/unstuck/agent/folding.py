"""Says the same in fewer tokens, for the prompts of small models."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, takewhile

_FILLER = re.compile(r"\b(?:a|an|the|and|you)\b|(?<!\d)[,.]|[,.](?!\d)", re.IGNORECASE)
_RUN = re.compile(r"\b([a-z]+) \d{1,6}\b(?: \1 \d{1,6}\b)+")


@lru_cache(maxsize=4096)
def squeeze(text: str) -> str:
    return _RUN.sub(_fold_numbers, " ".join(_FILLER.sub(" ", text).split()))


def _fold_numbers(run: re.Match[str]) -> str:
    """ "shelf 4 shelf 3 shelf 2 shelf 7" becomes "shelf 2 - 4 7"."""
    numbers = sorted(map(int, run[0].split()[1::2]))
    words = [run[1]]
    for _, stretch in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        same = [str(number) for _, number in stretch]
        words += same if len(same) < 4 else [same[0], "-", same[-1]]
    return " ".join(words)


def fold_actions(actions: Sequence[str]) -> str:
    """Actions with one verb say their common start and end once: "take mug 1 pen 1 2 from desk 1"."""
    split = sorted(action.split() for action in actions if action.strip())
    return " ".join(_fold_verb(tuple(map(tuple, same))) for _, same in groupby(split, key=lambda words: words[0]))


@lru_cache(maxsize=4096)
def _fold_verb(actions: tuple[tuple[str, ...], ...]) -> str:
    # A name and its number stay together.
    parts = [re.findall(r"\S+(?: \d+\b)?", " ".join(words)) for words in actions]
    start = _common_start(parts)
    end = _common_start([words[len(start) :][::-1] for words in parts])[::-1]
    middles = " ".join(word for words in parts for word in words[len(start) : len(words) - len(end)])
    return " ".join(filter(None, [*start, _RUN.sub(_fold_numbers, middles), *end]))


def _common_start(lists: Sequence[list[str]]) -> list[str]:
    return [same[0] for same in takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))]
