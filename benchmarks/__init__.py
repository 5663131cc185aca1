"""Speed and approximation error. Run each as `python -m benchmarks.NAME` on a quiet machine."""

import platform
import re
import resource
import sys
from pathlib import Path
from statistics import fmean, median, stdev
from time import perf_counter


def hardware():
    import torch  # not at the top, where it would count in the memory of every simulator

    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads{gpu}, torch {torch.__version__}"
    )


def seconds(call, repeats=1):
    """The median time of a call."""
    times = []
    for _ in range(repeats):
        started = perf_counter()
        call()
        times.append(perf_counter() - started)
    return median(times)


def interval(values, sign=False, digits=1):
    """The mean of three seeds' values, and its 95% interval by Student's t."""
    assert len(values) == 3
    mean, half, form = fmean(values), 4.303 * stdev(values) / 3**0.5, f"{'+' * sign}.{digits}f"
    return f"{mean:{form}} [{mean - half:{form}}, {mean + half:{form}}]".replace("-", "\N{MINUS SIGN}")


def peak_bytes():
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
