"""From a model's name to its folder. This imports no torch, so that a wrong name is refused at once."""

import json
from hashlib import file_digest, sha256
from pathlib import Path
from time import monotonic
from typing import Any

from unstuck.errors import InputError, first_line
from unstuck.models.server import is_url

STARTERS = {f"starter-{kind}": Path(__file__).parents[1] / "starters" / kind for kind in ("diffusion", "causal")}
ADAPTER = "adapter_config.json"
_FILES = ["*.json", "*.safetensors", "*.jinja", "merges.txt"]  # never code, never pickles
_ON_BASE = " on base "
_QUIET = 2.0  # seconds before a download shows its progress


def find(name: str | Path) -> Path | None:
    """A starter, a model's folder, or a run folder that holds `final/`. None for a hub id."""
    if name in STARTERS:
        return STARTERS[str(name)]
    if is_url(name):
        raise InputError("this needs a model's weights, and a server's address serves only eval and diagnose")
    path = Path(name).expanduser()
    if path.is_dir():
        return path / "final" if (path / "final").is_dir() else path
    if path.exists():
        raise InputError(f"the model {name} is a file; name the folder that holds its config.json")
    if isinstance(name, Path) or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise InputError(f"no model {str(name)!r}: give a folder, a hub id (owner/name) or {' or '.join(STARTERS)}")
    return None


def locate(name: str | Path) -> Path:
    """The same, with a hub id downloaded."""
    if folder := find(name):
        return folder

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    shown = monotonic() + _QUIET

    class Late(tqdm):
        """The hub draws its bars even when every file is cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            untyped: Any = super()
            untyped.__init__(*args, **options | {"delay": _QUIET})

        def display(self, *args: Any, **options: Any) -> Any:  # a new description is drawn whatever the delay
            return monotonic() > shown and super().display(*args, **options)

    try:
        return Path(snapshot_download(str(name), allow_patterns=_FILES, ignore_patterns=["*/*"], tqdm_class=Late))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(f"no folder {name!r}, and the hub did not give it: {first_line(error)}") from None


def base_of(folder: Path) -> Path:
    """Where the whole weights are: for an adapter, in the model that it names."""
    if not (folder / ADAPTER).exists():
        return folder
    name = read_config(folder, ADAPTER).get("base_model_name_or_path")
    try:
        return locate(str(name))
    except InputError as error:
        raise InputError(f"the base model that {folder / ADAPTER} names is missing: {error}") from None


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the model's {folder / name}: {first_line(error)}") from None


def is_from_hub(folder: Path) -> bool:
    return folder.parent.name == "snapshots"


def version(folder: Path) -> str:
    """Changes whenever the model does. An adapter's is its own, followed by its base's."""
    return _ON_BASE.join(map(_own_version, dict.fromkeys([folder, base_of(folder)])))


def without_base(version: str) -> str:
    return version.partition(_ON_BASE)[0]


def _own_version(folder: Path) -> str:
    """The hub's commit, or a digest of the files."""
    if is_from_hub(folder):
        return folder.name
    total = sha256()
    for path in sorted(path for pattern in _FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            total.update(file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]
