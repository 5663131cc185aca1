"""The one episode loop, for evaluation, base rollouts and retries. Many episodes advance together, so that a model
always sees a batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Literal, Self

from unstuck.agent.decision import Decision
from unstuck.envs.base import Env, Guidance, Situation, Step, Task, Turn
from unstuck.errors import CrashError, DivergenceError
from unstuck.seeds import derive_seed

MAX_STEPS = 30
"""The step budget where a protocol has none."""
_PATIENCE = 0.1  # of the model's last turn: waiting that long for a whole batch costs less than splitting it
_THREADS = 64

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
    diverged: bool = False
    """Of a retry: the environment could not go back to the pivot, so it started over."""

    @property
    def reward(self) -> float:
        # Shares of a score must add up to exactly 1, which is what counts as a success.
        return round(sum(step.reward for step in self.steps), 9)

    @property
    def own_turn(self) -> int:
        """The first turn that is not its base's."""
        return self.guidance.turn if self.guidance else 0

    def retry(self, guidance: Guidance) -> Self:
        """The same episode, taken back to the moment before its decision number `guidance.turn`."""
        pivot = guidance.turn
        situations = [*self.situations[:pivot], replace(self.situations[pivot], guidance=guidance)]
        past = situations, self.decisions[:pivot], self.steps[: pivot + 1], self.snapshots[: pivot + 1]
        return type(self)(self.task, derive_seed(self.seed, "retry"), *past, guidance)

    def start_over(self) -> None:
        """Give up the turns that a retry took from its base. It keeps its guidance, from turn 0."""
        self.situations, self.decisions, self.steps, self.snapshots = [], [], [], []
        self.guidance, self.diverged = self.guidance and self.guidance._replace(turn=0), True

    def last_situation(self) -> Situation:
        """With every turn that was played in its history."""
        situation, decision = self.situations[len(self.decisions) - 1], self.decisions[-1]
        turn = Turn(decision.action, self.steps[-1].observation, decision.thought, situation.actions, decision.reply)
        return replace(situation, history=(*situation.history, turn), actions=())

    def closing(self) -> str:
        """For the one who reflects on it."""
        steps = f"{len(self.decisions)} of {self.max_steps} steps"
        return f"The episode is over: {self.reason or self.end}. The reward is {self.reward:g}, after {steps}."


@dataclass(frozen=True)
class Script:
    """A policy that needs no batch, and may consult the environment in which its episode is played."""

    act: Callable[[Env, Situation], Decision]


def _as_the_expert(env: Env, situation: Situation) -> Decision:
    thought, action = env.expert(situation)
    return Decision(action, thought)


EXPERT_POLICY = Script(_as_the_expert)


def play(
    env: Env, policy: Policy | Script, episodes: Iterable[Episode], max_steps: int, width: int
) -> Iterator[Episode]:
    """Play new episodes or retries, `width` at a time, and yield them as they end.

    An environment that raises ends its own episode with an error. A policy that raises ends them all.
    """
    waiting, width = iter(episodes), min(width, env.capacity or width)
    idle: list[Env] = []
    patience = 0.0
    with closing(_Table(env, width)) as table:
        while True:
            for episode in islice(waiting, width - len(table)):
                episode.max_steps = max_steps
                table.run(_begin, episode, idle.pop() if idle else table.clone())
            if not table:
                return
            ready = table.ready(patience)
            acting = [(episode, own) for episode, own in ready if episode.end is None]
            ended = [(episode, own) for episode, own in ready if episode.end is not None]
            idle += [own for _, own in ended]
            yield from (episode for episode, _ in ended)
            if isinstance(policy, Script):
                for episode, own in acting:
                    table.run(partial(_follow, policy), episode, own)
            elif acting:
                seeds = [derive_seed(episode.seed, episode.task.id, len(episode.decisions)) for episode, _ in acting]
                started = perf_counter()
                decisions = policy([episode.situations[-1] for episode, _ in acting], seeds)
                patience = _PATIENCE * (perf_counter() - started)
                for (episode, own), decision in zip(acting, decisions, strict=True):
                    table.run(partial(_act, decision), episode, own)


class _Table:
    """The episodes whose environments are at work. One that is not remote does its work at once."""

    def __init__(self, env: Env, width: int) -> None:
        self._env, self._threads = env, ThreadPoolExecutor(min(width, _THREADS)) if env.remote else None
        self._clones: list[Env] = []
        self._seats: list[tuple[Episode, Env, Future[None] | None]] = []

    def __len__(self) -> int:
        return len(self._seats)

    def clone(self) -> Env:
        self._clones.append(self._env.clone())
        return self._clones[-1]

    def run(self, work: Callable[[Episode, Env], None], episode: Episode, env: Env) -> None:
        def guarded() -> None:
            try:
                work(episode, env)
            except Exception as error:
                episode.end, episode.error = "error", f"{type(error).__name__}: {error}"

        self._seats.append((episode, env, self._threads.submit(guarded) if self._threads else None))
        if not self._threads:
            guarded()

    def ready(self, patience: float) -> list[tuple[Episode, Env]]:
        """All, if they finish within `patience` seconds. Otherwise half, and the rest step while the model works."""
        busy = wait([future for *_, future in self._seats if future], patience).not_done
        while len(busy) > len(self._seats) // 2:
            busy = wait(busy, return_when=FIRST_COMPLETED).not_done
        ready = [(episode, env) for episode, env, future in self._seats if future not in busy]
        self._seats = [seat for seat in self._seats if seat[2] in busy]
        return ready

    def close(self) -> None:
        # A step that hangs must not hold up an interrupt. Its thread ends when the environment closes.
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        busy = {id(env): future for _, env, future in self._seats if future}
        for env in self._clones:
            if id(env) in busy:
                busy[id(env)].add_done_callback(partial(_close, env))
            else:
                env.close()


def _close(env: Env, _: Future[None]) -> None:
    env.close()


def _begin(episode: Episode, env: Env) -> None:
    if episode.snapshots:
        try:
            env.restore(episode.snapshots[-1])
            return
        except DivergenceError:
            episode.start_over()
    _observe(episode, env, env.reset(episode.task))


def _follow(script: Script, episode: Episode, env: Env) -> None:
    _act(script.act(env, episode.situations[-1]), episode, env)


def _act(decision: Decision, episode: Episode, env: Env) -> None:
    if decision.fault == "out of context":
        episode.end = "out of context"
    else:
        episode.decisions.append(decision)
        _observe(episode, env, env.step(decision.action))


def _observe(episode: Episode, env: Env, step: Step) -> None:
    episode.steps.append(step)
    if step.terminated:
        episode.end = "success" if step.success else "failure"
        # The environment sees only an action that it does not know; the agent knows why there was none.
        episode.reason = step.reason and ((episode.decisions and episode.decisions[-1].fault) or step.reason)
    elif step.truncated or len(episode.decisions) >= episode.max_steps:
        episode.end = "success" if step.success else "out of steps"
    else:
        situation = episode.last_situation() if episode.decisions else opening(episode.task, step, env)
        episode.situations.append(replace(situation, actions=tuple(env.choices()), guidance=episode.guidance))
        episode.snapshots.append(env.snapshot())


def opening(task: Task, step: Step, env: Env) -> Situation:
    """The situation that a reset gives, before its valid actions are known."""
    goal = task.goal or step.goal
    if not (goal or step.observation).strip():
        raise CrashError("the task has no goal, and its first observation is empty")
    return Situation(goal or step.observation, step.observation if goal else "", briefing=env.briefing())
