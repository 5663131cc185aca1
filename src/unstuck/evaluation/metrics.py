"""Rates by selector, their spread over seeds, and paired differences between selectors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from unstuck.runs.folder import Record

RATES = ("success", "progress", "retry")
_RESAMPLES = 2000


def retry_turns(actions: Iterable[str]) -> list[tuple[int, ...]]:
    """The turns of each retry: one for a repeated action, two for a repeated pair."""
    played = list(actions)
    retries: list[tuple[int, ...]] = []
    i = 1
    while i < len(played):
        pair = played[i] != played[i - 1] and i >= 2 and played[i : i + 2] == played[i - 2 : i]
        if pair or played[i] == played[i - 1]:
            retries.append((i, i + 1) if pair else (i,))
        i += 2 if pair else 1
    return retries


def count_retries(actions: Iterable[str]) -> int:
    """Further complete occurrences of an action or of an alternating pair: AAAAAA has 5, and ABABABAB has 3."""
    return len(retry_turns(actions))


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


class Outcome(NamedTuple):
    """What the summary needs of an episode: little enough to keep for a run of any size."""

    select: str
    seed: int
    task: str
    crashed: bool
    rates: dict[str, float | None]
    steps: int
    tokens: int
    seconds: float
    solved_at: int | None = None
    """The attempt that succeeded, from 1."""


def outcome(record: Record, max_steps: int) -> Outcome:
    rates = {"success": record["success"], "progress": record["progress"], "retry": record["retries"] / max_steps}
    rates |= {"reward": record["reward"], "pass_at_1": record.get("pass_at_1")}
    costs = [turn["cost"] for turn in record["turns"]]
    tokens = sum(cost["proposal_tokens"] + cost["scoring_tokens"] for cost in costs)
    seconds = sum(cost["seconds"] for cost in costs)
    crashed = record["error"] is not None
    solved_at = next((n for n, attempt in enumerate([record, *record.get("later", ())], 1) if attempt["success"]), None)
    known_as = record["select"], record["seed"], record["task"]
    return Outcome(*known_as, crashed, rates, len(costs), tokens, seconds, solved_at)


def summarize(outcomes: Iterable[Outcome], selectors: Sequence[str], attempts: int = 1) -> Record:
    """Crashed episodes are counted, and left out of every rate. All but `success_within` is of first attempts."""
    by_select: dict[str, list[Outcome]] = {select: [] for select in selectors}
    for one in sorted(outcomes, key=lambda one: (one.seed, one.task)):
        by_select[one.select].append(one)
    differences = [
        {"select": b, "baseline": a} | {rate: _difference(by_select[b], by_select[a], rate) for rate in RATES}
        for a, b in combinations(selectors, 2)
    ]
    results = [_result(select, own) for select, own in by_select.items()]
    for result, own in zip(results, by_select.values(), strict=True) if attempts > 1 else ():
        solved = [one.solved_at or attempts + 1 for one in own if not one.crashed]
        result["success_within"] = [mean(at <= most for at in solved) for most in range(1, attempts + 1)]
    return {"results": results, "differences": differences}


def _result(select: str, outcomes: Sequence[Outcome]) -> Record:
    finished = [one for one in outcomes if not one.crashed]
    result: Record = {"select": select, "episodes": len(outcomes), "errors": len(outcomes) - len(finished)}
    for rate in RATES:
        by_seed = defaultdict(list)
        for (_, seed), value in _values(finished, rate).items():
            by_seed[seed].append(value)
        means = {str(seed): fmean(values) for seed, values in by_seed.items()}
        result[f"{rate}_rate"] = mean(means.values())
        result[f"{rate}_std"] = stdev(means.values()) if len(means) > 1 else None
        result[f"{rate}_by_seed"] = means
    steps = sum(one.steps for one in finished)
    return result | {
        "reward": mean(_values(finished, "reward").values()),
        "pass_at_1": mean(_values(finished, "pass_at_1").values()),
        "mean_steps": mean(one.steps for one in finished),
        "tokens_per_decision": sum(one.tokens for one in finished) / steps if steps else None,
        "seconds_per_decision": sum(one.seconds for one in finished) / steps if steps else None,
    }


def _difference(ours: Sequence[Outcome], theirs: Sequence[Outcome], rate: str) -> Record | None:
    """The mean paired difference with its 95% interval. Tasks are resampled whole, since their seeds are alike."""
    baseline = _values(theirs, rate)
    by_task = defaultdict(list)
    for key, value in _values(ours, rate).items():
        if key in baseline:
            by_task[key[0]].append(value - baseline[key])
    if not by_task:
        return None
    values, counts = np.unique([fmean(own) for own in by_task.values()], return_counts=True)
    # Few distinct values occur, so a resample is drawn as their counts, in memory that tasks do not grow.
    resampled = np.random.default_rng(0).multinomial(len(by_task), counts / len(by_task), _RESAMPLES)
    low, high = np.quantile(resampled @ values / len(by_task), [0.025, 0.975])
    return {"mean": float(counts @ values / len(by_task)), "low": float(low), "high": float(high)}


def _values(outcomes: Iterable[Outcome], rate: str) -> dict[tuple[str, int], float]:
    return {
        (one.task, one.seed): float(value)
        for one in outcomes
        if not one.crashed and (value := one.rates[rate]) is not None
    }
