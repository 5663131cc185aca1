"""What the command shows. Text from models and users is never read as markup or as terminal control."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

from unstuck.evaluation.divergence import Divergence, find_divergence
from unstuck.runs.folder import Record, read_log
from unstuck.runs.ranks import own_rank

console = Console(markup=False, highlight=False, emoji=False, quiet=own_rank() > 0)


def say(text: str) -> None:
    console.print(_plain(text), soft_wrap=True)


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int, str], None]]:
    """A bar on standard error. It appears with the first report, so that bad input leaves only its one line."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn(unit)
    bar = Progress(
        *columns, TimeElapsedColumn(), TimeRemainingColumn(), console=Console(stderr=True), refresh_per_second=2
    )

    def report(done: int, total: int, note: str) -> None:
        if not bar.task_ids:
            bar.start()
            bar.add_task(note, total=total, completed=done)
        bar.update(bar.task_ids[0], total=total, completed=done, description=note)

    try:
        yield report
    finally:
        if bar.task_ids:
            bar.stop()


def show_summary(summary: Record) -> None:
    results, log = summary["results"], Path(summary["folder"]) / "episodes.jsonl"
    selectors = [result["select"] for result in results]
    if {"one-pass", "reverse"} <= set(selectors) and (found := find_divergence(log, "reverse", "one-pass")):
        _show_divergence(found)

    columns = {"success %": "success", "progress %": "progress", "retry %": "retry"}
    if summary["progress_name"] == "score":
        columns = {name.replace("progress", "score of maximum"): rate for name, rate in columns.items()}
    if unknown := all(result["progress_rate"] is None for result in results):
        columns = {name: rate for name, rate in columns.items() if rate != "progress" or summary["progress_name"]}
    cells = {
        name: [_rate(result[f"{rate}_rate"], result[f"{rate}_std"]) for result in results]
        for name, rate in columns.items()
    }
    if any(result["pass_at_1"] is not None for result in results):
        cells = {"pass@1 %": [_rate(one["pass_at_1"], None) for one in results], "any attempt %": cells["success %"]}
    if any(result["reward"] and abs(result["reward"] - result["success_rate"]) > 0.001 for result in results):
        cells["reward"] = ["unavailable" if one["reward"] is None else f"{one['reward']:.3f}" for one in results]
    table = _table("selector", "episodes", "errors", *cells)
    for result, *own in zip(results, *cells.values(), strict=True):
        table.add_row(result["select"], str(result["episodes"]), str(result["errors"]), *own)
    console.print(table)
    if any(result["success_std"] is not None for result in results):
        say("± is the standard deviation over seeds.")
    for result in results:
        if None not in (within := result.get("success_within", [None])):
            shares = ", ".join(f"{share:.1%} within {most}" for most, share in enumerate(within[1:], 2))
            say(f"With later attempts, {result['select']} solves {shares}.")
    if unknown and summary["progress_name"] == "subgoals" and any(one["success_rate"] is not None for one in results):
        say("Progress needs subgoal labels: give --labels.")
    for difference in summary["differences"]:
        if difference["baseline"] == selectors[0] and (gain := difference["success"]):
            say(
                f"Success of {difference['select']} minus {difference['baseline']}: {100 * gain['mean']:+.1f} points "
                f"(95% interval {100 * gain['low']:+.1f} to {100 * gain['high']:+.1f})"
            )
    if errors := sum(result["errors"] for result in results):
        first = next(record for record in read_log(log) if record["error"])
        say(f"{errors} episodes crashed and are in no rate. The first, {first['task']}: {first['error']}")
    say(f"The run is in {summary['folder']}")


def show_diagnosis(result: Record) -> None:
    if not result["states"]:
        say("This run has no retry states: its agent never repeated an action where it had another. Nothing to test.")
        return
    say(
        f"{result['states']} of {result['retry_states']} retry states, from {result['episodes']} episodes, "
        f"each under its own goal and {result['other_goals']} others"
    )
    table = _table("model", "σ", "95% interval", "flips %", "95% interval")
    for one in result["models"]:
        sigma, flips = (
            "{:.2f} to {:.2f}".format(*one["sigma_interval"]),
            "{:.1%} to {:.1%}".format(*one["flip_rate_interval"]),
        )
        table.add_row(_plain(one["model"]), f"{one['sigma']:.2f}", sigma, _rate(one["flip_rate"], None), flips)
    console.print(table)
    say("Low figures mean that the goal hardly moves the model's preference. The paper has 1.01 and 6.6% for LLaDA.")
    say(f"The plot is in {Path(result['folder']) / 'diagnosis.png'}")


def show_plan(plan: Record) -> None:
    for name, value in plan.items():
        say(f"{name}: {', '.join(map(str, value)) if isinstance(value, list | tuple) else value}")
    say("The settings and the data are in order. No weights were loaded, and nothing was written.")


def show_training(summary: Record) -> None:
    folder = Path(summary["folder"])
    say(f"{summary['steps']} steps, {summary['episodes']:,} episodes, {summary['tokens_generated']:,} tokens generated")
    if summary["before"]:
        before, after = (_rate(summary[when]["success_rate"], None) for when in ("before", "after"))
        tasks = f"{summary['after']['episodes']} {summary['eval_split']} tasks"
        say(f"Success on {tasks}: {before}% before, {after}% after")
        rewards = [summary[when]["reward"] for when in ("before", "after")]
        if None not in rewards and rewards != [summary[when]["success_rate"] for when in ("before", "after")]:
            say(f"Mean reward: {rewards[0]:.3f} before, {rewards[1]:.3f} after")
    else:
        say("There were no held-out tasks to evaluate on; name some with --eval-split.")
    if summary["errors"]:
        say(f"{summary['errors']} episodes crashed and were left out; see {folder / 'episodes.jsonl'}")
    say(f"The model is in {folder / 'final'}")


def _show_divergence(found: Divergence) -> None:
    episode, turns = found.episode, found.episode["turns"]
    turn = turns[found.step]
    say(f"\nOne decision where they differ: {episode['task']}, seed {episode['seed']}, step {found.step + 1}")
    say(f"  Goal: {episode['goal']}")
    if found.step:
        say(f"  So far: {', '.join(earlier['action'] for earlier in turns[: found.step])}")
    say(f"  Sees: {turns[found.step - 1]['observation'] if found.step else episode['opening']}")
    table = _table("candidate", "votes", "φ", "probability", "chosen by")
    for action, votes, phi, p in zip(
        *(turn[key] for key in ("candidates", "votes", "scores", "probabilities")), strict=True
    ):
        chooser = {turn["action"]: "reverse", found.other_action: "one-pass"}.get(action, "")
        table.add_row(_plain(action), str(votes), f"{phi:.3f}", f"{p:.2f}", chooser)
    console.print(table)
    ours, theirs = ("solved" if won else "did not solve" for won in (episode["success"], found.other_success))
    say(f"  In the end reverse {ours} the task, and one-pass {theirs} it.")


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for name in others:
        table.add_column(name, justify="right")
    return table


def _rate(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return "unavailable"
    return f"{100 * mean:.1f}" + ("" if spread is None else f" ± {100 * spread:.1f}")


def _plain(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
