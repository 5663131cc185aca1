"""The one episode loop, for evaluation, base rollouts and retries. Many episodes advance together, so that a model
always sees a batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, Self

from unstuck.agent.decision import Decision
from unstuck.envs.base import Env, Guidance, Situation, Step, Task, Turn
from unstuck.seeds import derive_seed

MAX_STEPS = 30
"""The step budget where a protocol has none."""

Policy = Callable[[Sequence[Situation], Sequence[int]], list[Decision]]
"""Situations and a seed for each, to decisions."""

End = Literal["success", "failure", "out of steps", "out of context", "error"]


@dataclass
class Episode:
    task: Task
    seed: int
    situations: list[Situation] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    """The reset, then the result of each decision."""
    snapshots: list[Any] = field(default_factory=list)
    """The environment at each situation."""
    guidance: Guidance | None = None
    """Of a retry. The turns before `guidance.turn` are its base's."""
    max_steps: int = MAX_STEPS
    end: End | None = None
    reason: str | None = None
    """Why a failure came early, such as "invalid action"."""
    error: str | None = None

    @property
    def reward(self) -> float:
        return sum(step.reward for step in self.steps)

    def retry(self, guidance: Guidance) -> Self:
        """The same episode, taken back to the moment before its decision number `guidance.turn`."""
        pivot = guidance.turn
        situations = [*self.situations[:pivot], replace(self.situations[pivot], guidance=guidance)]
        past = situations, self.decisions[:pivot], self.steps[: pivot + 1], self.snapshots[: pivot + 1]
        return type(self)(self.task, derive_seed(self.seed, "retry"), *past, guidance)

    def last_situation(self) -> Situation:
        """With every turn that was played in its history."""
        situation, decision = self.situations[len(self.decisions) - 1], self.decisions[-1]
        turn = Turn(decision.action, self.steps[-1].observation, decision.thought, situation.actions, decision.reply)
        return replace(situation, history=(*situation.history, turn), actions=())

    def closing(self) -> str:
        """For the one who reflects on it."""
        steps = f"{len(self.decisions)} of {self.max_steps} steps"
        return f"The episode is over: {self.reason or self.end}. The reward is {self.reward:g}, after {steps}."


def expert_policy(env: Env) -> Policy:
    def decide(situations: Sequence[Situation], _: Sequence[int]) -> list[Decision]:
        return [Decision(action, thought) for thought, action in map(env.expert, situations)]

    return decide


def play(env: Env, policy: Policy, episodes: Iterable[Episode], max_steps: int, width: int) -> Iterator[Episode]:
    """Play new episodes or retries, `width` at a time, and yield them as they end.

    An environment that raises ends its own episode with an error. A policy that raises ends them all.
    """
    waiting = iter(episodes)
    live: list[tuple[Episode, Env]] = []
    idle: list[Env] = []
    try:
        while True:
            for episode in islice(waiting, width - len(live)):
                own, episode.max_steps = idle.pop() if idle else env.clone(), max_steps
                live.append((episode, own))
                with _guard(episode):
                    if episode.snapshots:
                        own.restore(episode.snapshots[-1])
                    else:
                        _observe(episode, own, own.reset(episode.task))
            if not live:
                return
            if acting := [(episode, own) for episode, own in live if episode.end is None]:
                seeds = [derive_seed(episode.seed, episode.task.id, len(episode.decisions)) for episode, _ in acting]
                decisions = policy([episode.situations[-1] for episode, _ in acting], seeds)
                for (episode, own), decision in zip(acting, decisions, strict=True):
                    if decision.fault == "out of context":
                        episode.end = "out of context"
                        continue
                    episode.decisions.append(decision)
                    with _guard(episode):
                        _observe(episode, own, own.step(decision.action))
            ended = [(episode, own) for episode, own in live if episode.end is not None]
            live = [(episode, own) for episode, own in live if episode.end is None]
            idle += [own for _, own in ended]
            yield from (episode for episode, _ in ended)
    finally:
        for own in idle + [own for _, own in live]:
            own.close()


def _observe(episode: Episode, env: Env, step: Step) -> None:
    episode.steps.append(step)
    if step.terminated:
        episode.end = "success" if step.success else "failure"
        # The environment sees only an action that it does not know; the agent knows why there was none.
        episode.reason = step.reason and ((episode.decisions and episode.decisions[-1].fault) or step.reason)
    elif step.truncated or len(episode.decisions) >= episode.max_steps:
        episode.end = "out of steps"
    else:
        if episode.decisions:
            situation = episode.last_situation()
        else:
            situation = Situation(episode.task.goal, step.observation, briefing=env.briefing())
        episode.situations.append(replace(situation, actions=tuple(env.actions())))
        episode.snapshots.append(env.snapshot())


@contextmanager
def _guard(episode: Episode) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        episode.end, episode.error = "error", f"{type(error).__name__}: {error}"
