"""Teaches a diffusion or a causal model from an expert's play.

Steps come in rounds; a round's examples depend on the seed and its number alone, and a checkpoint follows each, so a
resumed run is exact.
"""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from unstuck.envs import data_version, make_env
from unstuck.errors import InputError
from unstuck.models import locate
from unstuck.models.families import SCRATCH
from unstuck.models.load import load_model
from unstuck.runs.folder import append, default_folder, open_run, read_log, replacing_folder, rewrite_log
from unstuck.training.courses import CausalCourse, Course, DiffusionCourse
from unstuck.training.optimizer import Optimizer
from unstuck.training.settings import SftSettings

ROUND = 200


def sft(*, progress: Callable[[int, int, str], None] | None = None, **settings: Any) -> Path:
    """Train, and return the folder of the finished model. Keywords are the fields of `SftSettings`."""
    s = SftSettings.of(settings)
    if s.model is not None and s.model_fields_set & {"kind", "width", "layers"}:
        raise InputError("kind, width and layers shape a new model; leave them out when starting from --model")
    world = make_env(s.env, data=s.data)
    split = s.split or world.training_split
    tasks = world.tasks(split)
    start = None if s.model is None else load_model(s.model, dtype="float32", device=s.device)
    kind = CausalCourse if (start.network.traits.causal if start else s.kind == "causal") else DiffusionCourse
    course = kind(s, [make_env(s.env, data=s.data, protocol=p) for p in s.protocols or kind.protocols], tasks, start)
    model = course.model
    identity = {
        "settings": s.model_dump(mode="json", exclude={"out", "model", "data", "device"}) | {"split": split},
        "versions": {"model": model.folder and locate.version(model.folder), "data": data_version(tasks)},
    }
    out = s.out or default_folder(f"sft-{s.env}", identity)
    with open_run(out, "sft", identity, {"model": s.model, "data": s.data}):
        if not (out / "final").exists():
            _train(course, s, out, progress)
            with replacing_folder(out / "final") as partial:
                model.save(partial)
        (out / "checkpoint.safetensors").unlink(missing_ok=True)
    return out / "final"


def _train(course: Course[Any], s: SftSettings, out: Path, progress: Callable[[int, int, str], None] | None) -> None:
    network, checkpoint, metrics = course.model.network, out / "checkpoint.safetensors", out / "metrics.jsonl"
    small = network.traits.family == SCRATCH
    peak = s.lr or (4e-3 if small else 2e-5)
    optimizer = Optimizer(network.module, muon=small, beta2=0.99, weight_decay=0.0)
    step = optimizer.load(checkpoint) if checkpoint.exists() else 0
    rewrite_log(metrics, [line for line in read_log(metrics) if line["step"] <= step])
    while step < s.steps:
        for batch in course.batches(step, min(ROUND, s.steps - step)):
            started = perf_counter()
            measured = course.backward(batch)
            warmup = min(100, s.steps // 10 + 1)
            lr = peak * min((step + 1) / warmup, 1.0, (s.steps - step) / max(s.decay * s.steps, 1))
            norm = optimizer.step(lr)
            step += 1
            append(
                metrics, {"step": step, **measured, "lr": lr, "grad_norm": norm, "seconds": perf_counter() - started}
            )
            if progress:
                progress(step, s.steps, f"loss {measured['loss']:.3f}")
        optimizer.save(checkpoint, step)
