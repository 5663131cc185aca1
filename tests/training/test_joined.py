"""Where the two methods meet: pivots from the reverse score, RL of a diffusion model, and retries at test time."""

from collections import Counter
from itertools import combinations
from math import comb
from pathlib import Path
from statistics import fmean

import pytest
import torch

from tests.tiny import write_checkpoint
from unstuck import Agent, InputError, evaluate, load_model, make_env, train
from unstuck.agent.decision import Decision
from unstuck.agent.episodes import EXPERT_POLICY, Episode, Script, play
from unstuck.agent.retries import Retrier
from unstuck.evaluation.metrics import retry_turns
from unstuck.models.masked import MaskedBatch
from unstuck.models.network import Rows
from unstuck.runs.folder import read_log
from unstuck.training.likelihoods import hide
from unstuck.training.losses import Objective, Trajectory
from unstuck.training.methods import METHODS
from unstuck.training.settings import TrainSettings
from unstuck.training.trainer import Trainer


@pytest.mark.parametrize("model", ["starter-causal", "starter-diffusion"])
def test_evidence_finds_a_planted_mistake_more_often_than_chance(model):
    def fetch_the_wrong_thing(env, situation):
        right = EXPERT_POLICY.act(env, situation)
        wrong = [one for one in situation.actions if one.startswith("take") and one.split()[1] not in situation.goal]
        return Decision(wrong[0]) if wrong and right.action.startswith("take") else right

    env, episodes, turns = make_env(protocol="r3l"), [], []
    for episode in play(
        env, Script(fetch_the_wrong_thing), [Episode(task, 0) for task in env.tasks("train")[:60]], 6, 60
    ):
        takes = [i for i, one in enumerate(episode.decisions) if one.action.startswith("take")]
        if takes and episode.decisions[takes[0]].action.split()[1] not in episode.task.goal:
            episodes.append(episode)
            turns.append(takes[0])
    plans = Retrier(Agent(model).speaker, None, "evidence").plan(episodes, must_fail=True)
    assert len(plans) > 15
    assert fmean(plan.retry.own_turn == turn for plan, turn in zip(plans, turns, strict=True)) > 0.5  # chance is 1/6


def test_the_mean_of_the_masked_loss_is_the_bound_over_all_masks():
    write_checkpoint("model", "llada")
    model, ids = load_model("model", device="cpu"), [9, 20, 31, 42, 53, 64]
    sizes = {size: list(combinations(range(3), size)) for size in (1, 2, 3)}
    exact = fmean(
        sum(
            model.score_span(ids, (3, 6), [[]], masks=[[i in hidden for i in range(3)]], exact=True)[0]
            for hidden in own
        )
        / comb(3, size)
        for size, own in sizes.items()
    )
    objective = Objective([Trajectory([hide(ids, 3, 3, seed)], 1.0) for seed in range(4000)], METHODS["r3l"], "cpu")
    log_probs = MaskedBatch(model.network, objective.branches).backward(objective)
    assert -float(objective(torch.arange(len(log_probs)), log_probs)) == pytest.approx(exact, rel=0.01)


def test_equal_masked_rows_go_through_once_and_give_the_gradient_of_stock_layers_row_by_row():
    write_checkpoint("model", "llada")
    network = load_model("model", device="cpu").network
    rows = [hide([9, 20, 31, 42, last], 2, 3, seed) for last in (53, 64) for seed in range(12)]
    weights, batch = torch.arange(sum(len(row.positions) for row in rows)).sin(), MaskedBatch(network, rows)
    assert batch.tokens <= 2 * 7 * 5  # three tokens have seven masks
    found = batch.backward(lambda numbers, own: (own * weights[numbers]).sum())
    ours = [weight.grad.clone() for weight in network.module.parameters()]

    network.module.zero_grad()
    for layer in network.module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = torch.nn.Linear
    plain = []
    for ids, hidden, _ in rows:
        shown = [network.traits.mask_id if i in hidden else token for i, token in enumerate(ids)]
        table = network.head(network.hidden(Rows.of([shown], network.device))[0]).log_softmax(-1)
        plain += [table[i, ids[i]] for i in hidden]
    (torch.stack(plain) @ weights).backward()
    torch.testing.assert_close(found, torch.stack(plain).detach(), atol=1e-4, rtol=1e-4)
    for own, weight in zip(ours, network.module.parameters(), strict=True):
        torch.testing.assert_close(own, weight.grad, atol=1e-3, rtol=1e-3)


def test_a_diffusion_base_and_its_retry_share_their_masks_and_successes_teach_the_goal():
    env, settings = make_env(protocol="r3l"), TrainSettings.of({"goal_share": 1, "max_steps": 8})
    trainer = Trainer(load_model("starter-diffusion", device="cpu"), env, settings, torch.float32)
    groups, shared = trainer.explore(0, env.tasks("train")[:6]), 0
    for group in groups:
        batch = trainer.credit.trajectories(group)
        episodes = [episode for attempt in group for episode in attempt.episodes]
        assert sum(one.role == "auxiliary" for one in batch) == sum(episode.reward >= 1 for episode in episodes)
        policies = iter(one for one in batch if one.role == "policy")
        for attempt in group:
            assert (attempt.review, attempt.retry is None) == (None, attempt.base.reward >= 1)
            base = next(policies).turns[0]
            if attempt.retry:
                retry, lengths = (
                    next(policies).turns[0],
                    {len(one.decisions[attempt.pivot].reply) for one in attempt.episodes},
                )
                assert base.ids[:-8] == retry.ids[:-8]
                assert len(lengths) > 1 or base.positions == retry.positions
                shared += len(lengths) == 1
    assert shared > 2


def test_an_update_raises_the_bound_of_what_was_rewarded():
    env, settings = make_env(protocol="r3l"), TrainSettings.of({"lr": 1e-5, "max_steps": 12, "goal_share": 0})
    trainer = Trainer(load_model("starter-diffusion", device="cpu"), env, settings, torch.float32)
    groups = trainer.explore(0, env.tasks("train")[:3])
    first, second = (trainer.update(0, groups)["loss"] for _ in range(2))
    assert second < first


@pytest.mark.parametrize("model", ["starter-causal", "starter-diffusion"])
def test_the_penalty_falls_on_each_repeat_once_and_leaves_other_turns_as_they_were(model):
    env, settings = make_env(protocol="agentboard"), {"max_steps": 12, "goal_share": 0}
    plain, strict = (
        Trainer(load_model(model, device="cpu"), env, TrainSettings.of(settings | more), torch.float32)
        for more in ({}, {"repeat_penalty": 7})
    )
    penalized = 0
    for group in plain.explore(0, env.tasks("train")[:4]):
        before, after = (
            Counter((repr(turn), one.advantage) for one in trainer.credit.trajectories(group) for turn in one.turns)
            for trainer in (plain, strict)
        )
        repeats = sum(
            turn >= episode.own_turn
            for attempt in group
            for episode in attempt.episodes
            for retry in retry_turns(decision.action for decision in episode.decisions)
            for turn in retry
        )
        assert [advantage for _, advantage in (after - before).elements()] == [-7] * repeats
        assert {turn for turn, _ in before - after} <= {turn for turn, _ in after - before}
        penalized += repeats
    assert penalized > 3


@pytest.mark.parametrize(("family", "more"), [("Dream", {"method": "grpo"}), ("modernbert", {"lora": 2})])
def test_other_families_are_trained_and_stay_what_they_were(family, more):
    write_checkpoint("start", family)
    small = {"steps": 1, "tasks": 1, "group": 2, "eval_tasks": 1, "max_steps": 2, "reply_tokens": 4}
    train("start", "countdown", **small, **more, out="run")
    assert load_model("run").network.traits == load_model("start").network.traits


@pytest.mark.parametrize("pivot", ["evidence", "random", "start"])
def test_another_pivot_keeps_the_reflection_as_guidance(pivot):
    env = make_env(protocol="r3l")
    trainer = Trainer(load_model("starter-causal", device="cpu"), env, TrainSettings(pivot=pivot), torch.float32)
    attempts = [one for group in trainer.explore(0, env.tasks("train")[:6]) for one in group if one.retry]
    assert all(one.retry.guidance.advice == one.review.reflection.improvement_suggestion for one in attempts)
    assert any(one.pivot != one.review.reflection.retry_from_step for one in attempts)
    assert any(one.pivot for one in attempts) == (pivot != "start")


@pytest.mark.parametrize("model", ["starter-causal", "starter-diffusion"])
def test_later_attempts_are_reported_apart_from_the_first(model):
    settings = {"protocol": "r3l", "limit": 24, "seeds": 0, "max_steps": 12}
    (once,), (thrice,) = (evaluate(model, **settings, attempts=n, out=str(n))["results"] for n in (1, 3))
    within = thrice.pop("success_within")
    assert once["success_rate"] == within[0] < within[1] <= within[2]
    assert {key for key in once if once[key] != thrice[key]} <= {"seconds_per_decision", "tokens_per_decision"}

    env = make_env(protocol="r3l")
    tasks = {task.id: task for task in env.tasks("test")[:24]}
    for record in read_log(Path("3/episodes.jsonl")):
        assert bool(record["later"]) != record["success"]
        actions = [turn["action"] for turn in record["turns"]]
        for attempt in record["later"]:
            actions[attempt["pivot"] :] = [turn["action"] for turn in attempt["turns"]]
            env.reset(tasks[record["task"]])
            assert [env.step(action) for action in actions][-1].success == attempt["success"]
    with pytest.raises(InputError, match="attempts was 3"):
        evaluate(model, **settings, out="3")


@pytest.mark.parametrize(
    ("call", "settings", "cause"),
    [
        (train, {"model": "starter-diffusion", "pivot": "reflection"}, "writes no reflection"),
        (train, {"model": "starter-diffusion", "method": "critique-grpo"}, "writes no reflection"),
        (train, {"model": "starter-diffusion", "sync": 2}, "sync must be 1"),
        (train, {"method": "grpo", "pivot": "start"}, "no such retries"),
        (evaluate, {"pivot": "start"}, "--attempts"),
        (evaluate, {"pivot": "reflection", "attempts": 2}, "choose another pivot"),
    ],
)
def test_what_does_not_go_together_is_refused(call, settings, cause):
    with pytest.raises(InputError, match=cause):
        call(**settings, out="run")
    assert not Path("run").exists()
