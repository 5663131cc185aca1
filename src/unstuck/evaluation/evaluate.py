"""Plays every task under every seed and selector, into a run folder that can be resumed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unstuck.agent.episodes import EXPERT_POLICY, MAX_STEPS, Episode, Policy, Script, play
from unstuck.agent.settings import SELECTORS, AgentSettings
from unstuck.envs import EnvLike, data_version, open_env
from unstuck.envs.base import Env, Situation, Task
from unstuck.errors import InputError, unknown
from unstuck.evaluation.metrics import Outcome, outcome, summarize
from unstuck.evaluation.records import episode_record
from unstuck.evaluation.settings import EXPERT, EvalSettings
from unstuck.models import locate
from unstuck.runs.folder import Record, append, default_folder, open_run, read_log, rewrite_log, write_json

if TYPE_CHECKING:
    from unstuck.models.model import Model

MAX_TASKS = 100_000
_SMALL_MODEL = 50_000_000  # parameters


@dataclass
class _Players:
    policies: dict[str, Policy | Script] = field(default_factory=dict)
    settings: Record = field(default_factory=dict)
    version: str | None = None
    batch: int = 256


def evaluate(
    model: "str | Path | Model" = "starter-diffusion",
    env: EnvLike = "household",
    *,
    progress: Callable[[int, int, str], None] | None = None,
    **settings: Any,
) -> Record:
    """Run an evaluation, and return its `summary.json`. Keywords are the fields of `EvalSettings`.

    `progress` is told the episodes done, their total and a short note. Without `out`, the folder is one under
    `runs/` that is named after the settings; the summary gives it as "folder".
    """
    s = EvalSettings.of(settings)
    selectors, seeds = list(dict.fromkeys(s.select)), list(dict.fromkeys(s.seeds))
    for select in selectors:
        if select not in (*SELECTORS, EXPERT):
            raise unknown("selector", select, [*SELECTORS, EXPERT])
    with open_env(env, s) as world:
        split = s.split or world.default_split
        tasks = world.tasks(split)[: s.limit]
        if len(tasks) > MAX_TASKS:
            raise InputError(f"the {split} split has {len(tasks):,} tasks; take at most {MAX_TASKS:,} with --limit")
        tasks = list(tasks)
        max_steps = s.max_steps or world.step_limit or MAX_STEPS
        if world.takes_replies_as_they_are:
            if set(selectors) - {"sample", EXPERT}:
                raise InputError("the r3l protocol takes each reply as it is; use --select sample")
            selectors = selectors or ["sample"]
        if EXPERT in selectors:
            world.require_expert(tasks)
        players = _players(model, selectors, s, world, tasks)
        selectors = selectors or [select for select in players.policies if select != EXPERT]
        chosen = {"split": split, "limit": s.limit, "select": selectors, "seeds": seeds, "max_steps": max_steps}
        identity = {
            "settings": world.describe() | chosen | players.settings,
            "versions": {"model": players.version, "data": data_version(tasks)},
        }
        out = s.out or default_folder(f"eval-{world.describe()['env']}", identity)
        name = model if isinstance(model, str | Path) else model.folder
        with open_run(out, "eval", identity, {"model": players.version and name, "data": s.data, "labels": s.labels}):
            log = out / "episodes.jsonl"
            done = _resume(log, max_steps)
            total = len(selectors) * len(seeds) * len(tasks)
            for select in selectors:
                jobs = (Episode(task, seed) for seed in seeds for task in tasks if (select, seed, task.id) not in done)
                if progress:
                    progress(len(done), total, select)
                for episode in play(world, players.policies[select], jobs, max_steps, s.batch or players.batch):
                    record = episode_record(select, episode)
                    append(log, record)
                    done[select, episode.seed, episode.task.id] = outcome(record, max_steps)
                    if progress:
                        progress(len(done), total, select)
            summary = summarize(done.values(), selectors)
            write_json(out / "summary.json", summary)
    return summary | {"folder": str(out)}


def _players(
    model: "str | Path | Model", selectors: Sequence[str], s: EvalSettings, env: Env, tasks: Sequence[Task]
) -> _Players:
    players = _Players({EXPERT: EXPERT_POLICY})
    if list(selectors) == [EXPERT]:
        return players
    source = locate.locate(model) if isinstance(model, str | Path) else model

    # torch takes seconds to import, so everything that can be refused without it has been.
    from unstuck.agent.agent import Agent
    from unstuck.models.load import load_model

    loaded = load_model(source, dtype=s.dtype, device=s.device) if isinstance(source, Path) else source
    named: list[str | None] = [select for select in selectors if select != EXPERT]
    built = [Agent(loaded, select, **s.given(AgentSettings)) for select in named or [None]]
    agents = {agent.select: agent for agent in built}
    agent = next(iter(agents.values()))
    for task in tasks:
        try:
            if agent.prompter.prompt(Situation(task.goal)) is None:
                raise InputError("the goal is too long: it leaves no room for a reply in the model's context")
        except InputError as error:
            raise InputError(f"task {task.id}: {error}") from None

    module = loaded.network.module
    players.policies |= {select: agent.decide_all for select, agent in agents.items()}
    players.settings = agent.settings.model_dump(mode="json") | {
        "beta": {select: agent.settings.beta for select, agent in agents.items() if select in ("forward", "reverse")},
        "dtype": str(module.dtype).removeprefix("torch."),
    }
    players.version = locate.version(loaded.folder) if loaded.folder else "unsaved"
    # A large model is busy enough with few, and an interrupted run replays those that were under way.
    players.batch = 256 if module.num_parameters() < _SMALL_MODEL else 32
    return players


def _resume(log: Path, max_steps: int) -> dict[tuple[str, int, str], Outcome]:
    """The episodes that need not be played again. Crashed ones get another try."""
    try:
        outcomes = [outcome(record, max_steps) for record in read_log(log)]
    except (KeyError, TypeError) as error:
        raise InputError(f"{log} holds a line that is no episode ({error!r}); delete that line to go on") from None
    if any(one.crashed for one in outcomes):
        rewrite_log(log, (record for record in read_log(log) if record["error"] is None))
    return {(one.select, one.seed, one.task): one for one in outcomes if not one.crashed}
