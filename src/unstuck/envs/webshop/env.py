"""Episodes in the shop, under a protocol.

`native` is WebShop's text mode: strings joined by `[SEP]`, a search from any page, no step limit, and the same page
again after an invalid action. `r3l` has rich text and 15 steps, searches only from the search page, answers an
invalid action with an error, and punishes a reply without an action and an action played twice in a row.
"""

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from unstuck.envs.base import NO_ACTION, Briefing, Generated, Situation, Snapshotted, Step, Task, one_line
from unstuck.envs.webshop import expert, pages
from unstuck.envs.webshop.briefing import briefing
from unstuck.envs.webshop.catalogue import Catalogue
from unstuck.envs.webshop.files import find_files
from unstuck.envs.webshop.goals import Goal, splits
from unstuck.envs.webshop.pages import Piece, Place
from unstuck.envs.webshop.reward import score
from unstuck.errors import InputError, unknown

_ACTION = re.compile(r"(search|click)\[(.+)\]")
_MAY_REPEAT = re.compile("next|prev|search", re.IGNORECASE)


class Episode(NamedTuple):
    number: int
    goal: Goal
    place: Place
    steps: int = 0
    last_action: str | None = None
    result: float | None = None
    """The score, once the episode has terminated."""


class WebShop(Snapshotted[Episode]):
    protocols: ClassVar = {"native": None, "r3l": 15}
    default_split = "test"  # under both protocols: R3L's training split holds WebShop's test goals
    progress_name = "score"
    penalty = -0.1
    """R3L's reward for an abort, and for running out of steps on an invalid action."""
    _page: Sequence[Piece] = ()

    def __init__(self, protocol: str, max_steps: int | None, data: Path | None = None) -> None:
        super().__init__(protocol, max_steps)
        self._catalogue = Catalogue(find_files(data))
        self._splits = splits(self._catalogue.goals)
        self._plan = lru_cache(1024)(partial(expert.make_plan, self._catalogue))
        self.validation_split = "validation" if self._splits["validation"] else None

    def tasks(self, split: str) -> Generated:
        if split not in self._splits:
            raise unknown("split", split, self._splits)
        if not self._splits[split]:
            raise InputError(f"{self._catalogue.goals} goals are too few for the split {split}; use more products")
        return Generated(self._task, self._splits[split])

    def _task(self, number: int) -> Task:
        goal = self._catalogue.goal(number)
        return Task(f"goal-{number}", goal.instruction, goal.product.category, str(number), self._catalogue.version)

    def reset(self, task: Task) -> Step:
        if task.digest != self._catalogue.version:
            raise InputError(f"the task {task.id} comes from other product files; list the tasks again")
        self.restore(Episode(int(task.source), self._catalogue.goal(int(task.source)), Place()))
        return Step(self._observe(), progress=0.0)

    def step(self, action: str) -> Step:
        before, action = self.snapshot(), one_line(action, pages.MAX_ACTION)
        if before.result is not None:
            return Step("The episode is over.", 0.0, before.result, before.result >= 1, terminated=True)
        episode, r3l = before._replace(steps=before.steps + 1, last_action=action), self.protocol == "r3l"
        if r3l and action == NO_ACTION:
            return self._abort(episode, "bad format", "The reply held no action.")
        if r3l and action == before.last_action and not _MAY_REPEAT.search(action):
            return self._abort(episode, "repetition", "That action was played twice in a row.")

        place, error = self._follow(action, episode.place)
        if place is None:
            return self._buy(episode)
        self.restore(episode._replace(place=place))
        truncated = self.out_of_steps(episode.steps)
        if r3l and error:
            return Step(self._observe(error), self.penalty if truncated else 0.0, 0.0, truncated=truncated)
        return Step(self._observe(), progress=0.0, truncated=truncated)

    def _follow(self, action: str, place: Place) -> tuple[Place | None, str]:
        """Where an action leads, which is None for a purchase, and what is wrong with it."""
        parsed = _ACTION.match(action)
        if not parsed or not (argument := pages.label(parsed[2])):
            return place, "That is not an action. Write search[WORDS] or click[LABEL]."
        if parsed[1] == "search":
            if self.protocol == "r3l" and place.hits is not None:
                return place, f"This page has no search bar. Use click[{pages.HOME}] first."
            return Place(self._catalogue.index.search(argument), visited=place.visited), ""
        if piece := pages.clickables(self._page).get(argument):
            return piece.to, ""
        return place, f"This page has nothing to click that is called {argument[:100]!r}."

    def _buy(self, episode: Episode) -> Step:
        assert episode.place.item is not None
        product = self._catalogue.product(episode.place.item)
        result = score(episode.goal, product, [value for _, value in episode.place.chosen])
        self.restore(episode._replace(result=result))
        receipt = ["Thank you for shopping with us!", "Your score (min 0.0, max 1.0)", str(result)]
        text = ("\n" if self.protocol == "r3l" else " [SEP] ").join(receipt)
        return Step(text, result, result, result >= 1, terminated=True)

    def _abort(self, episode: Episode, reason: str, text: str) -> Step:
        self.restore(episode._replace(result=0.0))
        return Step(text, self.penalty, 0.0, terminated=True, reason=reason)

    def _observe(self, error: str = "") -> str:
        """R3L also lists the clickables at each turn; here `choices` does."""
        if self.protocol == "native":
            return pages.plain_text(self._page)
        text = f"{error}\n" if error else pages.rich_text(self._page)
        return f"{text}has_search_bar: {self.snapshot().place.hits is None}"

    def actions(self) -> list[str]:
        """Spelled as on the page, which is what a model copies. Searches cannot be listed."""
        buttons = pages.clickables(self._page).values() if self.snapshot().place.hits is not None else ()
        return [f"click[{one_line(piece.text, pages.MAX_ACTION)}]" for piece in buttons]

    def restore(self, saved: Episode) -> None:
        self._episode = saved
        self._page = pages.lay_out(self._catalogue, saved.goal.instruction, saved.place) if saved.result is None else ()

    def expert(self, situation: Situation) -> tuple[str, str]:
        episode = self.snapshot()
        return expert.act(self._plan(episode.number), episode.place)

    def briefing(self) -> Briefing:
        return briefing(self.protocol, self.step_limit)

    def describe(self) -> dict[str, Any]:
        catalogue = self._catalogue
        goals = f"{catalogue.goals} {'human' if catalogue.human else 'synthetic'}"
        data = {"catalogue": catalogue.version, "products": catalogue.size, "goals": goals}
        return super().describe() | data | {name: version(name) for name in ("bm25s", "pystemmer", "rapidfuzz")}
