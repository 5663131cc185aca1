"""A training run: steps, periodic evaluation and checkpoints, in a folder that can be resumed.

A step depends on the weights, the optimizer's state, the seed and its own number alone. Checkpoints fall where the
sampler is about to take the trainer's weights, so they need hold nothing else, and a resumed run is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unstuck.agent.episodes import Episode, play
from unstuck.envs import EnvLike, data_version, open_env, tasks_of
from unstuck.envs.base import Env, Task
from unstuck.errors import CrashError, InputError
from unstuck.evaluation.metrics import mean
from unstuck.models import locate
from unstuck.runs.folder import (
    Record,
    append,
    default_folder,
    open_run,
    read_log,
    replacing_folder,
    rewrite_log,
    write_json,
)
from unstuck.runs.tracking import Track, require_tracker, tracking
from unstuck.seeds import derive_seed
from unstuck.training.settings import EVAL_TASKS, SOURCES, TrainSettings

if TYPE_CHECKING:
    from unstuck.training.trainer import Trainer

Progress = Callable[[int, int, str], None]
_KEPT = 3  # checkpoints
_LOGS = ("metrics.jsonl", "episodes.jsonl", "evaluations.jsonl")
_EVAL_SEED = 12


def train(
    model: str | Path = "starter-causal",
    env: EnvLike = "household",
    *,
    progress: Progress | None = None,
    **settings: Any,
) -> Record:
    """Improve a causal model, and return the run's `summary.json`. Keywords are the fields of `TrainSettings`.

    The summary also gives the run's folder as "folder". The trained model is in its `final/`.
    """
    s = TrainSettings.of(settings | {"model": model})
    method = s.resolved_method()
    require_tracker(s.track)
    with open_env(env, s, training=True) as world:
        split, tasks, watched, held_out = resolve(world, s)
        source = locate.locate(s.model)
        trainer = _trainer(source, world, s)
        held_out = list(held_out[: trainer.eval_tasks])
        resolved = {"split": split, "eval_split": watched, "lr": trainer.lr, "tasks": trainer.tasks}
        resolved |= {"dtype": str(trainer.dtype).removeprefix("torch."), "max_steps": trainer.explorer.max_steps}
        identity = {
            "settings": s.model_dump(mode="json", exclude={*SOURCES, "save_every"})
            | trainer.agent.settings.model_dump(mode="json", include=set(s.agent_names))
            | world.describe()
            | resolved,
            "method": asdict(method),
            "versions": {
                "model": locate.version(source),
                "data": data_version(tasks),
                "held_out": data_version(held_out),
            },
        }
        out = s.out or default_folder(f"train-{world.describe()['env']}", identity)
        with open_run(
            out, "train", identity, s.model_dump(include={"model", "data", "question_column", "answer_column"})
        ):
            if not (out / "final").exists():
                with tracking(s.track, out) as track:
                    _run(trainer, tasks, held_out, out, progress, track)
                with replacing_folder(out / "final") as partial:
                    trainer.save(partial, s.model if locate.is_from_hub(source) else str(source.resolve()))
            summary = _summarize(out, watched)
            write_json(out / "summary.json", summary)
    return summary | {"folder": str(out)}


def resolve(env: Env, s: TrainSettings) -> tuple[str, Sequence[Task], str | None, Sequence[Task]]:
    """The training split and its tasks, then the same of the split on which training is watched, if there is one."""
    split = s.split or env.training_split
    env.require_scores(tasks := tasks_of(env, split))
    watched = s.eval_split or env.validation_split
    held_out = tasks_of(env, watched) if watched else []
    # One file may serve as two splits, so names do not tell.
    trained = set(tasks) if isinstance(tasks, list) else tasks
    if not any(task in trained for task in held_out[: s.eval_tasks or EVAL_TASKS]):
        return split, tasks, watched, held_out
    if s.eval_split:
        raise InputError(
            f"eval_split {watched} shares tasks with the training split; evaluation needs held-out ones, "
            "as in --split 'train[300:]' --eval-split 'train[:300]'"
        )
    return split, tasks, None, []


def _trainer(source: Path, env: Env, s: TrainSettings) -> "Trainer":
    # torch takes seconds to import, so everything that can be refused without it has been.
    from unstuck.training.trainer import Trainer

    return Trainer.load(source, env, s)


def _run(
    trainer: "Trainer",
    tasks: Sequence[Task],
    held_out: Sequence[Task],
    out: Path,
    progress: Progress | None,
    track: Track,
) -> None:
    from unstuck.training.logs import episode_lines, rollout_metrics

    s, checkpoints = trainer.s, out / "checkpoints"
    checkpoints.mkdir(exist_ok=True)
    saved = sorted(checkpoints.glob("step-*.safetensors"))
    step = last_saved = trainer.optimizer.load(saved[-1]) if saved else 0
    for log in _LOGS:
        rewrite_log(out / log, (line for line in read_log(out / log) if saved and line["step"] <= step))
    if progress:
        progress(step, s.steps, "starting")

    def watch(step: int) -> None:
        append(out / "evaluations.jsonl", line := {"step": step} | _evaluate(trainer, held_out))
        track(step, {"held_out": line})

    if held_out and not saved:
        watch(0)
    while step < s.steps:
        started = perf_counter()
        groups = trainer.explore(step, _tasks_at(tasks, step, trainer.tasks, s.seed))
        explored, measured = perf_counter(), rollout_metrics(groups)
        for line in episode_lines(step + 1, groups, trainer.credit):
            append(out / "episodes.jsonl", line)
        if measured["reward"] is None:
            raise CrashError(f"every episode of step {step + 1} crashed; the first: {groups[0][0].base.error}")
        if set(measured["ends"]) == {"out of context"} and not measured["tokens_generated"]:
            raise InputError("no task's first turn fits the model's context; lower reply_tokens, or raise context")
        measured |= trainer.update(step, groups)
        measured["tokens_computed"] += measured["tokens_updated"]
        step += 1
        seconds = {"rollout_seconds": explored - started, "update_seconds": perf_counter() - explored}
        append(out / "metrics.jsonl", {"step": step} | measured | seconds)
        track(step, {"train": measured | seconds})
        if held_out and (step % s.eval_every == 0 or step == s.steps):
            watch(step)
        if step % s.sync == 0 and step - last_saved >= s.save_every and step < s.steps:
            trainer.optimizer.save(checkpoints / f"step-{step:08}.safetensors", last_saved := step)
            for old in sorted(checkpoints.glob("step-*.safetensors"))[:-_KEPT]:
                old.unlink()
        if progress:
            progress(step, s.steps, f"reward {measured['reward']:.2f}")


def _tasks_at(tasks: Sequence[Task], step: int, count: int, seed: int) -> list[Task]:
    """Each epoch takes every task once, in an order of its own."""
    places = (divmod(place, len(tasks)) for place in range(step * count, (step + 1) * count))
    return [tasks[int(_order(len(tasks), derive_seed(seed, "epoch", epoch))[i])] for epoch, i in places]


@lru_cache(maxsize=2)
def _order(count: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(count)


def _evaluate(trainer: "Trainer", tasks: Sequence[Task]) -> Record:
    """One episode of each task, with no reflection, from the trainer's own weights however far the sampler lags."""
    from unstuck.agent.agent import Agent

    model, explorer = replace(trainer.model), trainer.explorer
    model.engine = trainer.new_engine()
    agent = Agent(model, "sample", attempts=explorer.env.attempts, **trainer.s.agent_settings())
    episodes = (Episode(task, _EVAL_SEED) for task in tasks)
    played = list(play(explorer.env, agent.decide_all, episodes, explorer.max_steps, explorer.width))
    finished = [episode for episode in played if episode.error is None]
    return {
        "episodes": len(played),
        "errors": len(played) - len(finished),
        "success_rate": mean(episode.end == "success" for episode in finished),
        "reward": mean(episode.reward for episode in finished),
    }


def _summarize(out: Path, split: str | None) -> Record:
    steps, evaluations = list(read_log(out / "metrics.jsonl")), list(read_log(out / "evaluations.jsonl"))
    return {
        "steps": len(steps),
        "eval_split": split,
        "before": evaluations[0] if evaluations else None,
        "after": evaluations[-1] if evaluations else None,
        "errors": sum(line["errors"] for line in steps + evaluations),
    } | {key: sum(line[key] for line in steps) for key in ("episodes", "tokens_generated", "tokens_computed")}
