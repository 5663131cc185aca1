"""The states of a run in which the agent went on to repeat itself."""

from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

from unstuck.agent.hiding import without_goal
from unstuck.envs.base import NO_ACTION, Situation, Turn
from unstuck.errors import InputError
from unstuck.evaluation.metrics import retry_turns
from unstuck.runs.folder import Record, read_log
from unstuck.seeds import derive_seed


class State(NamedTuple):
    episode: int
    kind: str
    situation: Situation
    """With no thoughts and no copy of the goal, which would give the true one away when another takes its place."""
    repeated: str
    alternatives: list[str]
    seed: int


def retry_states(log: Path, most: int) -> tuple[list[State], int, list[str]]:
    """A seeded sample of them, how many there are, and the run's distinct goals."""
    sample: list[State] = []
    total, rng, goals = 0, Random(0), set()
    for number, record in enumerate(read_log(log)):
        try:
            goals.add(record["goal"].strip())
            for turn, alternatives in _retries(record):
                total += 1
                if (place := len(sample) if len(sample) < most else rng.randrange(total)) < most:
                    sample[place : place + 1] = [_state(number, record, turn, alternatives)]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{log} holds a line that is no episode ({error!r}); delete that line to go on") from None
    return sorted(sample, key=lambda state: state.episode), total, sorted(goals - {""})


def _retries(record: Record) -> Iterator[tuple[int, list[str]]]:
    """Each retry's first turn, with the other actions that were open: the valid ones, or else those the agent tried."""
    turns = record["turns"]
    played = [turn["action"] for turn in turns]
    shared = record["pivot"] or 0 if record.get("role") == "retry" else 0  # those turns are its base's
    for first, *_ in retry_turns(played):
        options = turns[first]["valid_actions"] or [*turns[first]["candidates"], *played]
        alternatives = sorted(set(options) - {played[first], NO_ACTION})
        if first >= shared and alternatives and played[first] != NO_ACTION:
            yield first, alternatives


def _state(number: int, record: Record, turn: int, alternatives: list[str]) -> State:
    *past, now = record["turns"][: turn + 1]
    history = tuple(Turn(one["action"], one["observation"], "", tuple(one["valid_actions"])) for one in past)
    situation = without_goal(Situation(record["goal"], record["opening"], history, tuple(now["valid_actions"])))
    seed = derive_seed(record["select"], record["seed"], record["task"], turn)
    return State(number, record["kind"], situation, now["action"], alternatives, seed)
