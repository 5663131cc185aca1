"""Plays every task under every seed and selector, into a run folder that can be resumed."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from unstuck.agent.episodes import MAX_STEPS, Episode, play
from unstuck.agent.opening import ModelLike
from unstuck.agent.settings import SELECTORS
from unstuck.envs import EnvLike, data_version, open_env, tasks_of
from unstuck.envs.base import Env, Task
from unstuck.errors import InputError, unknown
from unstuck.evaluation.attempts import with_retries
from unstuck.evaluation.metrics import Outcome, outcome, summarize
from unstuck.evaluation.players import Players, players_for
from unstuck.evaluation.records import episode_record
from unstuck.evaluation.settings import EXPERT, EvalSettings
from unstuck.runs.folder import Record, append_in_turn, default_folder, open_run, read_log, rewrite_log, write_json
from unstuck.runs.launch import Progress, for_the_leader, launch
from unstuck.runs.ranks import joined
from unstuck.runs.tracking import require_tracker, tracking

MAX_TASKS = 100_000


def evaluate(
    model: ModelLike = "starter-diffusion",
    env: EnvLike = "household",
    *,
    progress: Progress | None = None,
    **settings: Any,
) -> Record:
    """Run an evaluation, and return its `summary.json`. Keywords are the fields of `EvalSettings`.

    `progress` is told the episodes done, their total and a short note. Without `out`, the folder is one under
    `runs/` that is named after the settings; the summary gives it as "folder".
    """
    s = EvalSettings.of(settings)
    if s.workers or s.ray:
        return launch(evaluate, s, settings | {"model": model, "env": env}, progress)
    seeds, tell = list(dict.fromkeys(s.seeds)), for_the_leader(progress)
    with joined() as ranks, open_env(env, s) as world:
        split, tasks, selectors, max_steps = resolve(world, s)
        players = players_for(model, selectors, s, world, tasks)
        selectors = selectors or [select for select in players.policies if select != EXPERT]
        chosen = {"split": split, "limit": s.limit, "select": selectors, "seeds": seeds, "max_steps": max_steps}
        identity = {
            "settings": world.describe() | chosen | players.settings,
            "versions": {"model": players.version, "data": data_version(tasks)},
        }
        # Two servers may well call their models by one name.
        where = {"server": players.sources["server"]} if "server" in players.sources else {}
        out = s.out or default_folder(f"eval-{world.describe()['env']}", identity | where)
        sources = players.sources | s.model_dump(include={"data", "labels", "question_column", "answer_column"})
        about: Record = {"progress_name": world.progress_name}
        with open_run(out, "eval", identity, sources, about, ranks), tracking(s.track, out) as track:
            log = out / "episodes.jsonl"
            done = ranks.first(lambda: _resume(log, max_steps))
            own: list[Outcome] = []
            total = len(selectors) * len(seeds) * len(tasks)
            for select in selectors:
                left = (Episode(task, seed) for seed in seeds for task in tasks if (select, seed, task.id) not in done)
                jobs = islice(left, ranks.rank, None, ranks.size)
                tell(min(len(done) + len(own) * ranks.size, total), total, select)
                for record in _records(world, players, select, jobs, max_steps, s):
                    append_in_turn(log, record, ranks)
                    own.append(outcome(record, max_steps))
                    tell(min(len(done) + len(own) * ranks.size, total), total, select)  # the others are about as far
            summary = summarize(chain(done.values(), *ranks.gather(own)), selectors, s.attempts) | about
            ranks.first(lambda: write_json(out / "summary.json", summary))
            track(0, {result["select"]: result for result in summary["results"]})
    return summary | {"folder": str(out)}


def resolve(env: Env, s: EvalSettings) -> tuple[str, list[Task], list[str], int]:
    """The split, its tasks, the selectors (none for the model's default) and the step budget, all checked."""
    require_tracker(s.track)
    if s.pivot and s.attempts == 1:
        raise InputError("pivot says where a further attempt starts; allow some with --attempts")
    selectors, split = list(dict.fromkeys(s.select)), s.split or env.default_split
    for select in selectors:
        if select not in (*SELECTORS, EXPERT):
            raise unknown("selector", select, [*SELECTORS, EXPERT])
    if env.takes_replies_as_they_are:
        if set(selectors) - {"sample", EXPERT}:
            raise InputError("the r3l protocol takes each reply as it is; use --select sample")
        selectors = selectors or ["sample"]
    tasks = tasks_of(env, split)[: s.limit]
    if len(tasks) > MAX_TASKS:
        raise InputError(f"the {split} split has {len(tasks):,} tasks; take at most {MAX_TASKS:,} with --limit")
    env.require_scores(tasks)
    if EXPERT in selectors:
        env.require_expert(tasks)
    return split, list(tasks), selectors, s.max_steps or env.step_limit or MAX_STEPS


def _records(
    env: Env, players: Players, select: str, jobs: Iterator[Episode], max_steps: int, s: EvalSettings
) -> Iterator[Record]:
    width = s.batch or players.batch
    playing = partial(play, env, players.policies[select], max_steps=max_steps, width=width)
    if select not in players.retriers:
        yield from (episode_record(select, episode, env.questions) for episode in playing(jobs))
        return
    for episode, later in with_retries(playing, jobs, players.retriers[select], s.attempts, width):
        # A crash in any attempt leaves the task's result unknown, so it is played again on resume.
        error = next((attempt["error"] for attempt in later if attempt["error"]), episode.error)
        yield episode_record(select, episode, env.questions) | {"error": error, "later": later}


def _resume(log: Path, max_steps: int) -> dict[tuple[str, int, str], Outcome]:
    """The episodes that need not be played again. Crashed ones get another try."""
    try:
        outcomes = [outcome(record, max_steps) for record in read_log(log)]
    except (KeyError, TypeError) as error:
        raise InputError(f"{log} holds a line that is no episode ({error!r}); delete that line to go on") from None
    if any(one.crashed for one in outcomes):
        rewrite_log(log, (record for record in read_log(log) if record["error"] is None))
    return {(one.select, one.seed, one.task): one for one in outcomes if not one.crashed}
