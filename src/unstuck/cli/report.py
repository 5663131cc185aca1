"""`unstuck report`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unstuck.cli import display


def report(
    *runs: Annotated[Path, Parameter(help="Folders that eval, train or sft wrote, finished or not.")],
    out: Annotated[Path | None, Parameter(help="The file to write; by default report.html.")] = None,
    export: Annotated[
        Path | None, Parameter(help="A folder for the tables as CSV and Markdown, and the figures as SVG and PNG.")
    ] = None,
) -> int:
    """Write one HTML file that shows runs' results, loops, episodes and training curves, and opens offline."""
    from unstuck.analysis.report import report  # matplotlib would slow every command's start

    display.say(f"The report is in {report(runs, out, export)}")
    if export:
        display.say(f"Its tables and figures are in {export}")
    return 0
