"""Reverse scores of a causal model over a shared prefix, beside one pass for each candidate.

The baseline is the fastest of three: transformers' own forward pass with logits at the goal's positions alone, one
candidate at a time or as one batch, and our own kernels with one candidate at a time.
"""

import argparse
from random import Random

import torch
from transformers import AutoModelForCausalLM

import unstuck
from benchmarks import hardware, seconds
from unstuck.models.tree import Branch


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--context", type=int, default=1500)
    parser.add_argument("--candidates", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model, rng = unstuck.load_model(args.model, dtype=args.dtype), Random(0)
    stock = AutoModelForCausalLM.from_pretrained(model.folder, dtype=model.network.module.dtype)
    stock = stock.to(model.network.device)

    def tokens(count):
        return rng.choices(range(100, 10_000), k=count)

    # After a candidate's 8 tokens come the question and the chat template's markers, then the goal.
    context, question, goal = tokens(args.context), tokens(16), tokens(12)
    branches = [Branch(context + tokens(8) + question, goal) for _ in range(args.candidates)]
    ids = torch.tensor([[*branch.context, *branch.reply] for branch in branches], device=stock.device)

    def plain(size):
        logits = torch.cat([stock(rows[:, :-1], use_cache=False, logits_to_keep=12).logits for rows in ids.split(size)])
        return logits.float().log_softmax(-1).gather(2, ids[:, -12:, None]).sum((1, 2)).tolist()

    error = max(abs(a - b) / 12 for a, b in zip(model.log_likelihoods(branches)[0], plain(1), strict=True))
    baselines = {
        "transformers": lambda: plain(1),
        "transformers, batched": lambda: plain(args.candidates),
        "our kernels": lambda: [model.log_likelihoods([branch]) for branch in branches],
    }
    times = {name: seconds(call, args.repeats) for name, call in baselines.items()}
    theirs = min(times.values())
    ours = seconds(lambda: model.log_likelihoods(branches), args.repeats)
    print(f"{args.model}, {args.dtype}; {hardware()}")
    print("one pass each:", ", ".join(f"{name} {time:.2f} s" for name, time in times.items()))
    print(f"shared {ours:.2f} s, {theirs / ours:.1f}x; φ differs by {error:.1e} at most")


if __name__ == "__main__":
    main()
