"""What `unstuck diagnose` and `unstuck report` take."""

from pathlib import Path

from unstuck.settings import Count, Machine, Name, Serving, Settings


class DiagnoseSettings(Machine, Serving):
    model: Name | None = None
    """The model to test. By default the run's own."""
    reference: Name | None = None
    """A second model. It chooses each state's other action, and is tested beside the first."""
    states: Count = 200
    """At most this many retry states, drawn at random."""
    turns: Count | None = None
    """The most recent turns that the prompt shows. By default as in play, which for a causal model is all."""
    data: Path | None = None
    """The environment's data, if it has moved since the run."""
    out: Path | None = None
    """The folder for diagnosis.json and diagnosis.png. By default the run's own."""


class ReportSettings(Settings):
    out: Path | None = None
    """The file to write; by default report.html."""
    export: Path | None = None
    """A folder for the tables as CSV and Markdown, and the figures as SVG and PNG."""
