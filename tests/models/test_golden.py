"""Against outputs of the authors' own code."""

import json

import pytest
import torch
from safetensors.torch import load_file

from unstuck import load_model
from unstuck.models.attention import Source
from unstuck.models.network import Rows


def golden(shared, name):
    folder = shared / "golden" / name
    return load_model(folder, dtype="float32", device="cpu"), load_file(folder / "expected.safetensors")


@pytest.fixture(scope="module")
def llada(shared):
    return *golden(shared, "llada-tiny"), json.loads((shared / "golden/llada-tiny/expected.json").read_text())


@pytest.mark.parametrize(("name", "key"), [("llada-tiny", "logits"), ("dream-tiny", "shifted_logits")])
def test_logits(shared, name, key):
    model, expected = golden(shared, name)
    for ids, logits in zip(expected["input_ids"], expected[key], strict=True):
        torch.testing.assert_close(model.logits(ids), logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("key", "end"), [("prefix_step_logits", 48), ("dual_step_logits", 40)])
@torch.no_grad()
def test_cached_steps(llada, key, end):
    model, expected, _ = llada
    network = model.network
    cache = network.cache(Rows.of(expected["input_ids"][:1].tolist(), network.device))
    source = Source(cache.hiding(torch.tensor([32]), torch.tensor([end])), torch.tensor([0]))
    hidden = network.hidden(Rows(expected["cache_step_ids"][:, 32:end], torch.arange(32, end)[None]), [source])
    torch.testing.assert_close(network.head(hidden), expected[key], atol=2e-4, rtol=0)


def test_phi(llada):
    model, expected, facts = llada
    (phi,) = model.score_span(expected["score_ids"], (12, 22), [[]], masks=expected["score_masks"][:, 12:], exact=True)
    assert phi == pytest.approx(facts["score"]["eq2_phi"], abs=2e-4)


@pytest.mark.parametrize("number", range(14))
def test_generations_alone_and_in_a_ragged_batch(llada, number):
    model, _, facts = llada
    case = facts["cases"][number]
    rule = {"threshold": case["threshold"]} if case["threshold"] else {"steps": case["steps"]}
    settings = {"max_new_tokens": 32, "block": 8, "cache": case["cache"], "stop": False, **rule}
    assert model.generate([facts["prompts"][case["prompt"]]], **settings) == [case["tokens"]]
    assert model.generate(facts["prompts"], **settings)[case["prompt"]] == case["tokens"]
