"""What evaluations are compared by: one selector of one run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from unstuck.agent.settings import AgentSettings
from unstuck.analysis.runs import Run, Tally
from unstuck.evaluation.metrics import Outcome, summarize
from unstuck.evaluation.settings import EXPERT
from unstuck.runs.folder import Record


@dataclass(frozen=True, eq=False)
class Arm:
    run: Run
    select: str
    tally: Tally
    label: str
    colour: str

    @cached_property
    def result(self) -> Record:
        return self._result(self.tally.outcomes)

    @cached_property
    def kinds(self) -> dict[str, Record]:
        return {kind: self._result(outcomes) for kind, outcomes in self.tally.kinds.items()}

    @property
    def model(self) -> str | None:
        return None if self.select == EXPERT else self.run.model

    @property
    def temperature(self) -> float | None:
        return None if self.select == EXPERT else self.run.settings["temperature"]

    @property
    def beta(self) -> float | None:
        betas: dict[str, float | None] = self.run.settings.get("beta", {})
        return betas.get(self.select)

    @property
    def attempts(self) -> int:
        return 1 if self.select == EXPERT else int(self.run.settings.get("attempts", 1))

    def agent(self, but: str = "") -> str:
        """Equal for arms with the same weights and settings, whatever their selector and its β."""
        names = sorted({*AgentSettings.model_fields, "dtype"} - {"beta", but})
        return json.dumps([self.run.config["versions"]["model"], *map(self.run.settings.get, names)])

    def _result(self, outcomes: Sequence[Outcome]) -> Record:
        return dict(summarize(outcomes, [self.select], self.attempts)["results"][0])


class Difference(NamedTuple):
    ours: Arm
    theirs: Arm
    rates: Record
    """For each rate its mean, low and high, or None."""
