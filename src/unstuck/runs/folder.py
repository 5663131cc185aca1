"""A folder that belongs to one run, and survives that run's death at any moment.

Whole files are replaced atomically. Logs only grow, a line at a time; a last line without its newline was cut
short, so readers pass over it and the next writer removes it.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from unstuck.errors import InputError
from unstuck.models.locate import without_base
from unstuck.runs.ranks import ALONE, Ranks

FORMAT = 1
Record = dict[str, Any]

_LOCK = ".lock"
_PARTIAL = ".partial"


@contextmanager
def open_run(
    folder: Path, command: str, identity: Record, sources: Record, about: Record | None = None, ranks: Ranks = ALONE
) -> Iterator[None]:
    """Start a run in `folder`, or take up the one there if its `identity` (sections of settings) is the same.

    `sources` say where the model and data were found. They may move between attempts; their versions may not change.
    `about` is stored for readers.
    """
    identity = json.loads(json.dumps(identity))
    if any(other != (folder, identity) for other in ranks.gather((folder, identity))):
        raise InputError("the ranks have different settings, data or models; give each the same command and files")
    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(_hold(folder, command, identity, sources, about or {})))
        if not all(ranks.gather((folder / "config.json").exists())):
            raise InputError(f"not every rank sees {folder}; put --out on a file system that all machines share")
        yield
        ranks.wait()


@contextmanager
def _hold(folder: Path, command: str, identity: Record, sources: Record, about: Record) -> Iterator[None]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --out names a folder")
    config = folder / "config.json"
    leftovers = {_LOCK, config.name + _PARTIAL}
    if config.exists():
        _check_same(folder, command, identity)
    elif folder.exists() and any(path.name not in leftovers for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files and no run; choose another --out")
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        if config.exists():  # again, since another run may have come and gone before the lock was ours
            _check_same(folder, command, identity)
        else:
            packages = {name: version(name) for name in ("unstuck", "torch", "transformers")}
            names = {key: None if value is None else str(value) for key, value in sources.items()}
            stored = {"format": FORMAT, "command": command, **identity, **about}
            write_json(config, stored | {"sources": names, "packages": packages})
        yield
    finally:
        lock.release()


def default_folder(name: str, identity: Record) -> Path:
    """The same settings give the same folder, so that repeating a command resumes it."""
    name = re.sub(r"[^\w-]+", "-", name)[:80]
    usual, baseless = (
        Path("runs") / f"{name}-{sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:8]}"
        for own in (identity, _baseless(identity))
    )
    return baseless if baseless.exists() else usual


def read_config(folder: Path) -> Record:
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
        later = config["format"] > FORMAT
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{folder} is no run folder: its config.json is missing, damaged or not a run's") from None
    if later:
        raise InputError(f"{folder} was written by a later unstuck; upgrade to open it")
    return config


def read_log(path: Path) -> Iterator[Record]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and line.strip():
                try:
                    yield dict(json.loads(line))
                except (ValueError, TypeError):
                    raise InputError(f"{path}, line {number} is damaged; delete that line to go on") from None


def append(path: Path, record: Record) -> None:
    with path.open("a+b") as file:
        if file.tell() and (file.seek(-1, os.SEEK_END), file.read())[1] != b"\n":
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        file.write(_line(record))


def append_in_turn(path: Path, record: Record, ranks: Ranks) -> None:
    """For a log that all ranks write."""
    with FileLock(path.with_name(f".{path.name}.lock")) if ranks.size > 1 else nullcontext():
        append(path, record)


def rewrite_log(path: Path, records: Iterable[Record]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(map(_line, records))


def write_json(path: Path, value: Record) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write a file under; it takes `path`'s place only once it is whole and on the disk."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """The same for a folder that does not exist yet."""
    yield (partial := start_folder(path))
    finish_folder(partial, path)


def start_folder(path: Path) -> Path:
    """A free name beside `path`."""
    partial = path.with_name(path.name + _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    return partial


def finish_folder(partial: Path, path: Path) -> None:
    for file in filter(Path.is_file, partial.rglob("*")):  # a tokenizer keeps further chat templates in a subfolder
        _flush(file)
    partial.rename(path)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _line(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _baseless(identity: Record) -> Record:
    """Format 1 also has runs that know an adapter by its own files alone."""
    model = identity.get("versions", {}).get("model")
    return identity | {"versions": identity["versions"] | {"model": without_base(model)}} if model else identity


def _check_same(folder: Path, command: str, identity: Record) -> None:
    stored = read_config(folder)
    if stored.get("command") != command:
        raise InputError(f"{folder} holds a run of `unstuck {stored.get('command')}`; choose another --out")
    if stored.get("versions") == (baseless := _baseless(identity)).get("versions"):
        identity = baseless
    for section, values in identity.items():
        for key in values | stored.get(section, {}):
            if (old := stored.get(section, {}).get(key)) != (value := values.get(key)):
                raise InputError(
                    f"{folder} holds a run with other {section} ({key} was {old!r}, and is now {value!r}); "
                    "choose another --out"
                )
