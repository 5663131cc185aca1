"""The CUDA path at the papers' sizes: each fast path is checked against the plain one, then timed.

The weights are random, at the shapes of LLaDA-8B and Qwen2.5-1.5B, so nothing is downloaded. On both sides a reply
has 48 tokens, and a diffusion pass commits 3.

    decision   the work of `benchmarks.decision`, beside the paper's procedure
    rollouts   256 episodes of 5 turns, in groups of 8, beside transformers' `generate`, which reads each turn's whole
               prompt. Our time includes a new engine's copy of the weights and its graph captures.
    update     the tree of those episodes, forward and backward, beside the plain path. Its FLOPs count each distinct
               token once, and the head at trained tokens only.

The exit status is 1 if a check fails. A missed target does not change it.
"""

import argparse
import gc
import os
import sys
from copy import deepcopy
from random import Random
from time import perf_counter
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import decision, hardware, seconds
from benchmarks.training import OBSERVED, OPENING
from unstuck.models import selfcheck
from unstuck.models.attention import Source
from unstuck.models.engine import Engine
from unstuck.models.families import CAUSAL, NO_MASK, Traits
from unstuck.models.fused import PLAIN
from unstuck.models.network import Network, Rows
from unstuck.models.tree import Branch, Tree

DTYPE, REPLY, GROUP = torch.bfloat16, decision.REPLY, 8
QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def plainly(call):
    with patch.dict(os.environ, {PLAIN: "1"}):
        return call()


def agrees(what, difference):
    passed = difference <= selfcheck.TOLERANCE
    print(f"  check, {what}: {difference:.3f} from the plain path, {'ok' if passed else 'FAILED'}", flush=True)
    return passed


def distance(found, expected):
    """Between two lists of tensors, as a share of the second's size."""
    pairs = list(zip(found, expected, strict=True))
    return (sum(float((a - b).norm()) ** 2 for a, b in pairs) / sum(float(b.norm()) ** 2 for _, b in pairs)) ** 0.5


def announce(name, network):
    print(f"{name}, on the {'CUDA' if network.fuses(DTYPE) else 'plain'} path", flush=True)


@torch.inference_mode()
def decide(args):
    network = decision.build("llada-shaped", *((128, 2) if args.tiny else (4096, 32)))
    context, device = 40 if args.tiny else 1500, network.device
    announce("Reflect Reverse", network)
    prompt, (start, end), tails = decision.workload(network, context)

    def states():
        """A ragged pass, and rows that read its cache: all that sampling and scoring are made of."""
        rows = Rows.of([prompt, prompt[:end]], device)
        hidden, cache = network.hidden_and_cache(rows)
        owner = torch.tensor([0, 1, 0, 0, 1], device=device)
        source = Source(cache.hiding(*torch.tensor([[start] * 2, [end] * 2], device=device)), owner)
        fresh = Rows.of(tails, device)
        return hidden[rows.valid].float(), network.hidden(Rows(fresh.ids, fresh.positions + start), [source]).float()

    pairs = zip(("a whole pass", "a pass over a cache"), states(), plainly(states), strict=True)
    passed = [agrees(what, distance([found], [expected])) for what, found, expected in pairs]
    decision.propose(network, prompt, [0, 1], "frozen")  # warms the kernels
    slow, fast = (sum(side(network, context, False)) for side in (decision.baseline, decision.default_path))
    print(f"  decision: {fast:.2f} s (target under 1.5), {slow / fast:.1f}x the baseline's {slow:.2f} s (target 10x)")
    return passed


def play(reply_to, episodes, turns, opening, vocabulary):
    """Each turn of each episode, as a branch. `reply_to` takes all the episodes' prompts."""
    rng, branches = Random(0), []
    openings = [rng.choices(range(vocabulary), k=opening) for _ in range(episodes // GROUP)]
    prompts = [openings[i // GROUP] for i in range(episodes)]
    for _ in range(turns):
        branches += map(Branch, prompts, reply_to(prompts))
        prompts = [[*b.context, *b.reply, *rng.choices(range(vocabulary), k=OBSERVED)] for b in branches[-episodes:]]
    assert all(len(branch.reply) == REPLY for branch in branches)
    return branches


def roll_out(network, stock, episodes, turns, opening):
    def ours(episodes, turns):
        engine, sampled = Engine(network, DTYPE), []

        def reply_to(prompts):
            samples = engine.sample(prompts, [[len(sampled) + i] for i in range(episodes)], REPLY, 1.0)
            sampled.extend(own.log_probs[0] for own in samples)
            return [own.replies[0] for own in samples]

        return play(reply_to, episodes, turns, opening, network.vocabulary), sampled

    def generate(prompts):
        ids = torch.tensor(prompts, device=stock.device)
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": REPLY, "pad_token_id": 0}
        return stock.generate(ids, attention_mask=torch.ones_like(ids), **settings)[:, -REPLY:].tolist()

    branches, sampled = ours(episodes, 2)  # which also compiles
    expected = plainly(Tree(network, branches, DTYPE).log_probs).cpu()
    passed = agrees("sampled log-probabilities", float((torch.tensor(sampled).flatten() - expected).abs().mean()))
    fast = seconds(lambda: ours(episodes, turns))
    play(generate, GROUP, 1, opening, network.vocabulary)
    started = perf_counter()
    branches = play(generate, episodes, turns, opening, network.vocabulary)
    slow, tokens = perf_counter() - started, len(branches) * REPLY
    print(
        f"  rollouts: {tokens / fast:,.0f} sampled tokens/s (target 10,000), "
        f"{slow / fast:.1f}x generate's {tokens / slow:,.0f} (target 5x)"
    )
    return passed, branches


def flops(network, tree, trained):
    """A multiplication and an addition for each weight and for each query's keys and values; backward is twice that."""
    module, heads = network.module, network.heads
    layers = sum(weight.numel() for weight in module.model.layers.parameters() if weight.ndim == 2)
    pairs = sum(run.length * run.depth + run.length * (run.length + 1) // 2 for run in tree._runs)
    attention = 2 * heads.query * heads.size * len(module.model.layers) * pairs
    return 6 * (layers * tree.tokens + module.lm_head.weight.numel() * trained + attention)


def update(network, branches, peak):
    weights, trained = list(network.module.parameters()), len(branches) * REPLY
    for weight in weights:  # as the optimizer leaves them
        weight.grad = torch.zeros_like(weight)

    def backward():
        Tree(network, branches, DTYPE).backward(lambda _, own: -own.sum() / trained).sum().item()

    def timed():
        for _ in range(2):  # the first warms up
            network.module.zero_grad(set_to_none=False)
            took = seconds(backward)
        return took, [weight.grad.clone() for weight in weights]

    (fast, found), (slow, expected) = timed(), plainly(timed)
    passed, tree = agrees("the gradient", distance(found, expected)), Tree(network, branches, DTYPE)
    rate = flops(network, tree, trained) / fast / 1e12
    print(
        f"  update: {tree.tokens / fast:,.0f} tokens/s, {rate:.1f} TFLOP/s, {rate / peak:.0%} of peak (target 40%), "
        f"{slow / fast:.1f}x the plain path"
    )
    return passed


def train(args):
    shape = (TINY | {"vocab_size": 512, "initializer_range": 0.1}) if args.tiny else (QWEN | {"vocab_size": 151936})
    config = AutoConfig.for_model("qwen2", num_key_value_heads=2, tie_word_embeddings=True, rope_theta=1e6, **shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        stock = AutoModelForCausalLM.from_config(deepcopy(config), dtype=DTYPE).eval()
        module = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    module.load_state_dict(stock.state_dict())
    network = Network(module, Traits(CAUSAL, NO_MASK, (), config.max_position_embeddings, shift=True))
    announce("Training", network)
    passed, branches = roll_out(network, stock, *((GROUP, 2, 20) if args.tiny else (256, 5, OPENING)))
    return [passed, update(network, branches, args.peak)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="shapes that a CPU runs in seconds; times mean nothing")
    parser.add_argument("--peak", type=float, default=989.0, help="the GPU's dense bfloat16 TFLOP/s; an H100 SXM's")
    args = parser.parse_args(argv)
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no CUDA device; --tiny runs on a CPU")
    print(hardware(), flush=True)
    started, passed = perf_counter(), []
    for part in (decide, train):
        passed += part(args)
        gc.collect()  # a network's layers refer to themselves
    print(f"{sum(passed)} of {len(passed)} checks passed, in {perf_counter() - started:.0f} s")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
