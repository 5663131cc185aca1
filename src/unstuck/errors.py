"""The errors that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message is one line that names the cause; the command prints it and exits with 2."""


class CrashError(RuntimeError):
    """An environment fails so often that a run cannot go on."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the `known` ones."""
    names = list(known)
    close = get_close_matches(name.lower(), names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    return InputError(f"unknown {what} {name!r}; {hint}")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote as a cause."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
