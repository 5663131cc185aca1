"""From `module:factory` to an environment."""

import logging
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial, reduce
from hashlib import sha256
from importlib import import_module
from importlib.metadata import version
from inspect import getsourcefile
from pathlib import Path
from types import ModuleType
from typing import Any

from unstuck.envs.base import Env, refuse_extra
from unstuck.envs.own.adapter import Own
from unstuck.envs.own.reasoning import ReasoningGym
from unstuck.errors import InputError, first_line

# For these, what follows the colon is an id in the library's registry: its distribution, and how to make one.
_LIBRARIES: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "gymnasium": ("gymnasium", lambda library, name: library.make(name)),
    "gem": ("gem-llm", lambda library, name: library.make(name)),
    "reasoning_gym": ("reasoning-gym", lambda library, name: library.create_dataset(name, seed=0, size=100_000)),
}


def load_own(spec: Any, protocol: str | None, max_steps: int | None, given: dict[str, Any]) -> Env:
    name = spec.strip() if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    try:
        if isinstance(spec, str):
            factory, code = _find(name)
        elif callable(spec):
            factory, code = spec, _digest(spec)
        else:  # an instance, of which each episode in play needs a copy
            factory, code = partial(deepcopy, spec), _digest(type(spec))
        refuse_extra(name, factory, given, "give its factory that parameter")
        factory = partial(factory, **given)
        first = factory()
        if isinstance(first, Env):
            if protocol and protocol != first.protocol:
                raise InputError(f"{name} sets its own protocol, {first.protocol}; leave out --protocol")
            first.step_limit = max_steps or first.step_limit
            return first
        about = {"env": name, "code": code} | {key: str(value) for key, value in given.items()}
        if hasattr(first, "score_answer"):
            return ReasoningGym(protocol or "native", max_steps, first, about)
        return Own(protocol or "native", max_steps, factory, first, about)
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"cannot make the environment {name}: {type(error).__name__}: {first_line(error)}") from error


def _find(name: str) -> tuple[Callable[..., Any], str | None]:
    """The factory, and the version of its code."""
    library, _, entry = name.partition(":")
    if (library := library.replace("-", "_")) in _LIBRARIES:
        distribution, make = _LIBRARIES[library]
        try:
            module = _import_quietly(library)
        except ModuleNotFoundError:
            raise InputError(f"{library} is not installed; run: pip install {distribution}") from None
        return lambda: make(module, entry), version(distribution)

    where, _, entry = name.rpartition(":")
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"{where} does not exist")
    # As under `python -m`, the user's folder comes first.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    module = import_module(file.stem if file else where)
    if file and Path(module.__file__ or "").resolve() != file:
        raise InputError(f"another module is already called {file.stem}; rename {where}")
    factory: Any = reduce(getattr, entry.split("."), module)
    if not callable(factory):
        raise InputError(f"{name} is no class or function")
    return factory, _digest(factory)


def _import_quietly(library: str) -> ModuleType:
    """GEM would turn on every library's INFO messages with `basicConfig`, which leaves a root with a handler alone."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return import_module(library)
    finally:
        logging.root.removeHandler(placeholder)


def _digest(factory: Callable[..., Any]) -> str | None:
    """An edited environment is another one: its old episodes must not be taken up as if they were new."""
    try:
        return sha256(Path(getsourcefile(factory) or "").read_bytes()).hexdigest()[:16]
    except (TypeError, OSError):  # typed at a prompt, or compiled
        return None
