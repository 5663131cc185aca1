"""Finds the user's story files, and pairs them with AgentBoard's labels."""

from collections import Counter
from collections.abc import Sequence
from hashlib import md5
from pathlib import Path
from typing import NamedTuple

from jericho.defines import BINDINGS_DICT

from unstuck.envs.labels import Label
from unstuck.errors import InputError

MAX_BYTES = 1_000_000  # the Z-machine addresses 512 kB
REMEDY = "get jericho-game-suite from github.com/BYU-PCCL/z-machine-games, and name it with --data"
_SUFFIXES = {f".z{version}" for version in range(1, 9)}
_SUITES = [f"{above}jericho-game-suite" for above in ("", "*/", "jericho/*/", "data/jericho/*/")]
# In the order of its labels.
_AGENTBOARD_GAMES = (
    *("905", "acorncourt", "afflicted", "balances", "dragon", "jewel", "library", "omniquest", "reverb", "snacktime"),
    *("zenon", "zork1", "zork2", "zork3", "detective", "night", "pentari", "weapon", "huntdark", "loose"),
)


class Story(NamedTuple):
    id: str
    path: Path
    digest: str
    """The checksum by which Jericho recognises a build."""

    @property
    def game(self) -> str:
        """Jericho's name for it; empty for a build that it does not recognise."""
        return str(BINDINGS_DICT.get(self.digest, {}).get("name", ""))

    @property
    def walkthrough(self) -> list[str]:
        commands: str = BINDINGS_DICT.get(self.digest, {}).get("walkthrough", "")
        return commands.split("/") if commands else []


def find_stories(data: Path) -> list[Story]:
    """`data` is a story file, a folder of them, or a folder above Jericho's suite, such as AgentBoard's data."""
    if not data.exists():
        raise InputError(f"{data} does not exist; {REMEDY}")
    paths = [data] if data.is_file() else []
    for folder in ("", *_SUITES, "*"):
        # Archives made on a Mac have a hidden twin of each file.
        found = data.glob(f"{folder or '.'}/[!.]*")
        paths = paths or sorted(path for path in found if path.suffix.lower() in _SUFFIXES and path.is_file())
    if not paths:
        raise InputError(f"no story files (.z3, .z5, .z8) under {data}; {REMEDY}")
    builds = {_checksum(path): path for path in reversed(paths)}  # copies count once
    stems = Counter(path.stem for path in builds.values())
    return sorted(
        Story(path.stem if stems[path.stem] == 1 else f"{path.stem}-{digest[:8]}", path.resolve(), digest)
        for digest, path in builds.items()
    )


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            code = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not 64 < len(code) <= MAX_BYTES or not 1 <= code[0] <= 8:
        raise InputError(f"{path} is no Z-machine story file (.z3, .z5, .z8); unpack it if it is an archive or a Blorb")
    if len(code) < int.from_bytes(code[26:28]) * (2 if code[0] <= 3 else 4 if code[0] <= 5 else 8):
        raise InputError(f"{path} is shorter than its header says; download it again")
    return md5(code, usedforsecurity=False).hexdigest()


def by_game(labels: Sequence[Label]) -> dict[str, Label]:
    """A row names its game. Where none is named, AgentBoard's own rule holds: its 20 games, by position."""
    found: dict[str, Label] = {}
    for position, label in enumerate(labels):
        game = label.row.text(label.row.get(["additional_info.subtask", "subtask", "game"]) or "").lower()
        if not game and len(labels) != len(_AGENTBOARD_GAMES):
            raise label.row.error("the label names no game; put its name, such as zork1, in additional_info.subtask")
        game = "huntdark" if game == "darkhunt" else game or _AGENTBOARD_GAMES[position]  # AgentBoard's spelling
        if found.setdefault(game, label) is not label:
            raise label.row.error(f"a second label for {game}")
    return found
