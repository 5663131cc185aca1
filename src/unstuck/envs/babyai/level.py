"""One level of minigrid, which makes the grid from a seed, carries out each step and judges the mission."""

from typing import Any, Literal, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator
from minigrid.envs.babyai.core import roomgrid_level, verifier

from unstuck.envs.babyai.scene import EMPTY, WALL, Scene, key_to

# AgentBoard's, in its order.
LEVELS = (
    *("GoToRedBallGrey", "GoToRedBall", "GoToRedBallNoDists", "GoToObjS6", "GoToLocalS8N7", "GoToObjMazeS7"),
    *("GoToImpUnlock", "GoToSeqS5R2", "GoToRedBlueBall", "GoToDoor", "GoToObjDoor", "Open", "OpenRedDoor"),
    *("OpenDoorLoc", "OpenRedBlueDoorsDebug", "OpenDoorsOrderN4Debug", "Pickup", "UnblockPickup", "PickupLoc"),
    *("PickupDistDebug", "PickupAbove", "Unlock", "UnlockLocalDist", "UnlockPickupDist", "BlockedUnlockPickup"),
    *("UnlockToUnlock", "FindObjS7", "KeyCorridorS6R3"),
)

# It prints each layout that it rejects. Redirecting standard output would also silence other threads.
vars(roomgrid_level)["print"] = lambda *_: None

_VERBS: dict[type, str] = {verifier.GoToInstr: "go to", verifier.OpenInstr: "open", verifier.PickupInstr: "pick up"}

Verdict = Literal["success", "failure"] | None


class Errand(NamedTuple):
    """A part of the mission that may be done now."""

    verb: str
    cells: frozenset[int]
    """Of the things that would do. One that is being carried has none."""


def make_grid(name: str) -> Any:
    """The level `BabyAI-<name>-v0`, without Gymnasium's wrappers."""
    if name == "GoToObjS6":  # minigrid now has only a v1, whose room is larger
        return load_env_creator("minigrid.envs.babyai:GoToObj")(room_size=4)
    spec = gymnasium.spec(f"BabyAI-{name}-v0")
    return load_env_creator(str(spec.entry_point))(**spec.kwargs)


class Level:
    def __init__(self, name: str, seed: int) -> None:
        self._grid = make_grid(name)
        self._grid.gen_obs = lambda: None  # the image is nearly all of a step's cost, and nothing reads it
        self._grid.reset(seed=seed)
        # These two sometimes shut the key in behind its own door. None of AgentBoard's seeds is drawn again.
        while name in ("Unlock", "GoToImpUnlock") and not self.errands()[0].cells & _within_reach(self.scene()):
            self._grid.reset()
        self.mission: str = self._grid.mission
        self.played = b""

    def play(self, steps: bytes, decisive: bool) -> Verdict:
        """The verdict on the last step. If verdicts are `decisive`, a step that ends the mission is the last."""
        verdict: Verdict = None
        for step in steps:
            due = _due(self._grid.instrs)
            self._grid.step_count = 0  # or its own step limit would, in time, take a success's reward to 0
            _, reward, over, _, _ = self._grid.step(step)
            self.played += bytes([step])
            verdict = ("success" if reward > 0 else "failure") if over else None
            # OpenDoorsOrderN4Debug holds the right first door against the second part, which nobody could win.
            if decisive and verdict == "failure" and _due(self._grid.instrs) != due:
                verdict = None
            if decisive and verdict:
                break
        return verdict

    def scene(self) -> Scene:
        grid, (x, y) = self._grid, self._grid.agent_pos
        cells = [EMPTY if own is None else WALL if own.type == WALL else _name(own) for own in grid.grid.grid]
        pose = int(y * grid.width + x), int(grid.agent_dir)
        carrying = EMPTY if grid.carrying is None else _name(grid.carrying)
        return Scene(tuple(cells), (1, grid.width, -1, -grid.width), pose, carrying)

    def errands(self) -> list[Errand]:
        cells = self._grid.grid.grid
        return [
            Errand(_VERBS[type(part)], frozenset(cells.index(own) for own in part.desc.obj_set if own in cells))
            for part in _due(self._grid.instrs)
        ]


def _name(thing: Any) -> str:
    if thing.type == "door":
        return f"{thing.color} {'open' if thing.is_open else 'locked' if thing.is_locked else 'closed'} door"
    return f"{thing.color} {thing.type}"


def _within_reach(scene: Scene) -> set[int]:
    """The cells that the agent can enter, if it moves objects and uses every key that it finds."""
    reached: set[int] = set()
    keys: set[str] = set()
    edge = {scene.pose[0]}
    while new := {cell for cell in edge if "locked" not in scene.cells[cell] or key_to(scene.cells[cell]) in keys}:
        reached |= new
        keys |= {scene.cells[cell] for cell in new}
        edge |= {cell + stride for cell in new for stride in scene.strides if scene.cells[cell + stride] != WALL}
        edge -= reached
    return reached


def _due(mission: Any) -> list[Any]:
    """Of a mission that is done, which AgentBoard may not accept as the end, all parts are due again."""
    if type(mission) in _VERBS:
        return [mission]
    parts = [(mission.instr_a, mission.a_done), (mission.instr_b, mission.b_done)]
    left = [part for part, done in parts if done != "success"] or [mission.instr_a, mission.instr_b]
    if not isinstance(mission, verifier.AndInstr):
        left = [left[0 if isinstance(mission, verifier.BeforeInstr) else -1]]
    return [own for part in left for own in _due(part)]
