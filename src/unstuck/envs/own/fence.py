"""What keeps an environment that runs in our own process to its own episode: a deadline, and dice of its own."""

import random
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from threading import RLock, current_thread, main_thread
from typing import Any, Self

import numpy as np
from numpy.random import mtrand

_GLOBAL_DICE = RLock()


class Dice:
    """An episode's own state of Python's and numpy's global generators.

    Many environments draw from those, GEM's among them. Episodes that are played side by side would share them.
    """

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy: np.random.BitGenerator = np.random.MT19937(seed)

    def copy(self) -> Self:
        other = copy(self)
        other._numpy = deepcopy(self._numpy)
        return other

    def run(self, call: Callable[[], Any]) -> Any:
        """The caller's own states are put back afterwards."""
        with _GLOBAL_DICE:
            self._swap()
            try:
                return call()
            finally:
                self._swap()

    def _swap(self) -> None:
        outer = random.getstate(), mtrand.get_bit_generator()
        random.setstate(self._python)
        mtrand.set_bit_generator(self._numpy)
        self._python, self._numpy = outer


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises `TimeoutError` inside the block. It needs the alarm signal, which only a POSIX main thread has."""
    if not hasattr(signal, "setitimer") or current_thread() is not main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise TimeoutError(f"the environment gave no answer in {seconds:g} s")

    handler, timer = signal.signal(signal.SIGALRM, give_up), signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
