"""The one episode loop. Many episodes advance together, so that a model always sees a batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from unstuck.agent.decision import Decision
from unstuck.envs.base import Env, Situation, Step, Task, Turn
from unstuck.seeds import derive_seed

MAX_STEPS = 30
"""The step budget where a protocol has none."""

Policy = Callable[[Sequence[Situation], Sequence[int]], list[Decision]]
"""Situations and a seed for each, to decisions."""

End = Literal["success", "failure", "out of steps", "error"]


@dataclass
class Episode:
    task: Task
    seed: int
    situations: list[Situation] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    """The reset, then the result of each decision."""
    end: End | None = None
    error: str | None = None


def expert_policy(env: Env) -> Policy:
    def decide(situations: Sequence[Situation], _: Sequence[int]) -> list[Decision]:
        return [Decision(action, thought) for thought, action in map(env.expert, situations)]

    return decide


def play(env: Env, policy: Policy, jobs: Iterable[tuple[Task, int]], max_steps: int, width: int) -> Iterator[Episode]:
    """Play each (task, seed), `width` at a time, and yield the episodes as they end.

    An environment that raises ends its own episode with an error. A policy that raises ends them all.
    """
    waiting = iter(jobs)
    live: list[tuple[Episode, Env]] = []
    idle: list[Env] = []
    try:
        while True:
            for task, seed in islice(waiting, width - len(live)):
                episode, own = Episode(task, seed), idle.pop() if idle else env.clone()
                live.append((episode, own))
                with _guard(episode):
                    _observe(episode, own, own.reset(task), max_steps)
            if not live:
                return
            if acting := [(episode, own) for episode, own in live if episode.end is None]:
                seeds = [derive_seed(episode.seed, episode.task.id, len(episode.decisions)) for episode, _ in acting]
                decisions = policy([episode.situations[-1] for episode, _ in acting], seeds)
                for (episode, own), decision in zip(acting, decisions, strict=True):
                    episode.decisions.append(decision)
                    with _guard(episode):
                        _observe(episode, own, own.step(decision.action), max_steps)
            ended = [(episode, own) for episode, own in live if episode.end is not None]
            live = [(episode, own) for episode, own in live if episode.end is None]
            idle += [own for _, own in ended]
            yield from (episode for episode, _ in ended)
    finally:
        for own in idle + [own for _, own in live]:
            own.close()


def _observe(episode: Episode, env: Env, step: Step, max_steps: int) -> None:
    episode.steps.append(step)
    if step.terminated:
        episode.end = "success" if step.success else "failure"
    elif step.truncated or len(episode.decisions) >= max_steps:
        episode.end = "out of steps"
    else:
        history: tuple[Turn, ...] = ()
        if episode.decisions:
            last = episode.decisions[-1]
            history = (*episode.situations[-1].history, Turn(last.action, step.observation, last.thought))
        opening = episode.steps[0].observation
        episode.situations.append(Situation(episode.task.goal, opening, history, tuple(env.actions()), env.briefing()))


@contextmanager
def _guard(episode: Episode) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        episode.end, episode.error = "error", f"{type(error).__name__}: {error}"
