"""The tree and the losses, against one sequence at a time through stock transformers, with the formulas written out."""

import subprocess
import sys
from dataclasses import replace
from random import Random

import pytest
import torch

from tests.tiny import CAUSAL, stock_log_probs, write_causal
from unstuck import InputError, advantages, load_model
from unstuck.models.tree import Branch, Tree
from unstuck.training.advantages import length_penalty
from unstuck.training.losses import Objective, Trajectory
from unstuck.training.methods import METHODS

CPU = torch.device("cpu")
SPLITS = [(10_000, 10_000), (16, 10_000), (7, 7), (40, 60)]  # tokens in a pass; tokens whose activations are kept


def random_batch(seed):
    """Episodes that fork from one another at any token, with replies of 2 to 50 tokens and some exact repeats."""
    rng, paths, batch = Random(seed), [[4], [5]], []
    for number in range(8):
        path = rng.choice(paths)
        path, turns = path[: rng.randint(1, len(path))], []
        for _ in range(rng.randint(1, 3)):
            path = path + rng.choices(range(1, 6), k=rng.randint(0, 9))
            turns.append(Branch(path, rng.choices(range(1, 6), k=rng.choice([2, 3, 50 if number == 1 else 1])), 0.7))
            path = path + turns[-1].reply
        paths.append(path)
        role = {2: "auxiliary", 3: "rerun"}.get(number, "policy")
        batch.append(Trajectory(turns, 1.0 if role == "auxiliary" else [3, -0.5, 0, 1.5, 0][number % 5], role))
    return [*batch, replace(batch[0], advantage=-1.0)]


def plain_loss(method, batch, log_probs, references):
    if method.loss == "imitation":
        batch = [one for one in batch if one.advantage]
    sums = {}
    for one in batch:
        new, a = log_probs[id(one)], one.advantage
        ratio = (new - torch.tensor(one.sampled)).exp()
        if method.loss == "sequence-ratio":
            ratio = ratio.log().mean().exp().detach() * (new - new.detach()).exp()
        if one.role == "rerun":
            loss = -a * new.exp() / (new.exp() + 0.1)
        elif one.role == "auxiliary" or "ratio" not in method.loss:
            loss = -a * new
        else:
            loss = -torch.min(ratio * a, ratio.clamp(1 - method.clip[0], 1 + method.clip[1]) * a)
        d = references[id(one)] - new
        loss = loss / (1 + method.tau) + method.kl * (d.exp() - d - 1 if "ratio" in method.loss else d**2 / 2)
        sums.setdefault(one.role == "auxiliary", []).append(loss)
    if method.mean == "token":
        return torch.cat([loss for own in sums.values() for loss in own]).mean()
    return sum(torch.stack([loss.mean() for loss in own]).mean() for own in sums.values())


def gradients(module):
    return {name: weight.grad for name, weight in module.named_parameters()}


VARIANTS = {"paper": replace(METHODS["r3l"], mean="trajectory"), "kl": replace(METHODS["opmd"], kl=0.1)}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(METHODS | VARIANTS)))
def test_tree_gradients_equal_those_of_one_sequence_at_a_time(seed, name):
    method, batch = (METHODS | VARIANTS)[name], random_batch(seed)
    stock, network = write_causal("model", CAUSAL[seed % 5]), load_model("model", device="cpu").network
    log_probs = {id(one): torch.cat([stock_log_probs(stock, *turn) for turn in one.turns]) for one in batch}
    references = {key: own.detach() + torch.randn_like(own) / 3 for key, own in log_probs.items()}
    for one in batch:  # as from a sampler that lags, far enough for some ratios to be clipped
        one.sampled = (log_probs[id(one)] + torch.randn(one.tokens) / 4).tolist()
    expected = plain_loss(method, batch, log_probs, references)
    expected.backward()

    for network.tree_tokens, network.graph_tokens in SPLITS:
        network.module.zero_grad()
        objective = Objective(batch, method, CPU)
        tree = Tree(network, objective.branches)
        objective.reference = torch.cat([references[id(one)] for one in objective.trained])
        objective.compare(tree.log_probs())
        found = tree.backward(objective)
        assert objective(torch.arange(len(found)), found).item() == pytest.approx(expected.item(), rel=1e-4)
        torch.testing.assert_close(gradients(network.module), gradients(stock), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])  # with biases; with a tied head
def test_bfloat16_arithmetic_gives_nearly_the_same_gradient_for_every_weight(kind, monkeypatch):
    monkeypatch.setattr("unstuck.models.linear._ROWS", 100)
    monkeypatch.setattr("unstuck.models.attention._WORTH_A_KERNEL", 10_000)
    write_causal("model", kind)
    network, branches = load_model("model").network, [turn for one in random_batch(0) for turn in one.turns]
    network.tree_tokens, network.graph_tokens, found = 16, 16, []
    for dtype in (torch.float32, torch.bfloat16):
        network.module.zero_grad()
        Tree(network, branches, dtype).log_probs()
        Tree(network, branches, dtype).backward(lambda _, own: own.sum())
        found.append(gradients(network.module))
    for name, exact in found[0].items():
        assert (found[1][name] - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("tree_tokens", [10_000, 16])
def test_each_distinct_prefix_goes_through_once_and_the_head_sees_only_trained_tokens(tree_tokens):
    write_causal("model")
    network, rows = load_model("model").network, {"model.embed_tokens": 0, "lm_head": 0}
    network.tree_tokens = tree_tokens
    for name in rows:

        def count(_, __, out, name=name):
            rows[name] += out.shape[:-1].numel()

        network.module.get_submodule(name).register_forward_hook(count)
    batch = random_batch(3)
    objective = Objective(batch, METHODS["r3l"], CPU)
    Tree(network, objective.branches).backward(objective)
    turns = [turn for one in batch if one.advantage for turn in one.turns]
    paths = [(*turn.context, *turn.reply) for turn in turns]
    assert rows["model.embed_tokens"] == len({path[:n] for path in paths for n in range(1, len(path))})
    assert rows["lm_head"] == sum(len(turn.reply) for turn in turns)


def test_a_large_vocabulary_costs_no_full_logits():
    write_causal("model", context=8192, vocab_size=150_000, num_hidden_layers=1)
    code = (
        "import resource, unstuck; from unstuck.models.tree import *; network = unstuck.load_model('model').network\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss; before = peak()\n"
        "Tree(network, [Branch([5] * 5000, range(3000))]).backward(lambda _, own: own.sum()); print(peak() - before)"
    )
    grown = int(subprocess.check_output([sys.executable, "-c", code])) * (1 if sys.platform == "darwin" else 1024)
    assert grown < 1e9  # the logits of all 8,000 tokens are 4.8 GB, and those of the trained ones 1.8


def test_the_loss_check():
    batch = [Trajectory([Branch([0], [0, 0])], 1.0), Trajectory([Branch([0], [0, 0])], -0.25)]
    loss = Objective(batch, METHODS["opmd"], CPU)(torch.arange(4), torch.tensor([-2, -3, -0.5, -1.5]))
    assert loss.item() == pytest.approx(0.5625)


@pytest.mark.parametrize(
    ("rewards", "opmd", "grpo", "r3l"),
    [
        ([1, 0, 0, 0], [0.75] + [-0.25] * 3, [1.5] + [-0.5] * 3, [1] + [-0.25] * 3),
        ([1, 1] + [0] * 5, [0.7143] * 2 + [-0.2857] * 5, [1.4638] * 2 + [-0.5855] * 5, [1, 1] + [-0.2857] * 5),
        ([0] * 4, [0] * 4, [0] * 4, [0] * 4),
        ([0.5] * 4, [0] * 4, [0] * 4, [0] * 4),
        ([1] * 4, [0] * 4, [0] * 4, [1] * 4),
        (
            [0.8, 0.8, 0.2, -0.1],
            [0.375, 0.375, -0.225, -0.525],
            [0.8333, 0.8333, -0.5, -1.1667],
            [1.125, 1.125, -0.225, -0.525],
        ),
        ([0.1, 0.6, 0.3, 1], [-0.4, 0.1, -0.2, 0.5], [-1.0215, 0.2554, -0.5108, 1.2769], [-0.4, 0.3, -0.2, 1]),
        (
            [1, 0.9] + [0] * 6,
            [0.7625, 0.6625] + [-0.2375] * 6,
            [1.7307, 1.5037] + [-0.5391] * 6,
            [1, 1.9875] + [-0.2375] * 6,
        ),
        ([1], [1], [1], [1]),
    ],
)
def test_advantages(rewards, opmd, grpo, r3l):
    assert advantages(rewards, method="opmd") == pytest.approx(opmd, abs=1e-4)
    assert advantages(rewards, method="grpo") == pytest.approx(grpo, abs=1e-4)
    assert advantages(rewards, method="r3l", top=1) == pytest.approx(r3l, abs=1e-4)
    assert advantages(rewards) == pytest.approx(
        [3 if r >= 1 else a for r, a in zip(rewards, r3l, strict=True)], abs=1e-4
    )


@pytest.mark.parametrize("method", METHODS)
def test_advantages_are_zero_for_equal_rewards_and_always_bounded(method):
    assert advantages([0.35] * 8, method) == [0] * 8
    for rewards in ([0.35] * 7 + [0.36], [0.35] * 7 + [0.35 + 1e-12], [0.35]):
        assert max(map(abs, advantages(rewards, method))) < 8
    with pytest.raises(InputError, match="finite"):
        advantages([0, float("nan")], method)


def test_dapos_penalty_measures_each_reply():
    assert [length_penalty(own, 512, 112) for own in ([100] * 25, [5, 312], [512], [])] == [0, -0.5, -1, 0]
