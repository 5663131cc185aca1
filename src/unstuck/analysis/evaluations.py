"""The report's sections on evaluations. Runs share a section only if they played the same tasks by the same rules,
and no figure pools two runs."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations

from unstuck.analysis import evaluation_figures as figures
from unstuck.analysis.arms import Arm, Difference
from unstuck.analysis.parts import Cell, Chart, Column, Section, Table, percent, shorten
from unstuck.analysis.published import beside_evaluations
from unstuck.analysis.runs import Run
from unstuck.analysis.style import colour
from unstuck.evaluation.metrics import RATES, Outcome, mean, summarize
from unstuck.evaluation.settings import EvalSettings
from unstuck.runs.folder import Record

_OF_THE_PLAYER = EvalSettings.model_fields.keys() - {"env", "protocol", "split", "max_steps", "labels"}
_PROGRESS = {"subgoals": "Progress is a share of the subgoals. ", "score": "Progress is a share of the top score. "}
_ONE_CANDIDATE = ("sample", "one-pass", "expert")
_LOOPS = 3  # shown for each selector
_MOST_KINDS = 30  # that a figure has room for


def evaluation_sections(runs: Sequence[Run]) -> Iterator[Section]:
    alike = defaultdict(list)
    for run in runs:
        if run.command == "eval":
            rules = {key: value for key, value in run.settings.items() if key not in _OF_THE_PLAYER}
            alike[json.dumps([rules, run.config["versions"]["data"]], sort_keys=True)].append(run)
    for group in alike.values():
        played = [(run, select, tally) for run in group for select, tally in run.tallies.items() if tally.outcomes]
        arms = [
            Arm(run, select, tally, f"{select} · {shorten(run.name, 40)}" if len(group) > 1 else select, colour(number))
            for number, (run, select, tally) in enumerate(played)
        ]
        s, tasks = group[0].settings, len({one.task for arm in arms for one in arm.tally.outcomes})
        about = f"{tasks:,} tasks, {s['protocol']} protocol, at most {s['max_steps']} steps."
        if any(arm.attempts > 1 for arm in arms):
            about += " Figures are of first attempts, unless they name later ones."
        if arms:
            yield Section(
                " · ".join(filter(None, (s["env"], s.get("benchmark"), s["split"]))), about, _parts(arms, runs)
            )


def _parts(arms: Sequence[Arm], runs: Sequence[Run]) -> list[Table | Chart | None]:
    differences = [Difference(ours, theirs, _difference(ours, theirs)) for theirs, ours in _pairs(arms)]
    differences = [one for one in differences if one.rates["success"]]
    kinds = sorted({kind for arm in arms for kind in arm.kinds})
    progress = _PROGRESS.get(arms[0].run.config.get("progress_name", "subgoals"), "")
    rates = (
        f"Bars are means over seeds, and dots are the seeds. {progress}The retry rate is retries divided by the "
        "step budget."
    )
    paired = "Means over tasks of the difference on each, with 95% bootstrap intervals that resample whole tasks."
    by_step = "An episode that has ended keeps its last value. Loops are counted among the episodes still in play."
    warmed = figures.by_temperature(arms)
    return [
        Chart("Rates", rates, partial(figures.rates, arms)),
        Chart("How episodes end", "", partial(figures.ends, arms)),
        Chart("Step by step", by_step, partial(figures.by_step, arms)),
        Chart("Paired differences", paired, partial(figures.differences, differences)) if differences else None,
        _loops(arms),
        _ways_out(arms),
        _results(arms),
        *_later_attempts(arms),
        beside_evaluations(arms, runs),
        _differences(differences),
        Chart("By task type", "", partial(figures.by_kind, arms, kinds)) if 1 < len(kinds) <= _MOST_KINDS else None,
        _by_kind(arms, kinds) if len(kinds) > 1 else None,
        Chart("By temperature", "A line joins runs that differ in no other setting of the agent.", warmed)
        if warmed
        else None,
        _cost(arms),
    ]


def _later_attempts(arms: Sequence[Arm]) -> list[Table | Chart | None]:
    if not (retried := [arm for arm in arms if arm.attempts > 1]):
        return []
    most = max(arm.attempts for arm in retried)
    columns = [Column("selector"), Column("pivot"), *(Column(f"within {n + 1} %", ".1f") for n in range(most))]
    rows = [
        [arm.label, arm.run.settings["pivot"], *map(percent, arm.result["success_within"])]
        + [None] * (most - arm.attempts)
        for arm in retried
    ]
    note = "A failed attempt is taken back to its pivot and played on. This uses the reward, as a first attempt cannot."
    return [
        Chart("With later attempts", note, partial(figures.by_attempt, retried)),
        Table.of("Success with later attempts", "Episodes solved within so many attempts.", columns, rows),
    ]


def _pairs(arms: Sequence[Arm]) -> Iterator[tuple[Arm, Arm]]:
    """Baseline first: one agent's selectors with each other, and each selector with its first run. An arm that this
    leaves with no baseline and no rival gets the very first."""
    firsts = {arm.select: arm for arm in reversed(arms)}
    pairs = [
        (a, b)
        for a, b in combinations(arms, 2)
        if a.run is b.run or (a is firsts[b.select] if a.select == b.select else a.agent() == b.agent())
    ]
    yield from pairs
    yield from ((arms[0], arm) for arm in arms[1:] if not any(arm in pair for pair in pairs))


def _difference(ours: Arm, theirs: Arm) -> Record:
    same_seeds = set(ours.run.settings["seeds"]) == set(theirs.run.settings["seeds"])
    outcomes = [
        one._replace(select=name)
        for name, arm in (("theirs", theirs), ("ours", ours))
        for one in (arm.tally.outcomes if same_seeds else _over_seeds(arm.tally.outcomes))
    ]
    (difference,) = summarize(outcomes, ["theirs", "ours"])["differences"]
    return dict(difference)


def _over_seeds(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Each task's mean, so that runs with other seeds still pair by task."""
    by_task = defaultdict(list)
    for one in outcomes:
        if not one.crashed:
            by_task[one.task].append(one)
    for own in by_task.values():
        known = {rate: [value for one in own if (value := one.rates[rate]) is not None] for rate in own[0].rates}
        yield own[0]._replace(seed=0, rates={rate: mean(values) for rate, values in known.items()})


def _results(arms: Sequence[Arm]) -> Table | None:
    columns = [Column("run"), Column("model"), Column("temperature", "g"), Column("selector")]
    columns += [Column("episodes", ","), Column("errors", ",")]
    columns += [Column(name, ".1f") for rate in RATES for name in (f"{rate} %", f"{rate} sd")]
    columns += [Column("pass@1 %", ".1f"), Column("reward", ".3f")]
    rows = [
        [
            *(arm.run.name, arm.model, arm.temperature, arm.select, arm.result["episodes"], arm.result["errors"]),
            *(percent(arm.result[f"{rate}_{part}"]) for rate in RATES for part in ("rate", "std")),
            *(percent(arm.result["pass_at_1"]), arm.result["reward"]),
        ]
        for arm in arms
    ]
    note = "Crashed episodes are errors, and in no rate. With several seeds, sd is the standard deviation over them."
    return Table.of("Results", note, columns, rows)


def _differences(differences: Sequence[Difference]) -> Table | None:
    columns = [Column("selector"), Column("minus")]
    columns += [Column(f"{rate}{part}", "+.1f") for rate in RATES for part in ("", " low", " high")]
    rows = [
        [ours.label, theirs.label]
        + [percent(rates[rate] and rates[rate][part]) for rate in RATES for part in ("mean", "low", "high")]
        for ours, theirs, rates in differences
    ]
    return Table.of("Differences in points", "low and high bound the 95% interval.", columns, rows)


def _by_kind(arms: Sequence[Arm], kinds: Sequence[str]) -> Table | None:
    columns = [Column("task type"), Column("selector"), Column("episodes", ",")]
    rows = [
        [kind, arm.label, result["episodes"], *(percent(result[f"{rate}_rate"]) for rate in RATES)]
        for kind in kinds
        for arm in arms
        if (result := arm.kinds.get(kind))
    ]
    return Table.of("Rates by task type", "", columns + [Column(f"{rate} %", ".1f") for rate in RATES], rows)


def _loops(arms: Sequence[Arm]) -> Table | None:
    columns = [Column("selector"), Column("repeats"), Column("and sees, for example")]
    rows: list[list[Cell]] = [
        [
            arm.label,
            " ⇄ ".join(shorten(action, 100) for action in actions),
            loop.observation,
            loop.retries,
            loop.episodes,
        ]
        for arm in arms
        for actions, loop in sorted(arm.tally.loops.items(), key=lambda item: (-item[1].retries, item[0]))[:_LOOPS]
    ]
    return Table.of("Commonest loops", "", [*columns, Column("retries", ","), Column("episodes", ",")], rows)


def _ways_out(arms: Sequence[Arm]) -> Table | None:
    columns = [Column("selector"), Column("turns in loops", ",")]
    columns += [Column("nothing else was proposed %", ".1f"), Column("another candidate was passed over %", ".1f")]
    rows: list[list[Cell]] = [
        [arm.label, turns, percent(arm.tally.cornered / turns), percent(1 - arm.tally.cornered / turns)]
        for arm in arms
        if arm.select not in _ONE_CANDIDATE and (turns := arm.tally.looping.total())
    ]
    note = "Where nothing else was proposed, no selector can help: the model or its sampling has to change."
    return Table.of("Was there a way out?", note, columns, rows)


def _cost(arms: Sequence[Arm]) -> Table | None:
    columns = [Column("selector"), Column("steps an episode", ".1f"), Column("tokens a decision", ",.0f")]
    rows = [
        [arm.label, *(arm.result[key] for key in ("mean_steps", "tokens_per_decision", "seconds_per_decision"))]
        for arm in arms
    ]
    note = (
        "Tokens went through the model, to sample and to score. Seconds are a share of a batch, on the run's machine."
    )
    return Table.of("Cost", note, [*columns, Column("seconds a decision", ".4f")], rows)
