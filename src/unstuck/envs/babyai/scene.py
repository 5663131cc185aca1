"""What the agent sees of a grid, and what it can do there. The sentences are those that AgentBoard's labels quote."""

from collections import Counter
from typing import NamedTuple

LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE = (bytes([number]) for number in range(6))
"""minigrid's own actions."""
EMPTY, WALL = "", "wall"
_DEPTH, _SIDE = 7, 3  # the view: the agent's row and six more, three cells to either side

Pose = tuple[int, int]
"""A cell, counted row by row, and a heading: east, south, west or north."""


class Scene(NamedTuple):
    cells: tuple[str, ...]
    """Each is EMPTY, WALL, or a name such as "red ball" or "blue locked door". Walls close the grid on all sides."""
    strides: tuple[int, int, int, int]
    """From a cell to the next, for each heading."""
    pose: Pose
    carrying: str

    def ahead(self, pose: Pose) -> int:
        return pose[0] + self.strides[pose[1]]

    def can_open(self, name: str) -> bool:
        return name.endswith("closed door") or (name.endswith("locked door") and self.carrying == key_to(name))


View = dict[int, tuple[int, int]]
"""The visible cells, each with its steps ahead and to the right."""


class Move(NamedTuple):
    steps: bytes
    """minigrid's actions."""
    end: Pose
    cell: int | None = None
    """Of the thing that the action names."""


def key_to(door: str) -> str:
    return f"{door.split()[0]} key"


def walkable(name: str) -> bool:
    return name == EMPTY or name.endswith("open door")


def portable(name: str) -> bool:
    return name.endswith(("ball", "box", "key"))


def look(scene: Scene, pose: Pose) -> View:
    """minigrid's rule: sight spreads along a row and on to the next, from each cell that is no wall or shut door."""
    front, right = scene.strides[pose[1]], scene.strides[(pose[1] + 1) % 4]
    view: View = {}
    lit = {0}
    for depth in range(_DEPTH):
        middle, row, lit = pose[0] + depth * front, list(lit), set()
        for side in row:  # which grows as sight spreads
            view[cell := middle + side * right] = depth, side
            if not scene.cells[cell].endswith((WALL, "closed door", "locked door")):
                for near in range(max(side - 1, -_SIDE), min(side + 1, _SIDE) + 1):
                    lit.add(near)
                    if near not in row:
                        row.append(near)
    return view


def things(scene: Scene, view: View) -> dict[str, int]:
    """The cell of each object and door in view, the nearest first. Those of one name are numbered in that order."""
    found = [
        (depth + abs(side), -depth, side, cell)
        for cell, (depth, side) in view.items()
        if scene.cells[cell] not in (EMPTY, WALL) and cell != scene.pose[0]
    ]
    counts: Counter[str] = Counter()
    named = {}
    for *_, cell in sorted(found):
        counts[name := scene.cells[cell]] += 1
        named[f"{name} {counts[name]}"] = cell
    return named


def narrate(scene: Scene, view: View) -> str:
    text = "In front of you in this room, you can see several objects: "
    for thing, cell in things(scene, view).items():
        depth, side = view[cell]
        aside = f"{depth} steps in front of you and {abs(side)} steps to your {'right' if side > 0 else 'left'}"
        text += f"There is a {thing} {aside if side else f'right in front of you {depth} steps away'}.  "
    text += "The room has walls around you. "
    for depth in range(1, _DEPTH):
        cell = scene.pose[0] + depth * scene.strides[scene.pose[1]]
        if cell in view and scene.cells[cell].endswith((WALL, "box")):
            text += f"You are facing a {scene.cells[cell].split()[-1]} {depth} steps away. "
            break
    return text + (f"You are carrying a {scene.carrying}." if scene.carrying else "You are not carrying anything.")


def moves(scene: Scene, view: View) -> dict[str, Move]:
    """The actions that are possible. A compound one takes the shortest way through visible cells."""
    here, heading = scene.pose
    front = scene.ahead(scene.pose)
    found = {"turn left": Move(LEFT, (here, (heading - 1) % 4)), "turn right": Move(RIGHT, (here, (heading + 1) % 4))}
    if walkable(scene.cells[front]):
        found["move forward"] = Move(FORWARD, (front, heading))
    if scene.carrying and scene.cells[front] == EMPTY:
        found["drop"] = Move(DROP, scene.pose, front)
    if scene.can_open(scene.cells[front]):
        found["toggle"] = Move(TOGGLE, scene.pose, front)

    named = things(scene, view)
    ways = _ways(scene, view, set(named.values()))
    for thing, cell in named.items():
        if cell not in ways:
            continue
        name, (steps, end) = scene.cells[cell], ways[cell]
        found[f"go to {thing}"] = Move(steps, end, cell)
        if portable(name) and not scene.carrying:
            found[f"pickup {thing}"] = Move(steps + PICKUP, end, cell)
        elif walkable(name):
            found[f"go through {thing}"] = Move(steps + FORWARD, (cell, end[1]), cell)
        elif scene.can_open(name):
            found[f"toggle and go through {thing}"] = Move(steps + TOGGLE + FORWARD, (cell, end[1]), cell)
    return found


def _ways(scene: Scene, view: View, wanted: set[int]) -> dict[int, tuple[bytes, Pose]]:
    """How to come to face each wanted cell. Ties go to forward, then left, as the positions in the labels assume."""
    free = {cell for cell in view if walkable(scene.cells[cell])}
    ways: dict[int, tuple[bytes, Pose]] = {}
    paths, queue = {scene.pose: b""}, [scene.pose]
    for pose in queue:
        if len(ways) == len(wanted):
            break
        here, heading = pose
        if (front := here + scene.strides[heading]) in wanted:
            ways.setdefault(front, (paths[pose], pose))
        turns = ((here, (heading - 1) % 4), LEFT), ((here, (heading + 1) % 4), RIGHT)
        for after, step in (((front, heading), FORWARD), *turns):
            if after[0] in free and after not in paths:
                paths[after] = paths[pose] + step
                queue.append(after)
    return ways


def refusal(scene: Scene, view: View, action: str) -> str:
    """Why an action is not among the moves."""
    if action == "drop" and not scene.carrying:
        return "You have nothing to drop."
    if action in ("move forward", "drop"):
        return f"A {scene.cells[scene.ahead(scene.pose)]} is in the way."
    for thing, cell in things(scene, view).items():
        name, verb = scene.cells[cell], action.removesuffix(f" {thing}")
        if verb == "pickup" and portable(name) and scene.carrying:
            return f"You must drop the {scene.carrying} first."
        if verb.endswith("go through") and name.endswith("locked door") and not scene.can_open(name):
            return f"The door is locked. You need to carry a {key_to(name)}."
        if verb == "go through" and scene.can_open(name):
            return "The door is shut. Toggle it first."
        if verb in ("go to", "pickup", "go through", "toggle and go through") and not _ways(scene, view, {cell}):
            return f"You see no way to the {thing}."
    return "The action is not recognized. Please check valid actions."
