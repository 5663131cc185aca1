import os

import pytest
import torch

from benchmarks import gpu
from tests.models.standins import use_cuda_path
from unstuck.models import fused, selfcheck


@pytest.fixture
def cuda_path(monkeypatch):
    if not torch.cuda.is_available():
        use_cuda_path(monkeypatch)
        monkeypatch.setattr(fused, "serves", lambda _, dtype: dtype == gpu.DTYPE and fused.PLAIN not in os.environ)


def test_it_runs_at_tiny_shapes(cuda_path, capsys):
    assert gpu.main(["--tiny"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("on the CUDA path") == 2
    assert all(line in printed for line in ("decision: ", "rollouts: ", "update: ", "4 of 4 checks passed"))


def test_a_wrong_kernel_fails_every_check(cuda_path, monkeypatch, capsys):
    flash = fused.flash
    monkeypatch.setattr(selfcheck, "verify", lambda *_: None)
    monkeypatch.setattr(fused, "flash", lambda *args: (-20 * flash(*args)[0], flash(*args)[1]))
    assert gpu.main(["--tiny"]) == 1
    assert "0 of 4 checks passed" in capsys.readouterr().out
