"""From `--data` to the task files of each split: a file, a folder, or a data set on the hub."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from unstuck.envs.questions.quiz import Quiz
from unstuck.envs.tables import SUFFIXES, Names, Row, iter_rows
from unstuck.errors import InputError, first_line, unknown

HUB_IDS = {
    "gsm8k": "openai/gsm8k/main",
    "math500": "HuggingFaceH4/MATH-500",
    "minerva": "math-ai/minervamath",
    "olympiadbench": "math-ai/olympiadbench",
    "amc23": "math-ai/amc23",
    "aime24": "HuggingFaceH4/aime_2024",
    "dapo": "open-r1/DAPO-Math-17k-Processed/all",
}
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_SHARD = re.compile(r"[-_]?\d+(-of-\d+.*)?$")
_METADATA = ("dataset_info", "dataset_infos", "dataset_dict", "state")
_USUAL_FOLDERS = ("main", "default", "all", "data")


class FileQuiz(Quiz):
    """Questions from task files. With `data`, the files' splits take the place of the class's own."""

    question_names: Names
    answer_names: Names

    def __init__(
        self,
        protocol: str,
        max_steps: int | None,
        data: Path | None = None,
        question_column: str | None = None,
        answer_column: str | None = None,
    ) -> None:
        super().__init__(protocol, max_steps)
        self.question_names = (question_column,) if question_column else self.question_names
        self.answer_names = (answer_column,) if answer_column else self.answer_names
        self.files = _files(data) if data else {}
        if names := list(self.files):
            self.default_split = next((name for name in ("test", "validation") if name in names), names[0] or "test")
            self.training_split = "train" if "train" in names or len(names) > 1 else names[0] or "train"
            self.validation_split = next((name for name in ("validation", "test") if name in names), None)

    def rows(self, split: str) -> Iterator[tuple[str, Row]]:
        """Each with its task's id. Files of one split serve as any."""
        if len(self.files) == 1:
            prefix, (files,) = "", self.files.values()
        elif split in self.files:
            prefix, files = f"{split}/", self.files[split]
        else:
            raise unknown("split", split, self.files)
        columns = self.question_names, self.answer_names
        remedy = "; name the columns with --question-column and --answer-column"
        for number, row in enumerate(chain.from_iterable(iter_rows(file, columns, remedy) for file in files)):
            yield f"{prefix}{number}", row


def _files(data: Path) -> dict[str, list[Path]]:
    """By split. A single file's has no name."""
    path = data if data.exists() else _download(data)
    return {"": [path]} if path.is_file() else _splits(path)


def _splits(folder: Path) -> dict[str, list[Path]]:
    """A split is one file, or the numbered shards of one."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix().lower()
        if path.suffix.lower() in SUFFIXES and path.stem not in _METADATA and "/." not in f"/{name}":
            split = "".join(_SPLIT.findall(name)[-1:]) or _SHARD.sub("", path.stem) or "train"
            found["validation" if split in ("valid", "val", "dev") else split].append(path)
    if not found:
        raise InputError(f"{folder} holds no task file ({', '.join(SUFFIXES)})")
    for split, files in found.items():
        if len({(file.parent, _SHARD.sub("", file.stem), file.suffix) for file in files}) > 1:
            if usual := [folder / name for name in _USUAL_FOLDERS if (folder / name).is_dir()]:
                return _splits(usual[0])
            some = ", ".join(file.relative_to(folder).as_posix() for file in files[:4])
            raise InputError(f"{folder} holds several {split} sets ({some}); name one's file or folder with --data")
    if len(found) > 1 and not found.keys() & {"train", "test", "validation"}:
        raise InputError(f"{folder} holds several sets ({', '.join(found)[:200]}); name one's file with --data")
    return dict(found)


def _download(data: Path) -> Path:
    """`owner/name`, or `owner/name/folder` for one part of it. Only task files are fetched, and never a script."""
    parts = Path(HUB_IDS.get(str(data).lower(), data)).parts
    if data.is_absolute() or len(parts) < 2 or Path(parts[0]).exists() or data.suffix.lower() in SUFFIXES:
        raise InputError(f"{data} does not exist; give a task file, a folder, a hub id or one of {', '.join(HUB_IDS)}")

    from huggingface_hub import snapshot_download

    patterns = ["/".join([*parts[2:], f"*{suffix}"]) for suffix in SUFFIXES]
    try:
        return Path(snapshot_download("/".join(parts[:2]), repo_type="dataset", allow_patterns=patterns), *parts[2:])
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(f"no file {data}, and the hub did not give {'/'.join(parts)}: {first_line(error)}") from None
