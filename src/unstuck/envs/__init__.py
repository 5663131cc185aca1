"""Environments. Nothing here imports torch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from hashlib import sha256
from pathlib import Path

from unstuck.envs.alfworld.files import AlfWorld
from unstuck.envs.alfworld.household import Household
from unstuck.envs.base import Env, Task
from unstuck.errors import InputError, unknown
from unstuck.settings import Settings


def make_env(
    name: str = "household",
    *,
    data: str | Path | None = None,
    protocol: str = "agentboard",
    labels: str | Path | None = None,
    max_steps: int | None = None,
) -> Env:
    """Build an environment. `max_steps` replaces the protocol's own step limit."""
    if name == "alfworld":
        return AlfWorld(data, labels, protocol, max_steps)
    if name == "household":
        if data is not None or labels is not None:
            raise InputError("household is built in and takes no data or labels; for game files, use --env alfworld")
        return Household(protocol, max_steps)
    raise unknown("environment", name, ["household", "alfworld"])


def open_env(env: str | Env, s: Settings) -> AbstractContextManager[Env]:
    """A command's environment. One that the caller made stays open."""
    options = s.model_dump(include={"data", "protocol", "labels", "max_steps"})
    if not isinstance(env, Env):
        return closing(make_env(env, **options))
    if clash := s.model_fields_set & options.keys() - {"max_steps"}:
        raise InputError(f"{min(clash)} belongs to make_env when the environment is given as an object")
    return nullcontext(env)


def data_version(tasks: Sequence[Task]) -> str:
    """Changes when the tasks do. Only generated splits are longer than the sample, and their first tasks tell."""
    sample = [(task.id, task.goal, task.digest) for task in tasks[:10_000]]
    return sha256(repr((len(tasks), sample)).encode()).hexdigest()[:16]
