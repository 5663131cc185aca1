"""A training run: what is checked before it, its folder, and its summary."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from unstuck.envs import EnvLike, data_version, open_env, tasks_of
from unstuck.envs.base import Env, Task
from unstuck.errors import InputError
from unstuck.garbage import no_collection
from unstuck.models import locate
from unstuck.runs.folder import Record, default_folder, open_run, read_log, write_json
from unstuck.runs.launch import Progress, for_the_leader, launch
from unstuck.runs.ranks import joined
from unstuck.runs.tracking import require_tracker, tracking
from unstuck.training.settings import EVAL_TASKS, SOURCES, TrainSettings

_BEYOND_R3L = ("pivot", "goal_share", "tokens", "repeat_penalty")


def train(
    model: str | Path = "starter-causal",
    env: EnvLike = "household",
    *,
    progress: Progress | None = None,
    **settings: Any,
) -> Record:
    """Improve a model, and return the run's `summary.json`. Keywords are the fields of `TrainSettings`.

    The summary also gives the run's folder as "folder". The trained model is in its `final/`.
    """
    s = TrainSettings.of(settings | {"model": model})
    method = s.resolved_method()
    if s.workers or s.ray:
        return launch(train, s, settings | {"model": model, "env": env}, progress)
    with joined() as ranks, open_env(env, s, training=True) as world:
        split, tasks, watched, held_out = resolve(world, s)
        source = locate.locate(s.model)

        # torch takes seconds to import, so everything that can be refused without it has been.
        with no_collection():
            from unstuck.training.steps import run_steps
            from unstuck.training.trainer import Trainer

        trainer = Trainer.load(source, world, s, ranks)
        held_out = list(held_out[: trainer.eval_tasks])
        resolved = {"split": split, "eval_split": watched, "lr": trainer.lr, "tasks": trainer.tasks}
        resolved |= {"dtype": str(trainer.dtype).removeprefix("torch."), "max_steps": trainer.explorer.max_steps}
        # Only where they differ from R3L's own, so that its runs keep their names.
        resolved |= {"pivot": trainer.pivot} if trainer.pivot != "reflection" else {}
        resolved |= {"goal_share": trainer.credit.goal_share} if trainer.credit.goal_share else {}
        resolved |= s.model_dump(include={"tokens", "repeat_penalty"}, exclude_defaults=True)
        identity = {
            "settings": s.model_dump(mode="json", exclude={*SOURCES, "save_every", *_BEYOND_R3L})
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
        sources = s.model_dump(include={"model", "data", "question_column", "answer_column"})
        with open_run(out, "train", identity, sources, ranks=ranks):
            if not ranks.first((out / "final").exists):
                with tracking(s.track, out) as track:
                    run_steps(trainer, tasks, held_out, out, for_the_leader(progress), track)
                trainer.save(out / "final", s.model if locate.is_from_hub(source) else str(source.resolve()))
            summary = ranks.first(lambda: _summarize(out, watched))
            ranks.first(lambda: write_json(out / "summary.json", summary))
    return summary | {"folder": str(out)}


def resolve(env: Env, s: TrainSettings) -> tuple[str, Sequence[Task], str | None, Sequence[Task]]:
    """The training split and its tasks, then the same of the split on which training is watched, if there is one."""
    require_tracker(s.track)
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


def _summarize(out: Path, split: str | None) -> Record:
    steps, evaluations = list(read_log(out / "metrics.jsonl")), list(read_log(out / "evaluations.jsonl"))
    return {
        "steps": len(steps),
        "eval_split": split,
        "before": evaluations[0] if evaluations else None,
        "after": evaluations[-1] if evaluations else None,
        "errors": sum(line["errors"] for line in steps + evaluations),
    } | {key: sum(line[key] for line in steps) for key in ("episodes", "tokens_generated", "tokens_computed")}
