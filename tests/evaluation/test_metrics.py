import numpy as np
import pytest

from unstuck import count_retries
from unstuck.evaluation.metrics import Outcome, summarize


@pytest.mark.parametrize(
    ("actions", "retries"),
    [
        ("", 0),
        ("A", 0),
        ("AAAAAA", 5),
        ("ABABABAB", 3),
        ("ABABA", 1),
        ("ABCABC", 0),
        ("AABB", 2),
        ("AABAB", 2),
        ("ABAC", 0),
    ],
)
def test_count_retries(actions, retries):
    assert count_retries(list(actions)) == retries


def episode(select, seed, task, success):
    rates = {"success": success, "progress": None, "retry": 0.1, "reward": success, "pass_at_1": None}
    return Outcome(select, seed, str(task), success is None, rates, 10, 50, 1.0)


def test_rates_are_means_over_seeds_and_leave_out_crashes():
    wins = {1: [True, True], 2: [True, False], 3: [False, None]}
    outcomes = [episode("a", seed, task, won) for seed, own in wins.items() for task, won in enumerate(own)]
    (result,) = summarize(outcomes, ["a"])["results"]
    assert (result["episodes"], result["errors"], result["progress_rate"]) == (6, 1, None)
    assert (result["success_rate"], result["success_std"], result["tokens_per_decision"]) == (0.5, 0.5, 5)


def test_the_paired_interval_matches_the_normal_one_and_counts_tasks_not_episodes():
    wins = np.random.default_rng(0).random((2, 400)) < [[0.4], [0.6]]
    outcomes = [
        episode("ab"[i], seed, task, bool(wins[i, task])) for i in (0, 1) for seed in (1, 2, 3) for task in range(400)
    ]
    (difference,) = summarize(outcomes, ["a", "b"])["differences"]
    gains = wins[1].astype(float) - wins[0]
    mean, margin = gains.mean(), 1.96 * gains.std() / 20
    assert (difference["select"], difference["baseline"]) == ("b", "a")
    assert difference["success"] == pytest.approx(
        {"mean": mean, "low": mean - margin, "high": mean + margin}, abs=0.006
    )
