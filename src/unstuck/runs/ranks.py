"""The processes of one job, as torchrun or Ray Train started them. A process on its own is a job of one rank.

Ranks wait for one another over gloo, also where gradients go over NCCL: gloo notices a closed connection, and may wait
for as long as a rollout takes. Only a job of several ranks imports torch here.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from threading import Event, Thread
from typing import Any, TypeVar

from unstuck.errors import CrashError, InputError, first_line

Item = TypeVar("Item")
_LONGEST_WAIT = timedelta(days=7)
_SILENCE = timedelta(minutes=5)  # after which a machine that closed no connection is taken to be gone
_BEAT = 1.0  # seconds
_GRACE = 5.0  # seconds for a rank to fail in its own words, as all do on bad input
_LOST = "another rank of the job has died; the same command goes on from what was finished"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def place(self, number: int) -> int:
        """Where an item of this rank's share stood among all."""
        return self.rank + number * self.size

    def collect(self, own: Sequence[Item]) -> list[Item]:
        """The inverse of `share`."""
        shares = self.gather(own)
        return [shares[place % self.size][place // self.size] for place in range(sum(map(len, shares)))]

    def gather(self, own: Item) -> list[Item]:
        """Every rank's, for every rank."""
        if self.size == 1:
            return [own]
        try:
            return _gather(own, self.size, self.group)
        except RuntimeError:
            raise CrashError(_LOST) from None

    def wait(self) -> None:
        self.gather(None)

    def total(self, *own: float) -> list[float]:
        return [sum(column) for column in zip(*self.gather(own), strict=True)]

    def first(self, call: Callable[[], Item]) -> Item:
        """The leading rank makes the call, and all get its result or its refusal."""
        result: Any = None
        try:
            result = call() if self.leads else None
        except InputError as error:
            result = error
        if isinstance(result := self.gather(result)[0], InputError):
            raise result
        answer: Item = result
        return answer


ALONE = Ranks()


def own_rank() -> int:
    return int(os.environ["RANK"]) if _launched() else 0


@contextmanager
def joined() -> Iterator[Ranks]:
    """While inside, the end of any rank ends them all within seconds, whatever they are busy with."""
    if not _launched():
        yield ALONE
        return
    ranks, pulse = _connect()
    over, state = Event(), [""]  # empty while at work, then "done" or the cause of a failure
    watcher = Thread(target=_watch, args=(ranks, pulse, over, state), daemon=True)
    watcher.start()
    try:
        yield ranks
        state[0] = "done"
    except BaseException as error:
        state[0] = f"rank {ranks.rank} failed: {type(error).__name__}: {first_line(error)}"
        raise
    finally:
        over.set()
        watcher.join()


def _launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


@cache
def _connect() -> tuple[Ranks, Any]:
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():  # Ray Train, or the user's script, may have done this
        if cards := torch.cuda.device_count():
            if (local := int(os.environ.get("LOCAL_RANK", 0))) >= cards:
                raise InputError(
                    f"this machine has {cards} GPUs, and more ranks; "
                    "start one for each, or set CUDA_VISIBLE_DEVICES='' to use its CPUs"
                )
            torch.cuda.set_device(local)
        dist.init_process_group("cpu:gloo,cuda:nccl" if cards else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    group, pulse = (dist.new_group(backend="gloo", timeout=timeout) for timeout in (_LONGEST_WAIT, _SILENCE))
    return Ranks(dist.get_rank(), dist.get_world_size(), group), pulse


def _gather(own: Item, size: int, group: Any) -> list[Item]:
    import torch.distributed as dist

    everyones: list[Any] = [None] * size
    dist.all_gather_object(everyones, own, group)
    return everyones


def _watch(ranks: Ranks, pulse: Any, over: Event, state: list[str]) -> None:
    cause = None
    while cause is None:
        over.wait(_BEAT)
        try:
            states = _gather(state[0], ranks.size, pulse)
        except RuntimeError:
            states = [_LOST]
        if set(states) == {"done"}:
            return
        cause = next((one for one in states if one not in ("", "done")), None)
    if not over.wait(_GRACE):
        # The main thread may be in a collective that will never return. A run folder survives this as it does a kill.
        print(f"unstuck: {cause}", file=sys.stderr, flush=True)
        os._exit(1)
