"""A scripted player that plans only through cells that have been in view, so that a model can imitate it.

It keeps no plan. At each turn it takes the first of these that it has a way to: finish an errand, unlock a door, fetch
a key, explore what is open, clear the way to an errand, explore behind doors, clear the way to anything else.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from unstuck.envs.babyai.level import Errand
from unstuck.envs.babyai.scene import EMPTY, WALL, Move, Pose, Scene, key_to, look, portable, walkable

Advice = tuple[str, str] | None
"""A thought and an action, or nothing where no way is known."""
_SEARCHING = "I have no way to my goal yet, so I explore."


@dataclass
class Expert:
    scene: Scene
    moves: dict[str, Move]
    seen: frozenset[int]

    def act(self, errands: Sequence[Errand]) -> tuple[str, str]:
        verb = errands[0].verb
        targets = {cell for errand in errands if errand.verb == verb for cell in errand.cells}
        known = targets & self.seen
        locks = self._where(lambda name: name.endswith("locked door"))
        return (
            (None if targets else self._drop())
            or self._finish(verb, known)
            or self._unlock(locks)
            or self._look_around()
            or self._explore(self._where(walkable))  # first, as some levels are lost by a wrong door or object
            or self._clear(known - locks if verb == "open" else known)
            or self._explore(self._passable)
            or self._clear(self._frontier | locks)
            or self._clear(self._keys(locks))
            or ("I know no way on, so I look around.", "turn left")
        )

    def _finish(self, verb: str, targets: set[int]) -> Advice:
        if verb == "pick up":
            return self._fetch(targets & self._where(portable), "The goal asks for the {}.")  # a wall is a grey object
        if verb == "open":
            shut = {cell for cell in targets if not walkable(self.scene.cells[cell])}
            if shut:
                doors = {cell for cell in shut if self.scene.can_open(self.scene.cells[cell])}
                return self._do("toggle", doors, "I have to open the {}.")
        if self.scene.ahead(self.scene.pose) in targets:
            return "Arriving counts and standing does not, so I turn away first.", "turn left"
        return self._do("go to", targets, "I have to face the {}.")

    def _unlock(self, locks: set[int]) -> Advice:
        near = {cell for cell in locks if self._distances({cell}, self._passable)}
        fitting = {cell for cell in near if self.scene.can_open(self.scene.cells[cell])}
        return self._do("toggle and go through", fitting, "My key fits the {}.") or self._fetch(
            self._keys(near), "A locked door needs the {}."
        )

    def _look_around(self) -> Advice:
        gains = {
            turn: len(self._frontier & look(self.scene, self.moves[turn].end).keys())
            for turn in ("turn left", "turn right")
        }
        return (_SEARCHING, max(gains, key=gains.__getitem__)) if any(gains.values()) else None

    def _explore(self, through: set[int]) -> Advice:
        distances = self._distances(self._frontier, through)
        return (_SEARCHING, self._nearer(distances)) if distances else None

    def _clear(self, targets: set[int]) -> Advice:
        """Pick up the first object on the way that has the fewest, to a target that no free way leads to."""
        objects, reached = self._where(portable), set()
        queue: deque[tuple[int, int | None]] = deque([(self.scene.pose[0], None)] if targets else [])
        while queue:
            cell, first = queue.popleft()
            for near in (cell + stride for stride in self.scene.strides):
                if near in reached:
                    continue
                reached.add(near)
                if near in targets and first is not None:
                    return self._fetch({first}, "The {} is in my way.")
                if near in self._passable:
                    queue.appendleft((near, first))
                elif near in objects:
                    queue.append((near, near if first is None else first))
        return None

    def _fetch(self, cells: set[int], thought: str) -> Advice:
        unlocked = {cell for cell in self._passable if not self.scene.cells[cell].endswith("locked door")}
        if self.scene.carrying and self._distances(cells, unlocked):
            return self._drop()
        return self._do("pickup", cells, thought)

    def _drop(self) -> Advice:
        if not self.scene.carrying:
            return None
        floor, thought = self._where(EMPTY.__eq__), f"I must put down the {self.scene.carrying}."
        return self._do("drop", set(filter(self._out_of_the_way, floor)), thought) or self._do("drop", floor, thought)

    def _out_of_the_way(self, cell: int) -> bool:
        """Whether an object here would touch nothing but walls, and could be walked around."""
        east, south, west, north = self.scene.strides
        around = east, east + south, south, south + west, west, west + north, north, north + east
        ring = [self.scene.cells[cell + stride] for stride in around]
        stretches = sum(ring[i] == EMPTY and ring[i - 1] != EMPTY for i in range(8))
        return stretches <= 1 and set(ring[::2]) <= {EMPTY, WALL}

    def _do(self, verb: str, cells: set[int], thought: str) -> Advice:
        """The verb on one of the cells, or else a move toward the nearest. `thought` has a place for its name."""
        for action, move in self.moves.items():
            if move.cell in cells and (action == verb or (verb != "toggle" and action.startswith(verb))):
                return thought.format(self.scene.cells[move.cell]), action
        if not (distances := self._distances(cells, self._passable)):
            return None
        names = {self.scene.cells[cell] for cell in cells}
        name = names.pop() if len(names) == 1 else min(names).split()[-1]
        return thought.format(name), self._nearer(distances)

    def _nearer(self, distances: dict[Pose, int]) -> str:
        """A turn or a step always gains 1, so the distance falls at every move."""
        ends = {
            action: distances[move.end]
            for action, move in self.moves.items()
            if move.end in distances and move.end != self.scene.pose and not action.startswith("pickup")
        }
        return min(ends, key=ends.__getitem__, default="turn left")

    def _distances(self, cells: Collection[int], through: set[int]) -> dict[Pose, int]:
        """Steps until one of the cells is faced, for poses no farther than the agent's. Empty if it has no way."""
        strides = self.scene.strides
        queue = [(cell - strides[way], way) for cell in cells for way in range(4) if cell - strides[way] in through]
        distances = dict.fromkeys(queue, 0)
        for pose in queue:
            if self.scene.pose in distances:
                return distances
            here, heading = pose
            for before in ((here - strides[heading], heading), (here, (heading - 1) % 4), (here, (heading + 1) % 4)):
                if before[0] in through and before not in distances:
                    distances[before] = distances[pose] + 1
                    queue.append(before)
        return {}

    def _where(self, test: Callable[[str], bool]) -> set[int]:
        return {cell for name, cells in self._known.items() if test(name) for cell in cells}

    def _keys(self, locks: set[int]) -> set[int]:
        return self._where({key_to(self.scene.cells[cell]) for cell in locks}.__contains__)

    @cached_property
    def _known(self) -> dict[str, list[int]]:
        known: dict[str, list[int]] = {}
        for cell in self.seen:
            known.setdefault(self.scene.cells[cell], []).append(cell)
        return known

    @cached_property
    def _passable(self) -> set[int]:
        return self._where(lambda name: walkable(name) or self.scene.can_open(name))

    @cached_property
    def _frontier(self) -> set[int]:
        """Unseen cells beside seen ones that are no walls."""
        return {cell + stride for cell in self._where(WALL.__ne__) for stride in self.scene.strides} - self.seen
