"""From a model's name to a policy for each selector."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unstuck.agent.agent import Agent
from unstuck.agent.episodes import EXPERT_POLICY, Policy, Script
from unstuck.agent.opening import ModelLike, open_model, version_of
from unstuck.agent.retries import Retrier
from unstuck.agent.settings import AgentSettings, Pivot
from unstuck.agent.speaker import SPANS
from unstuck.envs.base import Env, Task
from unstuck.errors import InputError
from unstuck.evaluation.settings import EXPERT, EvalSettings
from unstuck.models.server import Server, is_url
from unstuck.runs.folder import Record

_SMALL_MODEL = 50_000_000  # parameters


@dataclass
class Players:
    policies: dict[str, Policy | Script] = field(default_factory=lambda: {EXPERT: EXPERT_POLICY})
    settings: Record = field(default_factory=dict)
    version: str | None = None
    sources: Record = field(default_factory=lambda: {"model": None})
    batch: int = 256
    retriers: dict[str, Retrier] = field(default_factory=dict)
    """Of the selectors that get further attempts."""


def players_for(
    model: ModelLike, selectors: Sequence[str], s: EvalSettings, env: Env, tasks: Sequence[Task]
) -> Players:
    players = Players()
    if list(selectors) == [EXPERT]:
        return players
    if s.served_model and not is_url(model):
        raise InputError("served_model names a model on a server; give the server's address as --model")
    loaded = open_model(model, s, s)
    named: list[str | None] = [select for select in selectors if select != EXPERT]
    built = [Agent(loaded, select, questions=env.questions, **s.given(AgentSettings)) for select in named or [None]]
    agents = {agent.select: agent for agent in built}
    for task in tasks:
        try:
            if task.goal:
                built[0].speaker.check(task.goal)
        except InputError as error:
            raise InputError(f"task {task.id}: {error}") from None

    players.policies |= {select: agent.decide_all for select, agent in agents.items()}
    betas = {select: agent.settings.beta for select, agent in agents.items() if select in SPANS}
    players.settings, players.version = built[0].settings.model_dump(mode="json") | {"beta": betas}, version_of(loaded)
    if s.attempts > 1:
        players.retriers = {select: retrier_for(agent, s.pivot) for select, agent in agents.items()}
        players.settings |= {"attempts": s.attempts, "pivot": players.retriers[built[0].select].pivot}
    if isinstance(loaded, Server):
        players.sources, players.batch = {"model": loaded.name, "server": loaded.url}, 2 * loaded.concurrency
    else:
        module = loaded.network.module
        players.settings["dtype"] = str(module.dtype).removeprefix("torch.")
        players.sources = {"model": model if isinstance(model, str | Path) else loaded.folder}
        # A large model is busy enough with few, and an interrupted run replays those that were under way.
        players.batch = 256 if module.num_parameters() < _SMALL_MODEL else 32
    return players


def retrier_for(agent: Agent, pivot: Pivot | None) -> Retrier:
    if pivot == "evidence" and isinstance(agent.model, Server):
        agent.model.require_log_probs("an evidence pivot")
    speaker = agent.speaker
    return Retrier(speaker, speaker.reviewer(None, agent.settings.temperature, False), pivot or speaker.usual_pivot)
