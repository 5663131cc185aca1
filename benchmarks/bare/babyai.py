"""minigrid alone: its own steps and image, with no text and no search for compound actions.

The steps behind the expert's actions are looked up beforehand, so this plays the expert's episodes of the test split.
"""

from pathlib import Path

from unstuck import make_env
from unstuck.agent.episodes import EXPERT_POLICY, Episode, play
from unstuck.envs.babyai.level import LEVELS, make_grid
from unstuck.envs.base import Task

_MAX_STEPS = 1000


class Bare:
    def __init__(self, data: Path | None) -> None:
        env = make_env("babyai", protocol="native")
        episodes = play(env, EXPERT_POLICY, [Episode(task, 0) for task in env.tasks("test")], _MAX_STEPS, 1)
        self._plans = {
            episode.task.id: [
                state.moves[decision.action].steps
                for state, decision in zip(episode.snapshots, episode.decisions, strict=True)
            ]
            for episode in episodes
        }
        self._grids = {name: make_grid(name) for name in LEVELS}

    def reset(self, task: Task) -> None:
        name, _, seed = task.id.partition("/")
        self._grid, self._plan = self._grids[name], iter(self._plans[task.id])
        self._grid.reset(seed=int(seed))

    def step(self, action: str) -> None:
        for step in next(self._plan):
            self._grid.step(step)

    def close(self) -> None:
        self._grids.clear()
