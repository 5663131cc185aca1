"""What runs in a worker. Each call brings the game's state and returns the next, so any worker can take any call."""

import re
import resource
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p, memset
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jericho import FrotzEnv
from jericho.util import clean, recognized, verb_usage_count

from unstuck.envs.base import one_line
from unstuck.envs.jericho.stories import Story

MAX_COMMAND = 80
"""Characters. The interpreter writes a command into the game's memory without a look at the room there."""
_READ_KEY = 246  # the opcode of a game that waits for one key
_KEYS = {"space": " ", "enter": "", "return": ""}
# Games list these among a thing's names, and take some directions for things.
_NO_NOUNS = re.compile(
    "an?|the|of|in|on|to|and|with|it|its|his|her|my|your|you|me|some|one|two|this|that|up|down|out"
    "|(north|south)?(east|west)?"
)


class State(NamedTuple):
    """Jericho's, with bytes for its two arrays."""

    memory: bytes
    stack: bytes
    counter: int
    stack_pointer: int
    frame_pointer: int
    frames: int
    opcode: int
    random: tuple[int, int, int]
    text: bytes


class Answer(NamedTuple):
    state: State
    text: str
    score: int
    top_score: int
    """0 for a build that Jericho does not recognise."""
    won: bool
    lost: bool


def begin(story: Story) -> Answer:
    return _machine(story).opening


def advance(story: Story, state: State, command: str) -> Answer:
    machine = _machine(story)
    text = machine.enter(state, command)
    if machine.frotz._emulator_halted():
        raise RuntimeError(f"{story.id} halted the interpreter")
    return machine.answer(text)


def valid_actions(story: Story, state: State) -> list[str]:
    """Jericho's method: try the game's command forms on the things at hand, and keep one command for each effect."""
    machine = _machine(story)
    frotz = machine.frotz
    if state.opcode == _READ_KEY:
        return []
    machine.load(state)
    score = frotz.get_score()
    by_effect: dict[Any, list[str]] = defaultdict(list)
    for command in sorted(set(frotz.act_gen.generate_actions(_nouns(machine, state)))):
        if "(Taken)" in machine.enter(state, command) or frotz._emulator_halted():  # a plain take does as much
            continue
        if frotz._world_changed() or frotz.get_score() != score or frotz.game_over() or frotz.victory():
            by_effect[frotz._get_world_diff()].append(command)
    return sorted(max(same, key=lambda one: (verb_usage_count(one), -len(one))) for same in by_effect.values())


def _nouns(machine: "_Machine", state: State) -> list[str]:
    """One word for each thing at hand. Jericho asks spaCy for nouns; here the game examines each word it knows."""
    text = " . ".join([state.text.decode("cp1252"), machine.enter(state, "look"), machine.enter(state, "inventory")])
    words = re.findall(r"[a-z0-9]+(?:[-'][a-z0-9]+)*|\S", text.lower())
    answers = {
        word: clean(machine.enter(state, f"examine {word}"))
        for word in dict.fromkeys(words)
        if word[: machine.word_length] in machine.nouns and not _NO_NOUNS.fullmatch(word)
    }
    # Words that get one answer name one thing. The last of such a phrase, as in "security gates", is its noun.
    names: dict[str, str] = {}
    for word, after in zip(words, [*words[1:], ""], strict=True):
        if word in answers and recognized(answers[word]) and answers.get(after) != answers[word]:
            names.setdefault(answers[word], word)
    return [*names.values(), "all"]


class _Machine:
    def __init__(self, story: Story) -> None:
        # Asked for a transcript, the interpreter copies the command over a name as long as the story file's.
        copy = shutil.copyfile(story.path, story.digest.ljust(MAX_COMMAND, "_") + story.path.suffix)
        self.frotz = FrotzEnv(copy, seed=None if story.game else 1)  # None is the walkthrough's seed, or the clock
        self.opening = self.answer(self.frotz.reset()[0])
        words = self.frotz.get_dictionary() if story.game else []
        self.word_length = max((len(word.word) for word in words), default=0)
        self.nouns = {word.word for word in words if word.is_noun or word.is_adj} or {word.word for word in words}

    def load(self, state: State) -> None:
        # Windows and unprinted text are no part of a state. Away from the usual prompt, they would reach the next one.
        if self.frotz.frotz_lib.getPC() != self.opening.state.counter or self.frotz._emulator_halted():
            self.frotz.reset()
        arrays = (np.frombuffer(bytearray(own), np.uint8) for own in (state.memory, state.stack))
        self.frotz.set_state((*arrays, *state[2:]))

    def enter(self, state: State, command: str) -> str:
        # A backslash starts the interpreter's own commands, some of which never end. It reads some bytes beyond ASCII
        # as Enter, and keeps what follows, like spare keys at a key prompt, for whoever plays next.
        command = one_line(command.replace("\\", " "), MAX_COMMAND).encode("ascii", "replace").decode()
        if state.opcode == _READ_KEY:
            command = _KEYS.get(command.lower(), command[:1])
        self.load(state)
        # Jericho skips an answer's first character, and so reads on into the last answer when there is none.
        memset(c_void_p.in_dll(self.frotz.frotz_lib, "screen_buffer_ptr"), 0, 2)
        with _no_files():
            text: str = self.frotz.step(command)[0]
        return text

    def answer(self, text: str) -> Answer:
        frotz = self.frotz
        memory, stack, *rest = frotz.get_state()
        state = State(memory.tobytes(), stack.tobytes(), *rest)
        return Answer(state, text, frotz.get_score(), frotz.get_max_score(), frotz.victory(), frotz.game_over())


_machine = lru_cache(maxsize=64)(_Machine)


@contextmanager
def _no_files() -> Iterator[None]:
    """No file can be opened, whatever words ask for one. The game reports the failure in its own way."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
