from types import SimpleNamespace

import pytest

from tests.tiny import FAMILIES, Oracle, write_checkpoint
from unstuck import load_model


@pytest.fixture(scope="session", params=FAMILIES)
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    stock = write_checkpoint(folder, request.param, shards=3)
    oracle = Oracle(stock, shift=request.param == "Dream")
    return SimpleNamespace(family=request.param, model=load_model(folder, device="cpu"), stock=stock, oracle=oracle)
