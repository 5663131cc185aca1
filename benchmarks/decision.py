"""Scoring and a whole Reflect Reverse decision, beside the paper's procedure: time and peak memory.

The work is fixed on both sides: 1,500 tokens of context, a goal of 12, 5 candidates of 8, and K = 20 replies on a
128-token canvas that end after 48 tokens, with 3 commits a pass. Prompt building and matching are left out, since
untrained weights write no actions.

The baseline runs on the same kernels as the default path, and its head runs at masked positions only. Its passes
are all alike, so 2 of its 20 scoring batches and 2 of its 20 samples are timed and scaled up; --whole times all.
"""

import argparse
import multiprocessing
from random import Random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import unstuck
from benchmarks import hardware, peak_bytes, seconds
from unstuck.models.families import Traits
from unstuck.models.network import Network, Rows
from unstuck.models.sampler import Sampling, sample
from unstuck.models.scorer import MASKS, Query, draw_masks, score

GOAL, CANDIDATES, PROPOSALS, REPLY = 12, 5, 20, 48


def build(name, width, layers=32):
    if name != "llada-shaped":
        return unstuck.load_model(name).network
    # LLaDA-8B with its width scaled: 32 layers, heads of 128, an MLP of 3 widths, and the head's share of the work.
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 128}
    config = AutoConfig.for_model(
        "llama", vocab_size=126464 * width // 4096, num_hidden_layers=layers, is_causal=False, **shape
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return Network(module, Traits("llada", mask_id=0, stop_ids=(1,), context=16384))


def workload(network, context):
    rng = Random(0)
    ids = rng.choices(range(1000, min(network.vocabulary, 20_000)), k=context + 8 * CANDIDATES)
    return ids[:context], (context // 2, context // 2 + GOAL), [ids[context + 8 * i :][:8] for i in range(CANDIDATES)]


def propose(network, prompt, seeds, cache):
    sampling = Sampling(max_new_tokens=128, block=32, steps=44, temperature=0.9, cache=cache, stop=False)
    sample(network, [prompt], [seeds], sampling, lambda ids: len(ids) >= REPLY)


def default_path(network, context, _whole):
    prompt, span, tails = workload(network, context)
    queries = [Query(prompt + tail, span, context, draw_masks(GOAL, MASKS, 0)) for tail in tails]
    return seconds(lambda: score(network, queries), 3), seconds(
        lambda: propose(network, prompt, range(PROPOSALS), "frozen"), 3
    )


def baseline(network, context, whole):
    prompt, span, tails = workload(network, context)
    mask = network.traits.mask_id

    def batch_of_16():
        rows = Rows.of([prompt + tails[0]] * 16, network.device)
        row, column = torch.from_numpy(draw_masks(GOAL, 16, 0)).to(network.device).nonzero(as_tuple=True)
        column = column + span[0]
        targets = rows.ids[row, column]
        rows.ids[row, column] = mask
        network.log_probs(network.hidden(rows)[row, column], targets).sum().item()

    def one_sample():
        propose(network, prompt, [0], "dual")
        for _ in range(2):  # the last two blocks hold only stop tokens, which their first pass commits
            network.hidden(Rows.of([prompt + [mask] * 128], network.device)).sum().item()

    repeats = 20 if whole else 2
    return seconds(batch_of_16, repeats) * CANDIDATES * 4, seconds(one_sample, repeats) * PROPOSALS


@torch.inference_mode()
def measure(side, name, args):
    network = build(name, args.width)
    propose(network, [1000] * 64, [0, 1], "frozen")  # reads the weights in and warms the kernels
    return *side(network, args.context, args.whole), peak_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default="answerdotai/ModernBERT-base,llada-shaped")
    parser.add_argument("--width", type=int, default=512, help="of the LLaDA-shaped model; LLaDA-8B has 4096")
    parser.add_argument("--context", type=int, default=1500)
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()
    print(hardware())
    for name in args.models.split(","):
        results = []
        for side in (baseline, default_path):
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process each, for its own peak memory
                results.append(pool.apply(measure, (side, name, args)))
        (slow_score, slow_sample, slow_peak), (fast_score, fast_sample, fast_peak) = results
        print(f"{name}, {args.context} tokens\n{'':16}{'baseline':>10}{'default':>10}{'ratio':>8}")
        for label, slow, fast in [
            ("scoring, s", slow_score, fast_score),
            ("proposals, s", slow_sample, fast_sample),
            ("decision, s", slow_score + slow_sample, fast_score + fast_sample),
            ("peak memory, GB", slow_peak / 1e9, fast_peak / 1e9),
        ]:
            print(f"{label:16}{slow:10.2f}{fast:10.2f}{slow / fast:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
