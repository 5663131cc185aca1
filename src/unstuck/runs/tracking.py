"""Copies a run's figures to TensorBoard, W&B or trackio. The run folder stays the record, whatever becomes of them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from unstuck.errors import InputError, first_line, require
from unstuck.runs.folder import Record, read_config
from unstuck.runs.ranks import own_rank

Track = Callable[[int, Record], None]
"""Takes a step and its figures. Nested ones are named with a slash, and what is no number is left out."""


def require_tracker(name: str | None) -> None:
    if name:
        require(name, name)


@contextmanager
def tracking(name: str | None, folder: Path) -> Iterator[Track]:
    """For an open run. A resumed one goes on under the same name."""
    if name is None or own_rank():
        yield lambda step, figures: None
        return
    try:
        write, finish = _tensorboard(folder) if name == "tensorboard" else _service(name, folder)
    except Exception as error:  # such as a missing login
        raise InputError(f"cannot start {name}: {first_line(error)}") from None
    working = True

    def track(step: int, figures: Record) -> None:
        nonlocal working
        try:
            if working:
                write(step, dict(_numbers(figures)))
        except Exception as error:  # a dashboard must not end a run
            working = False
            logging.getLogger(__name__).warning("%s failed, and the run goes on without: %s", name, first_line(error))

    try:
        yield track
    finally:
        with suppress(Exception):
            finish()


def _tensorboard(folder: Path) -> tuple[Track, Callable[[], Any]]:
    from tensorboard.summary import Writer

    writer = Writer(str(folder / "tensorboard"))

    def write(step: int, figures: Record) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return write, writer.close


def _service(name: str, folder: Path) -> tuple[Track, Callable[[], Any]]:
    """trackio has W&B's three calls. They get the settings and the figures, and no text of any episode."""
    library, config = import_module(name), read_config(folder)
    # A new run in the same folder is another run.
    key = sha256(f"{folder.resolve()} {(folder / 'config.json').stat().st_mtime_ns}".encode()).hexdigest()[:8]
    title = folder.resolve().name
    known_as = {"id": key, "name": title} if name == "wandb" else {"name": f"{title}-{key}"}
    run = library.init(project="unstuck", config=config["settings"], resume="allow", **known_as)
    return lambda step, figures: run.log(figures, step=step), run.finish


def _numbers(figures: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name != "step":
            yield prefix + name, float(value)
