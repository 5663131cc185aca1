"""`--dry-run`: what a command would do, with everything checked that needs no weights."""

from collections.abc import Sequence
from dataclasses import asdict

from unstuck.envs import open_env
from unstuck.envs.base import Env, Task
from unstuck.errors import CrashError, InputError, first_line
from unstuck.evaluation import evaluate
from unstuck.evaluation.settings import EvalSettings
from unstuck.models import locate
from unstuck.models.server import checked_url, is_url
from unstuck.runs.folder import Record
from unstuck.training import sft, train
from unstuck.training.settings import SftSettings, TrainSettings


def plan_evaluation(s: EvalSettings) -> Record:
    with open_env(s.env, s) as env:
        split, tasks, selectors, max_steps = evaluate.resolve(env, s)
        episodes = len(tasks) * len(set(s.seeds)) * max(len(selectors), 1)
        more = {"select": selectors or "the model's default", "seeds": s.seeds, "episodes": episodes}
        return _plan(s, env, split, tasks) | more | {"max_steps": max_steps}


def plan_training(s: TrainSettings) -> Record:
    method = s.resolved_method()
    with open_env(s.env, s, training=True) as env:
        split, tasks, watched, held_out = train.resolve(env, s)
        parts = ", ".join(f"{name} {value}" for name, value in asdict(method).items())
        more = {"method": f"{s.method} ({parts})", "steps": s.steps, "group": s.group}
        return _plan(s, env, split, tasks) | more | {"eval_split": watched and f"{watched}, {len(held_out):,} tasks"}


def plan_sft(s: SftSettings) -> Record:
    with open_env(s.env, s, training=True) as env:
        teacher, split, tasks = sft.resolve(env, s, named="env" in s.model_fields_set)
        return _plan(s, teacher, split, tasks) | {"steps": s.steps, "batch": s.batch}


def _plan(s: EvalSettings | TrainSettings | SftSettings, env: Env, split: str, tasks: Sequence[Task]) -> Record:
    try:
        env.reset(tasks[0])
    except InputError:
        raise
    except Exception as error:  # in a run, this would be a crashed episode
        raise CrashError(f"task {tasks[0].id} does not start: {type(error).__name__}: {first_line(error)}") from None
    model = "a new one"
    if isinstance(s, EvalSettings) and is_url(s.model):
        model = f"{checked_url(s.model)} (a server, which was not asked)"
    elif s.model is not None:
        model = f"{s.model} ({locate.find(s.model) or 'from the hub, which was not asked'})"
    about = {name: value for name, value in env.describe().items() if value is not None}
    chosen = s.model_dump(mode="json", exclude_unset=True)
    return chosen | {"model": model} | about | {"split": f"{split}, {len(tasks):,} tasks"}
