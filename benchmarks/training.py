"""A training step, beside TRL's GRPOTrainer (`pip install -e '.[bench]'`): time and peak memory.

The work is scripted, and the same on both sides: episodes of one task, a 570-token opening, and turns of 24 sampled
and 35 observed tokens, with half of the episodes rewarded. Both sides keep float32 weights, compute in bfloat16,
and have no KL term. With --ragged, episodes end after 25% to 100% of the turns, and observations vary in length.

TRL gets a `rollout_func` that samples from a bfloat16 copy, prefills the opening once, carries its cache between
turns and drops finished episodes. It updates in micro-batches, without the recomputation that it does by default.
Each side runs in a process of its own. The first step warms up, and the second is timed.
"""

import argparse
import multiprocessing
import os
import tempfile
from itertools import count
from random import Random
from time import perf_counter

import torch

from benchmarks import hardware, peak_bytes

OPENING, SAMPLED, OBSERVED, REFLECTION = 570, 24, 35, 64


def script(args, episode):
    """The number of observed tokens after each turn of an episode."""
    rng = Random(episode)
    if not args.ragged:
        return [OBSERVED] * args.turns
    return [rng.randint(10, 60) for _ in range(rng.randint(args.turns // 4, args.turns))]


def tokens(key, length):
    return Random(str(key)).choices(range(1000, 20_000), k=length)


def trl_step(args):
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks = []

    @torch.no_grad()
    def rollout(prompts, trainer):
        marks.append(perf_counter())
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(trainer.model.device)
        model.load_state_dict(trainer.model.state_dict())
        device, opening = model.device, tokens("opening", OPENING)
        scripts, live = [script(args, i) for i in range(len(prompts))], list(range(len(prompts)))
        out = model(torch.tensor([opening], device=device), use_cache=True, logits_to_keep=1)
        cache, logits = out[1], out.logits[:, -1].expand(len(live), -1)
        cache.batch_repeat_interleave(len(live))
        seen = torch.ones(len(live), OPENING, dtype=torch.long, device=device)
        ids, log_probs, sampled = ([[] for _ in prompts] for _ in range(3))

        def feed(rows):
            nonlocal seen
            width = max(map(len, rows))
            padded = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
            real = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
            seen = torch.cat([seen, real], 1)
            masks = {"attention_mask": seen, "position_ids": seen.cumsum(1)[:, -width:] - 1} if args.ragged else {}
            return model(padded, use_cache=True, logits_to_keep=1, cache=cache, **masks).logits[:, -1]

        for turn in count():
            for place in range(SAMPLED):
                distribution = logits.float().log_softmax(-1)
                drawn = torch.multinomial(distribution.exp(), 1)
                for i, token, p in zip(
                    live, drawn[:, 0].tolist(), distribution.gather(1, drawn)[:, 0].tolist(), strict=True
                ):
                    ids[i].append(token), log_probs[i].append(p), sampled[i].append(1)
                if place < SAMPLED - 1:
                    logits = feed(drawn.tolist())
            staying = [row for row, i in enumerate(live) if turn + 1 < len(scripts[i])]
            if not staying:
                break
            if len(staying) < len(live):
                cache.batch_select_indices(torch.tensor(staying, device=device))
                live, seen = [live[row] for row in staying], seen[staying]
            for i in live:
                length = scripts[i][turn]
                ids[i] += tokens((i, turn), length)
                log_probs[i] += [0.0] * length
                sampled[i] += [0] * length
            logits = feed([ids[i][-scripts[i][turn] - 1 :] for i in live])
        marks.append(perf_counter())
        return {
            "prompt_ids": [opening] * len(prompts),
            "completion_ids": ids,
            "logprobs": log_probs,
            "env_mask": sampled,
        }

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append(perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=args.warm + 1,
            num_generations=args.episodes,
            per_device_train_batch_size=args.micro,
            gradient_accumulation_steps=args.episodes // args.micro,
            max_completion_length=args.turns * 100,
            activation_checkpointing=args.checkpointing,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            model_init_kwargs={"dtype": torch.float32},
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            args.model,
            reward_funcs=lambda completions, **_: [float(i % 2) for i in range(len(completions))],
            args=config,
            train_dataset=Dataset.from_dict({"prompt": ["task"] * 4}),
            rollout_func=rollout,
            callbacks=[Clock()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return marks[-2] - marks[-3], marks[-1] - marks[-2], peak_bytes(), ""


def our_step(args, method):
    """The product's own trainer and episode loop. Only the text is scripted: each message is so many tokens."""
    from dataclasses import replace

    import unstuck
    from unstuck.agent import reflection
    from unstuck.envs.base import Env, Step, Task
    from unstuck.models.markers import Markers
    from unstuck.training.logs import rollout_metrics
    from unstuck.training.settings import TrainSettings
    from unstuck.training.trainer import Trainer

    numbers = count()

    class Scripted(Env):
        tasks = expert = None

        def reset(self, task):
            self.at = next(numbers) % args.episodes, 0, False
            return Step(f"opening {OPENING}")

        def step(self, action):
            episode, turn, retry = self.at
            self.at, lengths = (episode, turn + 1, retry), script(args, episode)
            over, won = turn + 1 == len(lengths), episode % 2 == 1 and (retry or method == "grpo")
            return Step(f"{episode},{turn},{retry} {lengths[turn]}", float(over and won), None, over and won, over)

        def actions(self):
            return []

        def snapshot(self):
            return self.at

        def restore(self, saved):
            self.at = *saved[:2], True

    model = unstuck.load_model(args.model, dtype="float32")
    settings = TrainSettings(method=method, group=args.episodes, kl=0, reply_tokens=SAMPLED, max_steps=args.turns)
    trainer = Trainer(model, Scripted(), settings, torch.bfloat16)
    model.network.traits = replace(model.network.traits, stop_ids=())
    conversation = trainer.agent.speaker.prompter
    conversation.markers, conversation._system = Markers(), lambda _: ()
    conversation._message = lambda _, scene: tuple(tokens(scene.observation, int(scene.observation.split()[1])))
    if method == "r3l":
        # The request and the guidance are the product's own. The reflection is 64 free tokens, with a fixed verdict.
        trainer.explorer.retrier.reviewer.limit = REFLECTION
        sample, fields = (
            trainer.explorer.retrier.reviewer._review,
            dict.fromkeys(["trajectory_summary", "root_cause_analysis"], ""),
        )

        def review(episodes, _guides):
            def verdict(text, turns):
                return reflection.Reflection(
                    **fields, trajectory_outcome="failure", improvement_suggestion=text, retry_from_step=turns // 2
                )

            reflection.read_reflection = verdict
            return sample(episodes, [None] * len(episodes))

        trainer.explorer.retrier.reviewer._review = review

    for step in range(args.warm + 1):
        started = perf_counter()
        groups = trainer.explore(step, [Task("task", "goal")])
        explored = perf_counter()
        updated = trainer.update(step, groups)["tokens_updated"]
        times = explored - started, perf_counter() - explored
    measured = rollout_metrics(groups)
    note = (
        f"tokens: {measured['tokens_generated']} sampled, {measured['tokens_computed']} in rollouts, {updated} updated"
    )
    return *times, peak_bytes(), note


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--ragged", action="store_true")
    parser.add_argument("--warm", type=int, default=1, help="steps before the timed one")
    parser.add_argument("--sides", default="trl,grpo,r3l")
    parser.add_argument("--micro", type=int, default=1, help="episodes in one of TRL's micro-batches")
    parser.add_argument("--checkpointing", action="store_true", help="TRL's gradient checkpointing")
    args = parser.parse_args()
    print(f"{hardware()}\n{'':6}{'rollout, s':>18}{'update, s':>18}{'step, s':>18}{'peak, GB':>18}")
    baseline = None
    for side in args.sides.split(","):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rollout, update, peak, note = pool.apply(
                *((trl_step, (args,)) if side == "trl" else (our_step, (args, side)))
            )
        figures = rollout, update, rollout + update, peak / 1e9
        baseline = baseline or figures
        cells = (f"{ours:.2f} ({theirs / ours:.2f}x)" for ours, theirs in zip(figures, baseline, strict=True))
        print(f"{side:6}" + "".join(f"{cell:>18}" for cell in cells), note, flush=True)


if __name__ == "__main__":
    main()
