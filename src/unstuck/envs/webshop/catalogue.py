"""The products, their goals and the search index: built once in the user's cache, then memory-mapped."""

import json
import logging
import os
import shutil
import zlib
from array import array
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from random import Random

import numpy as np
from filelock import FileLock

from unstuck.envs.webshop.files import Files, Product, read_products
from unstuck.envs.webshop.goals import ENOUGH, Goal, count_synthetic, human_goal, synthetic_goal
from unstuck.envs.webshop.search import Index, indexed_text, write_index
from unstuck.errors import InputError, first_line

FORMAT = 1
"""Raise it when the same files would give another cache."""
MAX_GOALS = 100_000_000
_SHUFFLE_SEED = 233  # WebShop's, so that a goal has the same place here as there
_SLOW_BYTES = 50_000_000


class Catalogue:
    """Never changes, so clones share it. Products are known by their number in it."""

    def __init__(self, files: Files) -> None:
        folder = _cached(files)
        try:
            about = json.loads((folder / "about.json").read_text())
            self.version: str = about["version"]
            self.human: bool = about["human"]
            """Whether people wrote the goals."""
            self._records = np.memmap(folder / "products.bin", mode="r")
            self._offsets, self._first_goals, self._order = (
                np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("offsets", "first_goals", "order")
            )
            self.size, self.goals = len(self._offsets) - 1, len(self._order)
            self.index = Index(folder, self.size)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read the index ({first_line(error)}); delete {folder} to rebuild it") from None

    def product(self, number: int) -> Product:
        start, end = self._offsets[number : number + 2]
        return Product(*json.loads(zlib.decompress(self._records[start:end].data)))

    def goal(self, place: int) -> Goal:
        unshuffled = int(self._order[place])
        number = int(self._first_goals.searchsorted(unshuffled, side="right")) - 1
        make = human_goal if self.human else synthetic_goal
        return make(number, self.product(number), unshuffled - int(self._first_goals[number]))


def _cached(files: Files) -> Path:
    """A product file has one folder in the cache, which holds the index of its present state alone."""
    cache = os.environ.get("UNSTUCK_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "unstuck")
    home = Path(cache).expanduser() / "webshop" / _key(files.products.parent.resolve(), files.products.name)
    folder = home / _key(FORMAT, *((path.stat().st_size, path.stat().st_mtime_ns) for path in files if path))
    if folder.is_dir():
        return folder
    if (size := files.products.stat().st_size) > _SLOW_BYTES:
        notice = "indexing %s (%.1f GB) into %s; this is done once, and takes about a minute for each GB"
        logging.getLogger(__name__).warning(notice, files.products, size / 1e9, home)
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home.with_suffix(".lock")):
            if not folder.is_dir():  # another process may have built it meanwhile
                for stale in list(home.iterdir()):
                    shutil.rmtree(stale, ignore_errors=True)
                draft = home / "draft"
                draft.mkdir()
                try:
                    _build(files, draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise InputError(f"cannot write the index in {home}: {cause}; set UNSTUCK_CACHE to another folder") from None
    return folder


def _key(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]


def _build(files: Files, folder: Path) -> None:
    version = sha256()
    # Running totals, with an entry before each product and one after the last.
    offsets, human, synthetic = [0], [0], [0]

    def stored() -> Iterator[str]:
        with (folder / "products.bin").open("wb") as records:
            for product in read_products(files):
                record = json.dumps(product).encode()
                version.update(record)
                offsets.append(offsets[-1] + records.write(zlib.compress(record, 1)))
                human.append(human[-1] + len(product.human))
                synthetic.append(synthetic[-1] + count_synthetic(product))
                yield indexed_text(product)
        if not human[-1] + synthetic[-1]:
            raise InputError(f"no product in {files.products} has an instruction in {files.attributes.name}")

    write_index(stored(), folder)
    by_people = human[-1] >= min(ENOUGH, synthetic[-1])
    first_goals = human if by_people else synthetic
    if first_goals[-1] > MAX_GOALS:
        raise InputError(f"{files.products} gives over {MAX_GOALS:,} goals; put items_human_ins.json beside it")
    order = array("i", range(first_goals[-1]))
    Random(_SHUFFLE_SEED).shuffle(order)
    for name, values in ("offsets", offsets), ("first_goals", first_goals), ("order", order):
        np.save(folder / f"{name}.npy", np.asarray(values))
    (folder / "about.json").write_text(json.dumps({"version": version.hexdigest()[:16], "human": by_people}))
