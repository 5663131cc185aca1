"""Turns run folders into one HTML file that opens offline, and on request into files of its tables and figures."""

import re
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from unstuck.analysis.episodes import CHUNK, Episodes
from unstuck.analysis.evaluations import evaluation_sections
from unstuck.analysis.parts import Chart, Column, Section, Table
from unstuck.analysis.runs import Run, open_runs, read_logs, reading
from unstuck.analysis.training import total, training_sections
from unstuck.envs.base import one_line
from unstuck.errors import InputError
from unstuck.runs.folder import Record, replacing

_PAGE = Path(__file__).with_name("page")
_MARK = b'<meta name="generator" content="unstuck report">'
_EXPORTED = ".unstuck-report"  # lists the files of an export folder that are ours to replace


def report(
    runs: str | Path | Sequence[str | Path], out: str | Path | None = None, export: str | Path | None = None
) -> Path:
    """Write the report of one or more run folders to `out`, by default report.html, and return that path.

    `export` names a folder for each table as CSV and Markdown, and each figure as SVG and PNG. Only an earlier
    report's files are ever replaced.
    """
    opened = open_runs([Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)])
    if not opened:
        raise InputError("name at least one run folder")
    target, folder = _target(out, opened), None if export is None else Path(export).expanduser()
    if folder and folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --export names a folder")

    episodes, files = Episodes(), dict[str, bytes]()
    for run in opened:
        read_logs(run, episodes)
    with reading(", ".join(run.name for run in opened), "a config.json or a log is not as unstuck wrote it"):
        views = {
            "Evaluations": list(evaluation_sections(opened)),
            "Training": list(training_sections(opened)),
            "Runs": [Section("runs", "", [_overview(opened), _settings(opened)])],
        }
        forms = ("svg", "png") if folder else ("svg",)
        rendered = {
            name: [(section, _render(section, forms, files)) for section in sections]
            for name, sections in views.items()
            if sections
        }
    try:
        if folder:
            _export(files, folder)
        _write(target, opened, rendered, episodes, files)
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        raise InputError(f"cannot write to {error.filename}: {error.strerror}") from None
    return target


def _target(out: str | Path | None, runs: Sequence[Run]) -> Path:
    if out is None and any(Path.cwd().is_relative_to(run.folder) for run in runs):
        raise InputError("report.html would land inside the run's folder; name a file with --out")
    target = Path("report.html" if out is None else out).expanduser()
    if target.is_dir():
        raise InputError(f"{target} is a folder; --out names a file")
    if target.exists() and not _is_report(target):
        raise InputError(f"{target} exists and is no report; choose another --out")
    return target


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(200)


def _overview(runs: Sequence[Run]) -> Table | None:
    columns = [Column(name) for name in ("run", "command", "environment", "model", "state")]
    rows = [[run.name, run.command, run.settings["env"], run.model, _state(run)] for run in runs]
    return Table.of("Overview", "", columns, rows)


def _state(run: Run) -> str:
    if run.command == "eval":
        done = f"{sum(len(tally.outcomes) for tally in run.tallies.values()):,} episodes"
    elif run.finished:  # a budget of tokens may have ended it before its last step
        done = f"{len(run.steps):,} steps"
    else:
        done = f"{len(run.steps):,} of {run.settings['steps']:,} steps"
        if budget := run.settings.get("tokens"):
            done += f" and {total(run, 'tokens_generated'):,} of {budget:,} tokens"
    return done if run.finished else f"not finished: {done} so far"


def _settings(runs: Sequence[Run]) -> Table | None:
    flat = [
        run.settings
        | {f"{key} version": value for key, value in (run.config["versions"] | run.config["packages"]).items()}
        for run in runs
    ]
    names = dict.fromkeys(name for own in flat for name in own)
    rows = [[name, *(_setting(own.get(name)) for own in flat)] for name in names]
    columns = [Column("setting"), *(Column(run.name) for run in runs)]
    return Table.of("Settings", "", columns, [row for row in rows if any(row[1:])])


def _setting(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {own}" for key, own in value.items()]
    return "" if value is None else ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _render(section: Section, forms: Sequence[str], files: dict[str, bytes]) -> list[tuple[str, Table | Chart]]:
    """Each part with the name under which its forms were put into `files`."""
    named = []
    for part in filter(None, section.parts):
        if isinstance(part, Chart):
            title, made = f"{part.title} {part.axis and 'by'} {part.axis}", part.render(forms)
        else:
            title, made = part.title, {"csv": part.csv().encode(), "md": part.markdown().encode()}
        name = stem = "-".join(re.findall("[a-z0-9]+", f"{section.title[:60]} {title[-80:]}".lower()))
        number = 1
        while any(f"{name}.{form}" in files for form in made):
            name = f"{stem}-{(number := number + 1)}"
        files |= {f"{name}.{form}": content for form, content in made.items()}
        named.append((name, part))
    return named


def _export(files: dict[str, bytes], folder: Path) -> None:
    listing = folder / _EXPORTED
    ours = set(listing.read_text("utf-8", "replace").split()) if listing.exists() else set()
    if clash := [name for name in files if name not in ours and (folder / name).exists()]:
        raise InputError(f"{folder / clash[0]} exists and is from no report; choose another --export")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ({_EXPORTED: "\n".join(sorted(ours | files.keys())).encode()} | files).items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)


def _write(target: Path, runs: Sequence[Run], views: Record, episodes: Episodes, files: dict[str, bytes]) -> None:
    jinja = Environment(loader=FileSystemLoader(_PAGE), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    jinja.filters |= {"base64": lambda content: b64encode(content).decode(), "one_line": one_line}
    script = (_PAGE / "report.js").read_text("utf-8")
    pieces = jinja.get_template("report.html").generate(
        runs=runs,
        views=views,
        files=files,
        rows=episodes.rows,
        chunks=episodes.chunks(),
        chunk=CHUNK,
        script=script,
        script_hash=sha256(script.encode()).digest(),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)
