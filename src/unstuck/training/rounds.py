"""The loop of `sft`.

Steps come in rounds; a round's examples depend on the seed and its number alone, and a checkpoint follows each, so a
resumed run is exact.
"""

from pathlib import Path
from shutil import rmtree
from time import perf_counter
from typing import Any

from unstuck.models.families import SCRATCH
from unstuck.models.linear import training_dtype
from unstuck.runs.folder import append, read_log, replacing_folder, rewrite_log
from unstuck.runs.launch import Progress
from unstuck.runs.ranks import Ranks
from unstuck.runs.tracking import Track
from unstuck.training.checkpoints import saved_in
from unstuck.training.courses import Course
from unstuck.training.optimizer import Optimizer, should_shard
from unstuck.training.settings import SftSettings

ROUND = 200
_LONE_CHECKPOINT = "checkpoint.safetensors"  # where the first runs of format 1 kept theirs


def run_rounds(course: Course[Any], s: SftSettings, out: Path, progress: Progress, track: Track, ranks: Ranks) -> None:
    network, metrics = course.model.network, out / "metrics.jsonl"
    small = network.traits.family == SCRATCH
    peak = s.lr or (4e-3 if small else 2e-5)
    # Muon needs each matrix whole.
    sharded_in = training_dtype(network.device) if should_shard(s.shard, ranks, not small, small) else None
    optimizer = Optimizer(network.module, muon=small, beta2=0.99, weight_decay=0.0, ranks=ranks, sharded_in=sharded_in)
    saved = ranks.first(lambda: [*out.glob(_LONE_CHECKPOINT), *saved_in(out / "checkpoints")])
    step = optimizer.load(saved[-1]) if saved else 0
    ranks.first(lambda: rewrite_log(metrics, [line for line in read_log(metrics) if line["step"] <= step]))
    while step < s.steps:
        for batch in course.batches(step, min(ROUND, s.steps - step)):
            started = perf_counter()
            optimizer.begin()
            measured = course.backward(batch, ranks)
            warmup = min(100, s.steps // 10 + 1)
            lr = peak * min((step + 1) / warmup, 1.0, (s.steps - step) / max(s.decay * s.steps, 1))
            norm = optimizer.step(lr)
            step += 1
            measured |= {"lr": lr, "grad_norm": norm, "seconds": perf_counter() - started}
            if ranks.leads:
                append(metrics, {"step": step, **measured, "errors": course.coach.errors})
            track(step, {"train": measured})
            course.coach.errors = 0
            progress(step, s.steps, f"loss {measured['loss']:.3f}")
        optimizer.save(out / "checkpoints", step, kept=1)
    masters = optimizer.masters()
    if ranks.leads:
        with replacing_folder(out / "final") as partial:
            course.model.save(partial, masters)


def clean(out: Path) -> None:
    (out / _LONE_CHECKPOINT).unlink(missing_ok=True)
    rmtree(out / "checkpoints", ignore_errors=True)
