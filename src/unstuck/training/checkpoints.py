"""Named tensors on disk, in safetensors and never in a pickle: one process writes a file, and several a folder of
shards. torch.distributed.checkpoint reads either, under any number of ranks."""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from unstuck.errors import InputError, first_line
from unstuck.runs.folder import finish_folder, replacing, start_folder
from unstuck.runs.ranks import Ranks


def saved_in(folder: Path) -> list[Path]:
    """Oldest first. One that was still being written has another suffix."""
    return sorted(path for path in folder.glob("step-*") if path.suffix in ("", ".safetensors"))


def write(tensors: dict[str, Tensor], folder: Path, step: int, ranks: Ranks) -> None:
    path = folder / f"step-{step:08}"
    if ranks.size == 1:
        folder.mkdir(exist_ok=True)
        with replacing(path.with_suffix(".safetensors")) as partial:
            save_file(tensors, partial)
        return

    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    partial = ranks.first(lambda: start_folder(path))
    try:
        save(
            tensors,
            storage_writer=HuggingFaceStorageWriter(str(partial), save_distributed=True),
            process_group=ranks.group,
        )
    except CheckpointException as error:
        raise OSError(f"cannot write {path}: {_cause(error)}") from None
    ranks.first(lambda: finish_folder(partial, path))


def read(path: Path, like: Callable[[str, bool], Tensor]) -> dict[str, Tensor]:
    """`like` gives the tensor to fill for a name, whole or a shard, and is told whether that is a single number."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
    from torch.distributed.checkpoint.state_dict_loader import load

    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "torch.distributed is"
        )  # each rank reads its own part, with no word to others
        if path.is_file():
            Path(folder, path.name).symlink_to(path.resolve())
        reader = HuggingFaceStorageReader(folder if path.is_file() else str(path))
        try:
            found = reader.read_metadata().state_dict_metadata
            tensors = {name: like(name, not getattr(about, "size", ())) for name, about in found.items()}
            load(tensors, storage_reader=reader, no_dist=True)
            tensors["step"].item()
        except (SafetensorError, CheckpointException, LookupError) as error:
            raise InputError(f"{path} is damaged ({_cause(error)}); delete it to go on from the one before") from None
    return tensors


def remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_file():
            path.unlink()
        else:  # renamed first, so that half of it is never taken for a whole
            shutil.rmtree(path.rename(start_folder(path)))


def _cause(error: BaseException) -> str:
    failures = getattr(error, "failures", {})
    return first_line(next((cause for cause, _ in failures.values()), error))
