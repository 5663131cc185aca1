"""How much memory there is, and what happens when it runs out."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from unstuck.errors import InputError

Result = TypeVar("Result")

_CPU_MEMORY = 8 * 2**30  # what is planned for beside the weights, where memory is shared with other programs
_HALVINGS = 10  # after which a pass has a handful of tokens


def free_memory(device: torch.device) -> int:
    """The bytes that could be taken now."""
    if device.type != "cuda":
        return _CPU_MEMORY
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def out_of_memory(doing: str) -> InputError:
    return InputError(
        f"the device ran out of memory in {doing}, even at the smallest batch; "
        "stop other programs on it, shorten the prompts, or use a smaller model or a larger device"
    )


class Squeeze:
    """Halves batch sizes each time that memory runs out. They stay halved, so that the next call does not fail too."""

    def __init__(self) -> None:
        self.halvings = 0

    def less(self, size: int) -> int:
        return max(size >> self.halvings, 1)

    def run(self, doing: str, work: Callable[[], Result], undo: Callable[[], None] = lambda: None) -> Result:
        """`work` takes its sizes through `less`. `undo` takes back what a failed attempt left half done."""
        before = self.halvings
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # until the handler is left, the traceback keeps the attempt's tensors alive
            gc.collect()
            undo()
            if self.halvings == _HALVINGS:
                self.halvings = before
                raise out_of_memory(doing)
            if self.halvings == before:
                logging.getLogger(__name__).warning("out of memory in %s; going on with smaller batches", doing)
            self.halvings += 1
