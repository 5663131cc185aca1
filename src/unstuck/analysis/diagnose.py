"""Reflect Reverse's test of task-blindness (its Appendix A), on the states in which a run's agent retried.

In each, the repeated action and one other are scored under the true goal and under ten others. A model that attends
to its goal changes its preference as the goal changes. One that is blind to it does not.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from unstuck.agent.agent import Agent
from unstuck.agent.opening import open_model, version_of
from unstuck.agent.settings import AgentSettings
from unstuck.agent.speaker import Question
from unstuck.analysis.diagnose_figure import draw
from unstuck.analysis.diagnose_states import State, retry_states
from unstuck.analysis.diagnose_statistics import Table, statistics
from unstuck.analysis.settings import DiagnoseSettings
from unstuck.envs import BUILT_IN, briefings, make_env
from unstuck.errors import InputError
from unstuck.models.locate import without_base
from unstuck.models.server import is_url
from unstuck.runs.folder import Record, read_config, replacing, write_json
from unstuck.seeds import derive_seed

OTHER_GOALS = 10
_BATCH = 8  # states


def diagnose(run: str | Path, *, progress: Callable[[int, int, str], None] | None = None, **settings: Any) -> Record:
    """Return what `diagnosis.json` holds. Keywords are the fields of `DiagnoseSettings`.

    With no retry states, "states" is 0, "models" is empty and nothing is written.
    """
    s, run = DiagnoseSettings.of(settings), Path(run)
    config, out = read_config(run), s.out or run
    if config.get("command") not in ("eval", "train"):
        raise InputError(f"{run} holds no episodes; diagnose takes a run of eval or train")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out names a folder")
    states, total, goals = retry_states(run / "episodes.jsonl", s.states)
    if not states:
        return {"states": 0, "retry_states": 0, "models": []}
    if len(goals) < 3:
        raise InputError(f"the test swaps goals, and {run} has only {len(goals)}; evaluate at least 3 different ones")

    agents = dict([_own_agent(run, config, s) if s.model is None else (s.model, _agent(s.model, s))])
    if s.reference is not None:
        agents[f"{s.reference} (reference)"] = _agent(s.reference, s)
    if any(agent.settings.prompt != "compact" for agent in agents.values()):  # that one shows no rules
        states = _briefed(states, config, s)
    others = min(OTHER_GOALS, len(goals) - 1)
    tables: dict[str, list[Table]] = {name: [] for name in agents}
    pairs = []
    for start in range(0, len(states), _BATCH):
        if progress:
            progress(start, len(states), "scoring")
        batch = states[start : start + _BATCH]
        pairs += (own := _pairs(batch, list(agents.values())[-1] if s.reference else None))
        for name, agent in agents.items():
            tables[name].append(_scores(agent, batch, own, goals, others))
    if progress:
        progress(len(states), len(states), "scoring")

    episodes = [state.episode for state in states]
    scores = {name: np.concatenate(own) for name, own in tables.items()}
    result: Record = {
        "states": len(states),
        "retry_states": total,
        "episodes": len(set(episodes)),
        "other_goals": others,
        "models": [
            {"model": name} | statistics(own, episodes) | {"scores": own.tolist()} for name, own in scores.items()
        ],
        "where": [
            {"line": state.episode + 1, "turn": len(state.situation.history), "repeated": a, "alternative": b}
            for state, (a, b) in zip(states, pairs, strict=True)
        ],
    }
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / "diagnosis.json", result)
    with replacing(out / "diagnosis.png") as partial:
        partial.write_bytes(draw(result["models"]))
    return result | {"folder": str(out)}


def _agent(name: str | Path, s: DiagnoseSettings, **settings: Any) -> Agent:
    return Agent(open_model(name, s, s), "forward", **settings | s.model_dump(include={"turns"}, exclude_none=True))


def _own_agent(run: Path, config: Record, s: DiagnoseSettings) -> tuple[str, Agent]:
    """With the prompt that it played under. For a training run that has ended, it is the trained model."""
    sources, trained = config["sources"], (run / "final").is_dir()
    if sources["model"] is None:
        raise InputError(f"no saved model played {run}; name one to test on its retry states with --model")
    # A key goes only to an address that the user gives, never to one that a folder names.
    if sources.get("server") or is_url(sources["model"]):
        raise InputError(f"a server played {run}; give its address as --model, and --served-model {sources['model']}")
    name = str(run / "final") if trained else sources["model"]
    used = {key: config["settings"][key] for key in AgentSettings.model_fields.keys() & config["settings"].keys()}
    agent = _agent(name, s, **used | {"beta": None})
    version = version_of(agent.model)
    if not trained and config["versions"]["model"] not in (version, without_base(version)):
        raise InputError(f"{name} has changed since it played {run}; to test it anyway, give it as --model")
    return name, agent


def _briefed(states: Sequence[State], config: Record, s: DiagnoseSettings) -> list[State]:
    """The rules and the example are not in a run folder, so the environment is asked for them."""
    settings = config["settings"]
    if settings["env"] not in BUILT_IN:  # a folder must not be able to name code that is then run
        return list(states)
    data = s.data or config["sources"].get("data")
    columns = {key: config["sources"].get(key) for key in ("question_column", "answer_column")}
    with closing(make_env(settings["env"], data=data, protocol=settings["protocol"], **columns)) as env:
        found = briefings(env, env.default_split, {state.kind for state in states})
    return [state._replace(situation=replace(state.situation, briefing=found[state.kind])) for state in states]


def _pairs(states: Sequence[State], reference: Agent | None) -> list[tuple[str, str]]:
    """The repeated action and its alternative. The tested model has no say, or its margins would be biased."""
    if reference is None:
        return [(state.repeated, Random(state.seed).choice(state.alternatives)) for state in states]
    liked = reference.speaker.score([Question(one.situation, one.alternatives, one.seed) for one in states], "action")
    return [(one.repeated, one.alternatives[int(np.argmax(own.means))]) for one, own in zip(states, liked, strict=True)]


def _scores(
    agent: Agent, states: Sequence[State], pairs: Sequence[tuple[str, str]], goals: Sequence[str], others: int
) -> Table:
    """Summed log-likelihoods. One seed serves all of a state's goals, so a diffusion model's masks are the same."""
    questions = []
    for state, pair in zip(states, pairs, strict=True):
        true = state.situation.goal
        drawn = Random(derive_seed(state.seed, "goals")).sample(goals, others + 1)
        for goal in [true, *(goal for goal in drawn if goal != true)][: others + 1]:
            questions.append(Question(replace(state.situation, goal=goal), pair, state.seed))
    scores = [np.multiply(own.means, own.lengths) for own in agent.speaker.score(questions, "action")]
    return np.array(scores).reshape(len(states), others + 1, 2)
