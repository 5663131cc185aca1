"""The `unstuck` command: parse flags, call the library, show progress. Nothing here imports torch up front."""

import atexit
import gc
import sys
import tomllib
from collections.abc import Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

import unstuck
from unstuck.analysis.settings import DiagnoseSettings, ReportSettings
from unstuck.cli import display
from unstuck.cli.plans import plan_evaluation, plan_sft, plan_training
from unstuck.cli.play import PlaySettings, play_by_hand
from unstuck.errors import CrashError, DivergenceError, InputError, first_line
from unstuck.evaluation.settings import EvalSettings
from unstuck.runs.folder import read_log
from unstuck.settings import Settings, describe
from unstuck.training.settings import SftSettings, TrainSettings

app = App(
    name="unstuck",
    help="Gets LLM agents out of their own mistakes.",
    version=unstuck.__version__,
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
)
Flags = Parameter(name="*")
Config = Annotated[Path | None, Parameter(help="A TOML file of the same settings. Flags override it.")]
DryRun = Annotated[bool, Parameter(negative=(), help="Check the settings and the data, and print the plan.")]


@app.command(name="eval")
def evaluate(
    *, flags: Annotated[EvalSettings | None, Flags] = None, config: Config = None, dry_run: DryRun = False
) -> int:
    """Play a task set under seeds and selectors, and report success, progress and retry rates."""
    settings = _merge(EvalSettings, config, flags)
    if dry_run:
        display.show_plan(plan_evaluation(EvalSettings.of(settings)))
        return 0
    with display.progress_bar("episodes") as progress:
        summary = unstuck.evaluate(**settings, progress=progress)
    display.show_summary(summary)
    return int(any(result["errors"] for result in summary["results"]))


@app.command
def train(
    *, flags: Annotated[TrainSettings | None, Flags] = None, config: Config = None, dry_run: DryRun = False
) -> int:
    """Improve a causal or a diffusion model by R3L, or by one of its baselines."""
    settings = _merge(TrainSettings, config, flags)
    if dry_run:
        display.show_plan(plan_training(TrainSettings.of(settings)))
        return 0
    with display.progress_bar("steps") as progress:
        summary = unstuck.train(**settings, progress=progress)
    display.show_training(summary)
    return int(summary["errors"] > 0)


@app.command
def sft(*, flags: Annotated[SftSettings | None, Flags] = None, config: Config = None, dry_run: DryRun = False) -> int:
    """Teach a diffusion or a causal model from an expert's play, or from transcripts."""
    settings = _merge(SftSettings, config, flags)
    if dry_run:
        display.show_plan(plan_sft(SftSettings.of(settings)))
        return 0
    with display.progress_bar("steps") as progress:
        folder = unstuck.sft(**settings, progress=progress)
    if errors := sum(line.get("errors", 0) for line in read_log(folder.parent / "metrics.jsonl")):
        display.say(f"{errors} episodes crashed and were left out.")
    display.say(f"The model is in {folder}")
    return int(errors > 0)


@app.command
def play(*, flags: Annotated[PlaySettings | None, Flags] = None, config: Config = None) -> int:
    """Play an environment yourself."""
    play_by_hand(PlaySettings.of(_merge(PlaySettings, config, flags)))
    return 0


@app.command
def diagnose(run: Path, /, *, flags: Annotated[DiagnoseSettings | None, Flags] = None, config: Config = None) -> int:
    """Test whether a model attends to its goal in the states where a run's agent repeated itself.

    Parameters
    ----------
    run
        A folder that eval or train wrote.
    """
    with display.progress_bar("states") as progress:
        result = unstuck.diagnose(run, **_merge(DiagnoseSettings, config, flags), progress=progress)
    display.show_diagnosis(result)
    return 0


@app.command
def report(*runs: Path, flags: Annotated[ReportSettings | None, Flags] = None, config: Config = None) -> int:
    """Write one HTML file that shows runs' results, loops, episodes and training curves, and opens offline.

    Parameters
    ----------
    runs
        Folders that eval, train or sft wrote, finished or not.
    """
    s = ReportSettings.of(_merge(ReportSettings, config, flags))
    display.say(f"The report is in {unstuck.report(runs, s.out, s.export)}")
    if s.export:
        display.say(f"Its tables and figures are in {s.export}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, TextIOWrapper):  # a finished run must not fail at printing ±
        sys.stdout.reconfigure(errors="replace")
    atexit.register(gc.freeze)  # a last collection would search all of torch's objects, for a second
    try:
        return int(app(argv, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        cause = error.__cause__
        return _fail(describe(cause) if isinstance(cause, ValidationError) else str(error), 2)
    except InputError as error:
        return _fail(str(error), 2)
    except KeyboardInterrupt:
        return _fail("interrupted; the same command goes on from what was finished", 130)
    except OSError as error:
        return _fail(f"{error}; once that is put right, the same command goes on from what was finished", 1)
    except (FloatingPointError, CrashError, DivergenceError) as error:
        return _fail(str(error), 1)


def _merge(kind: type[Settings], config: Path | None, flags: Settings | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if config is not None:
        try:
            stored = tomllib.loads(config.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot read {config}: {first_line(error)}") from None
        values = {key.lower().replace("-", "_"): value for key, value in stored.items()}
        if len(values) < len(stored):
            raise InputError(f"{config} gives one setting twice, in two spellings")
    return kind.of(values | (flags.given(kind) if flags else {})).given(kind)


def _fail(message: str, status: int) -> int:
    print(f"unstuck: {' '.join(message.split())}", file=sys.stderr)
    return status
