"""The errors that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class InputError(ValueError):
    """Bad input. The message is one line that names the cause; the command prints it and exits with 2."""


class CrashError(RuntimeError):
    """A simulator died or raised. It costs its episode; a run stops only where it cannot go on without."""


class DivergenceError(RuntimeError):
    """`restore` replayed an episode, and the simulator answered differently. The environment needs a `reset`."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the `known` ones."""
    names = list(known)
    close = get_close_matches(name.lower(), names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    return InputError(f"unknown {what} {name!r}; {hint}")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote as a cause."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(extra: str, *packages: str) -> None:
    """Refuse to go on without an extra's packages."""
    for package in packages:
        if find_spec(package) is None:
            raise InputError(f"{package} is not installed; in unstuck's folder, run: pip install '.[{extra}]'")
