"""Episodes on the interpreter, under a protocol.

`native` is the stock engine's text, with no step limit. `agentboard` is the wrapper that the Reflect Reverse paper
evaluates under: shorter observations, two forgiving rewrites, one more command, 30 steps. `r3l` has the stock
text and 25 steps, and ends an episode at an invalid action or at the third of one action in a row.
"""

import re
from abc import abstractmethod
from typing import ClassVar, NamedTuple

from unstuck.envs.alfworld import expert, world
from unstuck.envs.alfworld.briefing import briefing
from unstuck.envs.alfworld.game import OLD_WORDING, Game, State
from unstuck.envs.base import Briefing, Situation, Snapshotted, Step, Task

Subgoals = tuple[re.Pattern[str], ...]

LIST_ACTIONS = "check valid actions"


class Episode(NamedTuple):
    game: Game
    subgoals: Subgoals | None
    state: State
    commands: dict[str, world.Command]
    view: str
    """What AgentBoard answers to `look`: the last arrival or opening."""
    reached: frozenset[int] = frozenset()
    steps: int = 0
    recent: tuple[str, ...] = ()
    """The last two actions."""


class Interpreter(Snapshotted[Episode]):
    protocols: ClassVar = {"native": None, "agentboard": 30, "r3l": 25}

    @abstractmethod
    def load(self, task: Task) -> tuple[Game, Subgoals | None]: ...

    def reset(self, task: Task) -> Step:
        game, subgoals = self.load(task)
        text = world.opening(game)
        self._episode = Episode(game, subgoals, game.start, world.commands(game, game.start), view=text)
        if self.protocol == "native":
            text = f"-= Welcome to TextWorld, ALFRED! =-\n\n{text}\n\nYour task is to: {game.sentence}"
        return Step(text, progress=None if subgoals is None else 0.0)

    def step(self, action: str) -> Step:
        game, subgoals, state, commands, view, reached, steps, recent = self.snapshot()
        agentboard = self.protocol == "agentboard"
        action = action.strip()
        if agentboard:
            action = re.sub(r"^(put \S+ \d+) (?:in|on) ", r"\1 in/on ", action.removesuffix("."))

        reason = None
        if self.protocol == "r3l":
            reason = "repetition" if recent == (action, action) else None if action in commands else "invalid action"

        text = labelled = world.NOTHING_HAPPENS
        if agentboard and action == LIST_ACTIONS:
            text = labelled = f"Choose an action from these valid actions: {', '.join(self.actions())}"
        elif not reason and (command := commands.get(action)):
            verb, o, r = command
            state, text = world.apply(game, state, command)
            commands = world.commands(game, state)
            if agentboard:
                text = view if verb == "look" else re.sub(r"^You arrive at loc \d+\. ", "", text)
                view = text if verb in ("go", "open") else view
            # Labels quote the old wording; a new game would lose that credit unnoticed.
            labelled = OLD_WORDING.did_put.format(o=o, r=r) if verb == "put" else text

        success = world.won(game, state)
        progress = None
        if subgoals is not None:
            reached |= {i for i, subgoal in enumerate(subgoals) if subgoal.search(labelled)}
            progress = 1.0 if success else len(reached) / (len(subgoals) + 1)
        self._episode = Episode(game, subgoals, state, commands, view, reached, steps + 1, (*recent[-1:], action))
        over = success or reason is not None
        return Step(text, float(success), progress, success, over, self.out_of_steps(steps + 1) and not over, reason)

    def actions(self) -> list[str]:
        return sorted(self.snapshot().commands) + [LIST_ACTIONS] * (self.protocol == "agentboard")

    def expert(self, situation: Situation) -> tuple[str, str]:
        return expert.act(situation)

    def briefing(self) -> Briefing:
        game = self.snapshot().game
        return briefing(game.goal.kind, game.wording, self.protocol, self.step_limit)
