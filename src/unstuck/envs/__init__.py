"""Environments. Nothing here imports torch, and a simulator is imported only when it is asked for."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from unstuck.envs.base import Briefing, Env, Task, refuse_extra
from unstuck.errors import InputError, require, unknown
from unstuck.settings import Settings

# The class, and the packages of the extra that has the environment's name.
BUILT_IN = {
    "household": ("alfworld.household:Household", ()),
    "alfworld": ("alfworld.files:AlfWorld", ()),
    "scienceworld": ("scienceworld.env:ScienceWorld", ("scienceworld",)),
    "babyai": ("babyai.env:BabyAI", ("minigrid",)),
    "jericho": ("jericho.env:Jericho", ("jericho",)),
    "webshop": ("webshop.env:WebShop", ("bm25s", "rapidfuzz", "Stemmer")),
    "math": ("questions.math:Math", ("math_verify",)),
    "countdown": ("questions.countdown:Countdown", ()),
}
OPTIONS = ("data", "protocol", "labels", "max_steps", "question_column", "answer_column")
_SAMPLE = 10_000

EnvLike = str | Env | Callable[..., Any]
"""A name, an environment, or the class or factory of one of the user's own."""


def make_env(
    name: str | Callable[..., Any] = "household",
    *,
    data: str | Path | None = None,
    protocol: str | None = None,
    labels: str | Path | None = None,
    max_steps: int | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    training: bool = False,
) -> Env:
    """Build an environment. `max_steps` replaces the protocol's own step limit.

    The default protocol is agentboard where there is one, and else native. For `training`, r3l comes first.
    """
    paths = {key: Path(path).expanduser() for key, path in (("data", data), ("labels", labels)) if path}
    columns = {"question_column": question_column, "answer_column": answer_column}
    given: dict[str, Any] = paths | {key: column for key, column in columns.items() if column}
    protocol = protocol and protocol.strip().lower()
    if not isinstance(name, str) or ":" in name:
        from unstuck.envs.own.load import load_own

        return load_own(name, protocol, max_steps, given)

    if (key := name.strip().lower()) not in BUILT_IN:
        raise unknown("environment", name, [*BUILT_IN, "module:factory"])
    home, packages = BUILT_IN[key]
    require(key, *packages)
    module, _, entry = home.partition(":")
    kind = getattr(import_module(f"{__name__}.{module}"), entry)
    refuse_extra(key, kind, given, "for game files, use --env alfworld" if key == "household" else "leave it out")
    preferred = ("r3l", "agentboard", "native")[not training :]
    env: Env = kind(protocol or next(one for one in preferred if one in kind.protocols), max_steps, **given)
    return env


def open_env(env: EnvLike, s: Settings, **more: Any) -> AbstractContextManager[Env]:
    """A command's environment. One that the caller made stays open."""
    options = s.model_dump(include=set(OPTIONS))
    if not isinstance(env, Env):
        return closing(make_env(env, **options | more))
    if clash := s.model_fields_set & options.keys() - {"max_steps"}:
        raise InputError(f"{min(clash)} belongs to make_env when the environment is given as an object")
    return nullcontext(env)


def tasks_of(env: Env, split: str) -> Sequence[Task]:
    """A split, or a part of one, as in `train[:300]`."""
    part = re.fullmatch(r"(.*)\[(-?\d+)?:(-?\d+)?\]", split)
    name, start, stop = part.groups() if part else (split, None, None)
    if not (tasks := env.tasks(name)[int(start) if start else None : int(stop) if stop else None]):
        raise InputError(f"the split {split} has no tasks")
    return tasks


def briefings(env: Env, split: str, kinds: Iterable[str]) -> dict[str, Briefing]:
    """What an agent is told for each kind of task. Run folders do not hold that."""
    tasks, found = tasks_of(env, split)[:2000], {}
    examples = {task.kind: task for task in tasks}
    for kind in kinds:
        env.reset(examples.get(kind, tasks[0]))
        found[kind] = env.briefing()
    return found


def data_version(tasks: Sequence[Task]) -> str:
    """Changes when the tasks do. Runs resume by it, so the same tasks must give the same value in every release.

    Tasks that are made on demand, or have no digest, come from code and not from data. The first ones stand for all.
    """
    at_hand = tasks if isinstance(tasks, list) else tasks[:_SAMPLE]
    sample = [(task.id, task.goal, task.digest) for n, task in enumerate(at_hand) if n < _SAMPLE or task.digest]
    return sha256(repr((len(tasks), sample)).encode()).hexdigest()[:16]
