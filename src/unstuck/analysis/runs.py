"""Reads run folders, finished or not. Each log is read once, and only what the report needs is kept."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from unstuck.analysis.episodes import Episodes, ending
from unstuck.analysis.parts import shorten
from unstuck.envs.base import one_line
from unstuck.errors import InputError
from unstuck.evaluation.metrics import Outcome, outcome, retry_turns
from unstuck.runs.folder import Record, read_config, read_log


@dataclass
class Loop:
    observation: str
    episodes: int = 0
    retries: int = 0


@dataclass
class Tally:
    """One selector's episodes in one evaluation. Counters are by turn, and leave out crashed episodes."""

    outcomes: list[Outcome] = field(default_factory=list)
    kinds: dict[str, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    ends: Counter[str] = field(default_factory=Counter)
    playing: Counter[int] = field(default_factory=Counter)
    looping: Counter[int] = field(default_factory=Counter)
    solved: Counter[int] = field(default_factory=Counter)
    gained: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """The sum of the rises in progress."""
    loops: dict[tuple[str, ...], Loop] = field(default_factory=dict)
    cornered: int = 0
    """Turns of retries that had no other candidate."""

    def add(self, record: Record, retries: Sequence[tuple[int, ...]], max_steps: int) -> None:
        one, turns = outcome(record, max_steps), record["turns"]
        self.outcomes.append(one)
        self.kinds[record["kind"]].append(one)
        end = ending(record)
        self.ends[f"{end}, in a loop" if end == "out of steps" and _ends_in(retries, len(turns)) else end] += 1
        if one.crashed:
            return
        self.playing.update(range(len(turns)))
        self.solved[max(len(turns) - 1, 0)] += bool(record["success"])
        reached = 0.0
        for number, turn in enumerate(turns):
            if (progress := turn["progress"]) is not None and progress != reached:
                self.gained[number] += progress - reached
                reached = progress
        seen = set()
        for retry in retries:
            self.looping.update(retry)
            self.cornered += sum(len(turns[number]["candidates"]) < 2 for number in retry)
            actions = tuple(sorted(turns[number]["action"] for number in retry))
            loop = self.loops.setdefault(actions, Loop(shorten(turns[retry[-1]]["observation"], 64)))
            loop.retries += 1
            loop.episodes += actions not in seen
            seen.add(actions)


@dataclass(eq=False)
class Run:
    name: str
    folder: Path
    config: Record
    command: str
    settings: Record
    model: str
    finished: bool
    tallies: dict[str, Tally] = field(default_factory=dict)
    """Of an evaluation, by selector."""
    steps: list[Record] = field(default_factory=list)
    evaluations: list[Record] = field(default_factory=list)


def open_runs(paths: Sequence[Path]) -> list[Run]:
    """Their settings alone, so that a wrong folder is refused before any log is read."""
    given = {path.resolve(): path for path in paths}
    runs = []
    for folder, path in given.items():
        config = read_config(path)
        if (command := config.get("command")) not in ("eval", "train", "sft"):
            raise InputError(f"{path} holds no run of eval, train or sft; name the folder that one of those wrote")
        with reading(path / "config.json", "it is damaged"):
            settings, model = dict(config["settings"]), config["sources"]["model"] or ""
            selectors = settings["select"] if command == "eval" else ()
        finished = (folder / ("final" if command == "sft" else "summary.json")).exists()
        tallies = {select: Tally() for select in selectors}
        runs.append(Run(_name(folder, list(given)), folder, config, command, settings, model, finished, tallies))
    return runs


def read_logs(run: Run, episodes: Episodes) -> None:
    log = run.folder / "episodes.jsonl"
    with reading(log, "a line is no episode; delete that line to go on"):
        for record in read_log(log):
            retries = retry_turns([turn["action"] for turn in record["turns"]])
            if run.command == "eval":
                run.tallies[record["select"]].add(record, retries, run.settings["max_steps"])
            episodes.add(run.name, record, retries)
    for name, lines in (("metrics.jsonl", run.steps), ("evaluations.jsonl", run.evaluations)):
        with reading(run.folder / name, "a line is no step; delete that line to go on"):
            lines += sorted(read_log(run.folder / name), key=lambda line: int(line["step"]))


def _ends_in(retries: Sequence[tuple[int, ...]], turns: int) -> bool:
    """The budget may cut an alternating pair in half, so a loop that reaches the last turn but one counts."""
    return bool(retries) and retries[-1][-1] >= turns - len(retries[-1])


def _name(folder: Path, others: Sequence[Path]) -> str:
    """The shortest end of its path that no other run has. A bare number, such as a seed, keeps its parent."""
    depth = 2 if folder.name.isdecimal() else 1
    while sum(other.parts[-depth:] == folder.parts[-depth:] for other in others) > 1:
        depth += 1
    return one_line(Path(*folder.parts[-depth:]).as_posix(), 4096)


@contextmanager
def reading(what: str | Path, fault: str) -> Iterator[None]:
    """Records that lack a field, or hold the wrong kind of value, are bad input."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{what}: {fault} ({error!r})") from None
