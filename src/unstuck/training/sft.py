"""A run that teaches a model from an expert's play or from transcripts: what is checked before it, and its folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from unstuck.envs import EnvLike, data_version, open_env, tasks_of
from unstuck.envs.base import Env, Task
from unstuck.errors import CrashError, InputError
from unstuck.garbage import no_collection
from unstuck.models import locate
from unstuck.runs.folder import default_folder, open_run
from unstuck.runs.launch import Progress, for_the_leader, launch
from unstuck.runs.ranks import joined
from unstuck.runs.tracking import require_tracker, tracking
from unstuck.training.coach import Coach
from unstuck.training.settings import SOURCES, SftSettings
from unstuck.training.transcripts import Transcripts


def sft(*, env: EnvLike | None = None, progress: Progress | None = None, **settings: Any) -> Path:
    """Train, and return the folder of the finished model. Keywords are the fields of `SftSettings`."""
    s = SftSettings.of(settings)
    name = env or s.env
    if s.workers or s.ray:
        return launch(sft, s, settings | {"env": env}, progress)
    with joined() as ranks, ExitStack() as stack:
        world = stack.enter_context(open_env(name, s, training=True))
        teacher, split, tasks = resolve(world, s, named=env is not None)
        source = None if s.model is None else locate.locate(s.model)

        # torch takes seconds to import, so everything that can be refused without it has been.
        with no_collection():
            from unstuck.models.load import load_model
            from unstuck.training.courses import CausalCourse, DiffusionCourse
            from unstuck.training.rounds import clean, run_rounds

        start = None if source is None else load_model(source, dtype="float32", device=s.device)
        causal = start.network.traits.causal if start else s.kind == "causal"
        if s.transcripts:
            coach = Coach([teacher], tasks, slips=0)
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
        tokenizer = model.require_chat().tokenizer.backend_tokenizer
        if ranks.size > 1 and len(set(ranks.gather(tokenizer.to_str()))) > 1:
            raise CrashError(
                "the ranks made different tokenizers, since their experts played differently; use one rank"
            )
        with open_run(out, "sft", identity, {"model": s.model, "data": s.transcripts or s.data}, ranks=ranks):
            if not ranks.first((out / "final").exists):
                with tracking(s.track, out) as track:
                    run_rounds(course, s, out, for_the_leader(progress), track, ranks)
            ranks.first(lambda: clean(out))
    return out / "final"


def resolve(env: Env, s: SftSettings, named: bool) -> tuple[Env, str, Sequence[Task]]:
    """Whose expert teaches, the split and its tasks, all checked. Transcripts get the rules of a `named` `env`."""
    require_tracker(s.track)
    if s.model is not None and s.model_fields_set & {"kind", "width", "layers"}:
        raise InputError("kind, width and layers shape a new model; leave them out when starting from --model")
    teacher = Transcripts(s.transcripts, env if named else None) if s.transcripts else env
    split = s.split or env.training_split
    teacher.require_expert(tasks := tasks_of(teacher, split))
    return teacher, split, tasks
