"""Child processes for simulators that can hang or crash: started on demand, reused, and never left behind.

Python's process pools would import the user's main script again, and cannot kill one call. A worker here is a fresh
interpreter that runs this file.
"""

import os
import pickle
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from math import inf
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory
from threading import Condition, Thread
from time import monotonic, sleep
from typing import Any, Generic, TypeVar

from unstuck.errors import CrashError, first_line

_START_SECONDS = 120


class Child:
    """A process on two pipes. Its working directory is its own, so that a simulator writes nothing elsewhere."""

    def __init__(self, command: list[str], **options: Any) -> None:
        self._folder = TemporaryDirectory(prefix="unstuck-", ignore_cleanup_errors=True)
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd=self._folder.name, **options)

    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """End the process at once and wait for it. Any thread may call this, and more than once."""
        self._process.kill()
        with suppress(OSError, ValueError), self._process:  # closes the pipes, and waits
            pass
        self._folder.cleanup()


Process = TypeVar("Process", bound=Child)
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool(Generic[Process]):
    """Lends processes to threads. With a `size`, `take` waits while that many are out."""

    def __init__(self, start: Callable[[], Process], size: int | None = None) -> None:
        self._start, self._size, self._changed = start, size, Condition()
        self._all: list[Process] = []
        self._idle: list[Process] = []
        self._out, self._closed = 0, False
        self._stop = weakref.finalize(self, _stop_all, self._all)

    def take(self) -> Process:
        with self._changed:
            self._changed.wait_for(lambda: self._size is None or self._out < self._size)
            self._out += 1
            process = self._idle.pop() if self._idle else None
        try:
            if process is not None and not process.alive():  # it died while idle, which need cost no episode
                self._drop(process)
                process = None
            if process is None and not self._closed:
                process = self._start()
                self._all.append(process)
            if process is None or self._closed:
                _stop_all(self._all)
                raise CrashError("the environment is closed")
        except BaseException:
            self._release()
            raise
        return process

    def give(self, process: Process) -> None:
        if process.alive():
            self._idle.append(process)
        else:
            self._drop(process)
        self._release()

    def close(self) -> None:
        """Stops those that are out too, which frees the threads that wait on them."""
        self._closed = True
        self._stop()

    def _drop(self, process: Process) -> None:
        process.stop()
        with suppress(ValueError):  # closing got there first
            self._all.remove(process)

    def _release(self) -> None:
        with self._changed:
            self._out -= 1
            self._changed.notify()


def _stop_all(processes: list[Any]) -> None:
    with suppress(IndexError):
        while True:
            processes.pop().stop()


class Worker(Child):
    """Runs functions of `module`."""

    def __init__(self, module: str) -> None:
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        super().__init__([sys.executable, "-m", __name__], env=variables)
        self._deadline = inf
        Thread(target=self._watch, daemon=True).start()  # a timer for each call would cost more than a Jericho step
        try:
            self.call(_START_SECONDS, _load, module)  # so that no later deadline has to cover the imports
        except BaseException:
            self.stop()
            raise

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Raises `TimeoutError` past the deadline, and `CrashError` if the worker dies or the function raises."""
        process, request = self._process, pickle.dumps((seconds, function, arguments))
        assert process.stdin is not None
        assert process.stdout is not None
        self._deadline = monotonic() + seconds
        try:
            process.stdin.write(request)
            process.stdin.flush()
            error, result = pickle.load(process.stdout)
        except BaseException as cause:  # also an interrupt: the answer would reach the next caller
            self.stop()
            if not isinstance(cause, Exception):
                raise
            if monotonic() > self._deadline:
                raise TimeoutError(f"the simulator gave no answer in {seconds:g} s") from None
            raise CrashError(f"the simulator's process died (status {process.returncode})") from None
        finally:
            self._deadline = inf
        if error:
            raise CrashError(error)
        answer: Result = result
        return answer

    def _watch(self) -> None:
        while self._process.returncode is None:
            sleep(0.1)
            if monotonic() > self._deadline:
                self._process.kill()


class Workers(Pool[Worker]):
    """For calls that carry all their state, so that any worker can take any of them."""

    def __init__(self, module: str) -> None:
        super().__init__(lambda: Worker(module), min(max(cores(), 2), 16))

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        worker = self.take()
        try:
            return worker.call(seconds, function, *arguments)
        finally:
            self.give(worker)


def _load(module: str) -> None:
    """A module may name in `warm_up` what it otherwise does on its first call."""
    getattr(import_module(module), "warm_up", lambda: None)()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)  # simulators print, and some would read
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    alarm = getattr(signal, "alarm", int)
    while requests.peek(1):
        seconds, function, arguments = pickle.load(requests)
        alarm(int(seconds) + 3)  # if the parent is killed meanwhile, this ends a call that never would
        answer: tuple[str | None, Any]
        try:
            answer = None, function(*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {first_line(error)}", None
        alarm(0)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
