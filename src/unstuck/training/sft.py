"""Teaches a diffusion or a causal model from an expert's play, or from transcripts.

Steps come in rounds; a round's examples depend on the seed and its number alone, and a checkpoint follows each, so a
resumed run is exact.
"""

from contextlib import ExitStack
from pathlib import Path
from shutil import rmtree
from time import perf_counter
from typing import Any

from unstuck.envs import EnvLike, data_version, open_env, tasks_of
from unstuck.errors import CrashError, InputError
from unstuck.models import locate
from unstuck.models.families import SCRATCH
from unstuck.models.linear import training_dtype
from unstuck.models.load import load_model
from unstuck.runs.folder import append, default_folder, open_run, read_log, replacing_folder, rewrite_log
from unstuck.runs.launch import Progress, for_the_leader, launch
from unstuck.runs.ranks import Ranks, joined
from unstuck.runs.tracking import Track, require_tracker, tracking
from unstuck.training.checkpoints import saved_in
from unstuck.training.coach import Coach
from unstuck.training.courses import CausalCourse, Course, DiffusionCourse
from unstuck.training.optimizer import Optimizer, should_shard
from unstuck.training.settings import SOURCES, SftSettings
from unstuck.training.transcripts import Transcripts

ROUND = 200
_LONE_CHECKPOINT = "checkpoint.safetensors"  # where the first runs of format 1 kept theirs


def sft(*, env: EnvLike | None = None, progress: Progress | None = None, **settings: Any) -> Path:
    """Train, and return the folder of the finished model. Keywords are the fields of `SftSettings`."""
    s = SftSettings.of(settings)
    name = env or s.env
    require_tracker(s.track)
    if s.model is not None and s.model_fields_set & {"kind", "width", "layers"}:
        raise InputError("kind, width and layers shape a new model; leave them out when starting from --model")
    if s.workers or s.ray:
        return launch(sft, s, settings | {"env": env}, progress)
    with joined() as ranks, ExitStack() as stack:
        world = stack.enter_context(open_env(name, s, training=True))
        split = s.split or world.training_split
        recorded = s.transcripts and Transcripts(s.transcripts, world if env else None)
        tasks = tasks_of(recorded or world, split)
        (recorded or world).require_expert(tasks)
        start = None if s.model is None else load_model(s.model, dtype="float32", device=s.device)
        causal = start.network.traits.causal if start else s.kind == "causal"
        if recorded:
            coach = Coach([recorded], tasks, slips=0)
        else:
            usual = [one for one in ("agentboard", "native") if one in world.protocols]
            usual = [world.protocol] if causal or world is env else usual
            envs = [
                world if one == world.protocol else stack.enter_context(open_env(name, s, protocol=one))
                for one in s.protocols or usual
            ]
            coach = Coach(envs, tasks, s.slips)
        course = (CausalCourse if causal else DiffusionCourse)(s, coach, start)
        model = course.model
        named = {key: value for key, value in world.describe().items() if key in ("env", "code")}
        identity = {
            "settings": s.model_dump(mode="json", exclude={*SOURCES, "transcripts"}) | {"split": split} | named,
            "versions": {"model": model.folder and locate.version(model.folder), "data": data_version(tasks)},
        }
        out = s.out or default_folder(f"sft-{named['env']}", identity)
        if len(set(ranks.gather(model.require_chat().tokenizer.backend_tokenizer.to_str()))) > 1:
            raise CrashError(
                "the ranks made different tokenizers, since their experts played differently; use one rank"
            )
        with open_run(out, "sft", identity, {"model": s.model, "data": s.transcripts or s.data}, ranks=ranks):
            if not ranks.first((out / "final").exists):
                with tracking(s.track, out) as track:
                    _train(course, s, out, for_the_leader(progress), track, ranks)
            ranks.first(lambda: _clean(out))
    return out / "final"


def _train(course: Course[Any], s: SftSettings, out: Path, progress: Progress, track: Track, ranks: Ranks) -> None:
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


def _clean(out: Path) -> None:
    (out / _LONE_CHECKPOINT).unlink(missing_ok=True)
    rmtree(out / "checkpoints", ignore_errors=True)
