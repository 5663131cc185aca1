"""The loop of a training run: steps, periodic evaluation and checkpoints. Every rank runs it, and the first one writes.

A step depends on the weights, the optimizer's state, the seed and its own number alone. Checkpoints fall where the
sampler is about to take the trainer's weights, so they need hold nothing else, and a resumed run is exact.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil, inf
from pathlib import Path
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from unstuck.agent.agent import Agent
from unstuck.agent.episodes import Episode, play
from unstuck.envs.base import Task
from unstuck.errors import CrashError, InputError
from unstuck.evaluation.metrics import mean
from unstuck.runs.folder import Record, append, read_log, rewrite_log
from unstuck.runs.launch import Progress
from unstuck.runs.tracking import Track
from unstuck.seeds import derive_seed
from unstuck.training.checkpoints import saved_in
from unstuck.training.logs import episode_lines, rollout_metrics
from unstuck.training.trainer import Trainer

_KEPT = 3  # checkpoints
_LOGS = ("metrics.jsonl", "episodes.jsonl", "evaluations.jsonl")
_EVAL_SEED = 12


def run_steps(
    trainer: Trainer, tasks: Sequence[Task], held_out: Sequence[Task], out: Path, progress: Progress, track: Track
) -> None:
    s, ranks, checkpoints = trainer.s, trainer.ranks, out / "checkpoints"
    saved = ranks.first(lambda: saved_in(checkpoints))
    step = last_saved = trainer.optimizer.load(saved[-1]) if saved else 0
    for name in _LOGS * ranks.leads:
        rewrite_log(out / name, (line for line in read_log(out / name) if saved and line["step"] <= step))
    generated = ranks.first(lambda: sum(line["tokens_generated"] for line in read_log(out / "metrics.jsonl")))
    progress(step, s.steps, "starting")

    def log(name: str, line: Record) -> None:
        if ranks.leads:
            append(out / name, line)

    def watch(step: int) -> None:
        log("evaluations.jsonl", line := {"step": step} | _evaluate(trainer, held_out))
        track(step, {"held_out": line})

    if held_out and not saved:
        watch(0)
    finished = False
    while not finished:
        started = perf_counter()
        groups = trainer.explore(step, _tasks_at(tasks, step, trainer.tasks, s.seed))
        measured, explored = rollout_metrics(groups, ranks), perf_counter()
        for line in (lines := episode_lines(step + 1, groups, trainer.credit, ranks)):
            log("episodes.jsonl", line)
        if measured["reward"] is None:
            raise CrashError(f"every episode of step {step + 1} crashed; the first: {lines[0]['error']}")
        if set(measured["ends"]) == {"out of context"} and not measured["tokens_generated"]:
            raise InputError("no task's first turn fits the model's context; lower reply_tokens, or raise context")
        measured |= trainer.update(step, groups)
        measured["tokens_computed"] += measured["tokens_updated"]
        measured |= {"rollout_seconds": explored - started, "update_seconds": perf_counter() - explored}
        step, generated = step + 1, generated + measured["tokens_generated"]
        finished = step == s.steps or generated >= (s.tokens or inf)
        log("metrics.jsonl", {"step": step} | measured)
        track(step, {"train": measured})
        if held_out and (step % s.eval_every == 0 or finished):
            watch(step)
        if step % s.sync == 0 and step - last_saved >= s.save_every and not finished:
            trainer.optimizer.save(checkpoints, last_saved := step, _KEPT)
        expected = min(s.steps, ceil(step * s.tokens / generated)) if s.tokens and generated else s.steps
        progress(step, max(expected, step), f"reward {measured['reward']:.2f}")


def _tasks_at(tasks: Sequence[Task], step: int, count: int, seed: int) -> list[Task]:
    """Each epoch takes every task once, in an order of its own."""
    places = (divmod(place, len(tasks)) for place in range(step * count, (step + 1) * count))
    return [tasks[int(_order(len(tasks), derive_seed(seed, "epoch", epoch))[i])] for epoch, i in places]


@lru_cache(maxsize=2)
def _order(count: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(count)


def _evaluate(trainer: Trainer, tasks: Sequence[Task]) -> Record:
    """One episode of each task, with no reflection, from the trainer's own weights however far the sampler lags."""
    model, explorer = trainer.sampler(replace(trainer.model)), trainer.explorer
    agent = Agent(model, "sample", questions=explorer.env.questions, **trainer.s.agent_settings())
    episodes = (Episode(task, _EVAL_SEED) for task in trainer.ranks.share(tasks))
    played = play(explorer.env, agent.decide_all, episodes, explorer.max_steps, explorer.width)
    own = [(episode.end == "success", episode.reward) for episode in played if episode.error is None]
    finished = [result for results in trainer.ranks.gather(own) for result in results]
    return {
        "episodes": len(tasks),
        "errors": len(tasks) - len(finished),
        "success_rate": mean(won for won, _ in finished),
        "reward": mean(reward for _, reward in finished),
    }
