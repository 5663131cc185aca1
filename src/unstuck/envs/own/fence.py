"""What keeps an environment that runs in our own process to its own episode: a deadline, and dice of its own."""

import random
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock, current_thread, main_thread
from typing import Any, NamedTuple, Self

import numpy as np

_GLOBAL_DICE = RLock()


class Dice(NamedTuple):
    """States of Python's and numpy's global generators.

    Many environments draw from those, GEM's among them. Episodes that are played side by side would share them.
    """

    python: Any
    numpy: Any

    @classmethod
    def seeded(cls, seed: int) -> Self:
        return cls(random.Random(seed).getstate(), np.random.RandomState(seed).get_state())

    def run(self, call: Callable[[], Any]) -> tuple[Any, Self]:
        """The call's result, and the states that it leaves. The caller's own are put back."""
        with _GLOBAL_DICE:
            outer = self._swap()
            try:
                result = call()
            finally:
                after = outer._swap()
        return result, after

    def _swap(self) -> Self:
        before = type(self)(random.getstate(), np.random.get_state())
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        return before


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
