"""What is trained, seen from the prompts and replies that really went through the sampler."""

from collections import Counter

import pytest
import torch

from unstuck import load_model, make_env
from unstuck.envs.alfworld.household import Household
from unstuck.models.engine import Engine
from unstuck.models.tree import Tree
from unstuck.training.logs import rollout_metrics
from unstuck.training.losses import Objective
from unstuck.training.methods import METHODS
from unstuck.training.settings import TrainSettings
from unstuck.training.trainer import Trainer


def explored(tasks=24, **settings):
    env = make_env(protocol="r3l")
    trainer = Trainer(load_model("starter-causal", device="cpu"), env, TrainSettings.of(settings), torch.float32)
    return trainer, trainer.explore(0, env.tasks("train")[:tasks])


def key(context, reply):
    return tuple(context), tuple(reply)


@pytest.fixture(scope="module")
def r3l():
    sampled, sample = {}, Engine.sample

    def spy(self, prompts, *rest):
        results = sample(self, prompts, *rest)
        sampled.update({key(prompt, own.replies[0]): own for prompt, own in zip(prompts, results, strict=True)})
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "sample", spy)
        trainer, groups = explored()
    assert sum(bool(attempt.pivot and attempt.improved) for group in groups for attempt in group) > 1
    return trainer, groups, sampled


def test_only_replies_from_the_pivot_on_are_trained_and_without_their_guidance(r3l):
    trainer, groups, sampled = r3l
    (hint,) = trainer.model.chat.encode(" hint")
    for group in groups:
        assert len(group) == 4
        batch = trainer.credit.trajectories(group)
        members = [(episode, attempt.pivot or 0) for attempt in group for episode in attempt.episodes]
        for (episode, pivot), trajectory in zip(members, [one for one in batch if one.role == "policy"], strict=True):
            assert [turn.reply for turn in trajectory.turns] == [one.reply for one in episode.decisions[pivot:]]
            for turn in trajectory.turns:
                assert hint not in turn.context
                assert episode.guidance or key(turn.context, turn.reply) in sampled
        auxiliary = [one for one in batch if one.role == "auxiliary"]
        assert len(auxiliary) == 2 * sum(attempt.improved for attempt in group)
        for reflection, retry in zip(auxiliary[::2], auxiliary[1::2], strict=True):
            assert (reflection.advantage, retry.advantage, len(reflection.turns)) == (1, 1, 1)
            assert all(turn.context.count(hint) == 1 for turn in retry.turns)
            assert all(key(turn.context, turn.reply) in sampled for turn in reflection.turns + retry.turns)


def test_a_retry_is_its_base_up_to_the_pivot_and_computes_none_of_that_again(r3l):
    trainer, groups, _ = r3l
    conversation = trainer.agent.speaker.prompter
    for group in groups:
        batch = iter(trainer.credit.trajectories(group))
        for attempt in group:
            base = next(batch)
            if attempt.retry is None:
                assert not attempt.review.reflection.asks_for_retry
                continue
            pivot, retry = attempt.pivot, attempt.retry
            assert next(batch).turns[0].context == base.turns[0].context
            guided, shared = conversation.prompt(retry.situations[pivot]), base.turns[0].context[:-1]
            assert guided[: len(shared)] == shared
            first = retry.decisions[pivot]
            assert first.cost.proposal_tokens < len(guided) - len(shared) + len(first.reply)

            env = make_env(protocol="r3l")  # the same rules and the same step budget, from the start
            steps = [env.reset(retry.task), *(env.step(decision.action) for decision in retry.decisions)]
            assert steps == retry.steps


def test_generated_tokens_count_reflections_and_no_prefix_twice(r3l):
    _, groups, _ = r3l
    attempts = [attempt for group in groups for attempt in group]
    decisions = {id(one): one for attempt in attempts for episode in attempt.episodes for one in episode.decisions}
    measured = rollout_metrics(groups)
    replies = [one.reply for one in decisions.values()] + [attempt.review.reply for attempt in attempts]
    assert measured["tokens_generated"] == sum(map(len, replies))
    assert measured["valid_reflections"] == measured["reviews"] == 96
    assert measured["retry_trigger_rate"] == len(measured["pivots"]) / 96


def test_each_ablation_changes_its_own_part_alone(r3l):
    def batch(trainer, groups):
        return [one for group in groups for one in trainer.credit.trajectories(group)]

    whole, no_credit, no_positive = batch(*r3l[:2]), batch(*explored(credit=False)), batch(*explored(positive=False))
    for other in (no_credit, no_positive):
        assert [one for one in other if one.role == "auxiliary"] == [one for one in whole if one.role == "auxiliary"]
    assert [one.advantage for one in no_credit] == [one.advantage for one in whole]
    assert sum(one.tokens for one in no_credit) > sum(one.tokens for one in whole)
    assert [one.turns for one in no_positive] == [one.turns for one in whole]
    assert (max(one.advantage for one in no_positive), max(one.advantage for one in whole)) == (1, 3)
    _, groups = explored(4, reflect=False)
    assert [attempt.review for group in groups for attempt in group] == [None] * 32


def test_with_the_reward_checked_exactly_the_failures_are_retried():
    _, groups = explored(8, check_reward=True)
    for attempt in (attempt for group in groups for attempt in group):
        assert (attempt.review is None) == (attempt.retry is None) == (attempt.base.reward >= 1)


def test_reflect_grpo_restarts_failures_among_the_last_four():
    trainer, groups = explored(8, method="reflect-grpo")
    assert {attempt.pivot for group in groups for attempt in group[4:]} == {0, None}
    assert not any(attempt.review for group in groups for attempt in group[:4])
    for group in groups:
        roles = [one.role for one in trainer.credit.trajectories(group)]
        assert roles == ["policy"] * (8 + sum(attempt.retry is not None for attempt in group))


def test_critique_grpo_puts_the_best_rerun_in_its_sources_place():
    trainer, groups = explored(12, method="critique-grpo")
    assert any(attempt.improved for group in groups for attempt in group)
    for group in groups:
        members = trainer.credit.members(group)
        assert [one.role for one in members].count("rerun") == any(attempt.improved for attempt in group)
        assert (len(members), sum(one.advantage for one in members)) == (8, pytest.approx(0, abs=1e-6))


def test_a_crashed_episode_is_counted_and_is_in_no_group(monkeypatch):
    step, calls = Household.step, Counter()

    def fragile(self, action):
        calls["step"] += 1
        return step(self, action) if calls["step"] % 40 else 1 / 0

    monkeypatch.setattr(Household, "step", fragile)
    trainer, groups = explored(8)
    members = [member for group in groups for member in trainer.credit.members(group)]
    measured = rollout_metrics(groups)
    assert measured["errors"] == calls["step"] // 40 > 0
    assert len(members) == measured["episodes"] - measured["errors"]
    assert not any(member.episode.error for member in members)


def test_sampler_and_trainer_agree_at_any_temperature():
    trainer, groups = explored(4, method="grpo", temperature=0.6)
    objective = Objective(
        [one for group in groups for one in trainer.credit.trajectories(group)], METHODS["grpo"], "cpu"
    )
    objective.compare(Tree(trainer.model.network, objective.branches).log_probs())
    assert objective.log_ratio.abs().max() < 1e-3


def test_a_lagging_sampler_keeps_its_weights_and_scores_retries_without_their_guidance():
    trainer, groups = explored(6, ratio=True, sync=3, lr=1e-3)
    tasks, start = [group[0].base.task for group in groups], load_model("starter-causal", device="cpu").network
    gaps = [trainer.update(0, groups)["sampler_gap"]]
    groups = trainer.explore(1, tasks)
    batch = [one for group in groups for one in trainer.credit.trajectories(group) if one.role == "policy"]
    assert any(one.sampled is None for one in batch)
    trainer._score_distilled(trainer.model.engine, batch)
    expected = Tree(start, [turn for one in batch for turn in one.turns]).log_probs()
    assert [p for one in batch for p in one.sampled] == pytest.approx(expected.tolist(), abs=1e-3)
    gaps += [trainer.update(step, trainer.explore(step, tasks))["sampler_gap"] for step in (1, 2, 3)]
    assert [gap > 1e-3 for gap in gaps] == [False, True, True, False]
