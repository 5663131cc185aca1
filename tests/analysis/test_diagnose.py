import json
from pathlib import Path
from statistics import fmean, pstdev

import numpy as np
import pytest

from tests.tiny import write_causal
from unstuck import Agent, InputError, diagnose, evaluate
from unstuck.agent.local import DiffusionSpeaker
from unstuck.agent.speaker import Question
from unstuck.analysis.diagnose_states import retry_states
from unstuck.analysis.diagnose_statistics import statistics
from unstuck.cli import main
from unstuck.runs.folder import read_log, rewrite_log


@pytest.fixture
def run():
    """The expert's episodes, with a loop planted in each of the first three, as if the starter had played them."""
    evaluate(select="one-pass", limit=12, seeds=0, max_steps=2, out="run")
    records = list(read_log(Path("run/episodes.jsonl")))
    for number, record in enumerate(records):
        record["turns"] = record["turns"][:1] * (3 if number < 3 else 1)
    rewrite_log(Path("run/episodes.jsonl"), records)
    return records


def test_the_statistics_of_a_case_worked_out_by_hand():
    # Margins by goal, the true one first: (1, 3, -1), (-2, -2, -4) and (0, 0, 6).
    scores = np.array(
        [[[-5, -4], [-6, -3], [-2, -3]], [[-1, -3], [-2, -4], [-1, -5]], [[-3, -3], [-4, -4], [-9, -3]]], dtype=float
    )
    found = statistics(scores, [7, 7, 9])
    assert found["sigma"] == pytest.approx((2 + 1 + 3) / 3)
    assert found["flip_rate"] == pytest.approx(2 / 6)
    assert found["repeated"]["mean"] == pytest.approx([0, -1, -1])
    assert found["alternative"]["mean"] == pytest.approx([-1 / 3, -2 / 3, -2 / 3])
    # With two episodes, a quarter of the resamples hold only the first and a quarter only the second.
    assert found["sigma_interval"] == pytest.approx([1.5, 3])
    assert (found["repeated"]["low"], found["repeated"]["high"]) == ([0, -1, -6], [0, -1, 1.5])
    assert found["alternative"]["low"] == pytest.approx([-1 / 3, -4 / 3, -1 / 3 - 0.5])


@pytest.mark.parametrize("model", [None, "starter-causal"])
def test_a_run_is_diagnosed_from_summed_scores_under_eleven_goals(run, model):
    result = diagnose("run", model=model)
    assert (result["states"], result["episodes"], result["other_goals"]) == (6, 3, 10)
    (found,) = result["models"]
    margins = [[b - a for a, b in state] for state in found["scores"]]
    assert found["sigma"] == pytest.approx(fmean(pstdev(own[1:]) for own in margins))
    assert found["sigma"] > 0

    state, where = retry_states(Path("run/episodes.jsonl"), 200)[0][0], result["where"][0]
    pair = [where["repeated"], where["alternative"]]
    assert pair[0] == run[0]["turns"][0]["action"] != pair[1]
    assert pair[1] in run[0]["turns"][0]["valid_actions"]
    (alone,) = Agent(model or "starter-diffusion").speaker.score(
        [Question(state.situation, pair, state.seed)], "action"
    )
    assert found["scores"][0][0] == pytest.approx(np.multiply(alone.means, alone.lengths), abs=1e-3)
    assert json.loads(Path("run/diagnosis.json").read_text())["models"] == result["models"]
    assert Path("run/diagnosis.png").read_bytes().startswith(b"\x89PNG")


def test_masks_are_the_same_under_every_goal(run, monkeypatch):
    seen, queries = [], DiffusionSpeaker.queries
    monkeypatch.setattr(DiffusionSpeaker, "queries", lambda *args: seen.append(queries(*args)) or seen[-1])
    diagnose("run", states=1)
    assert len({tuple(own[0].ids) for own in seen}) == 11
    assert len({own[0].masks.tobytes() for own in seen}) == 1


def test_a_reference_chooses_the_alternative_and_is_tested_too(run, capsys):
    write_causal("chat", context=8192)
    assert (
        main(["diagnose", "run", "--model", "chat", "--reference", "starter-causal", "--states", "1", "--out", "d"])
        == 0
    )
    assert "starter-causal (reference)" in " ".join(capsys.readouterr().out.split())
    result = json.loads(Path("d/diagnosis.json").read_text())
    (state,), *_ = retry_states(Path("run/episodes.jsonl"), 1)
    (liked,) = Agent("starter-causal").speaker.score([Question(state.situation, state.alternatives, 0)], "action")
    assert result["where"][0]["alternative"] == state.alternatives[np.argmax(liked.means)]
    assert len(result["models"]) == 2


def test_a_run_without_retries_says_so(capsys):
    evaluate(select="expert", limit=3, seeds=0, out="run")
    assert main(["diagnose", "run"]) == 0
    assert "no retry states" in capsys.readouterr().out


def test_what_cannot_be_diagnosed_is_refused(run):
    with pytest.raises(InputError, match="no run folder"):
        diagnose("nowhere")
    config = json.loads(Path("run/config.json").read_text())
    for change, cause in (
        ({"versions": {"model": "other"}}, "has changed"),
        ({"sources": {"model": "http://localhost:1/v1"}}, "give its address"),
    ):
        Path("run/config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=cause):
            diagnose("run")
