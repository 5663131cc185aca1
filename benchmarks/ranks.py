"""The whole `unstuck eval` command as one single-threaded process, and as two ranks under torchrun.

Further words are flags of the command.
"""

import os
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks import hardware, seconds


def main():
    flags, times = sys.argv[1:] or ["--select", "reverse"], []
    for launcher in ([], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]):
        with TemporaryDirectory() as out:
            command = [sys.executable, *launcher, "-m", "unstuck", "eval", *flags, "--out", out]
            run = partial(subprocess.run, command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True)
            times.append(seconds(partial(run, check=True)))
    print(f"{hardware()}\none process {times[0]:.1f} s, two ranks {times[1]:.1f} s, {times[0] / times[1]:.2f}x")


if __name__ == "__main__":
    main()
