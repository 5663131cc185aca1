"""Running out of memory, injected on a CPU, changes no result."""

from itertools import count

import pytest
import torch

from tests.models.standins import use_cuda_path
from tests.models.test_cuda_path import causal_model, forks
from tests.models.test_engine import ragged
from tests.tiny import VOCABULARY, write_checkpoint
from unstuck import InputError, load_model
from unstuck.models import engine as engines
from unstuck.models.engine import Engine, Forced
from unstuck.models.pool import Pool, Round
from unstuck.models.sampler import Sampling, sample
from unstuck.models.tree import Tree


@pytest.fixture(autouse=True)
def _no_collecting(monkeypatch):
    """With transformers loaded, each collection takes longer than a whole test."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def failing(function, when):
    def call(*args, **kwargs):
        if when(*args):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return function(*args, **kwargs)

    return call


def at_calls(*numbers):
    calls = count()
    return lambda *_: next(calls) in numbers


def limit_passes(monkeypatch, network, tokens):
    monkeypatch.setattr(network, "_run", failing(network._run, lambda rows, _: rows.ids.numel() > tokens))


@pytest.mark.parametrize("path", ["plain", "cuda"])
def test_sampling_goes_on_from_where_memory_ran_out(path, monkeypatch):
    if path == "cuda":
        use_cuda_path(monkeypatch)
    (_, model), prompts = causal_model(), ragged(5, 60, 60, 31)
    expected = model.engine.sample(prompts, [[0, 1]] * 4, 24, 1.0)
    engine = Engine(model.network)
    monkeypatch.setattr(engines, "_draw", failing(engines._draw, at_calls(20)))
    monkeypatch.setattr(engine.pool, "_allocate", failing(engine.pool._allocate, lambda slots: slots > 2_000_000))
    monkeypatch.setattr(engine.pool.decoder, "run", failing(engine.pool.decoder.run, lambda ids, *_: len(ids) > 100))
    monkeypatch.setattr(engine, "_write", failing(engine._write, lambda _, rows, *__: len(rows) > 3))
    for found, own in zip(engine.sample(prompts, [[0, 1]] * 4, 24, 1.0), expected, strict=True):
        assert found.replies == own.replies
        assert found.log_probs[1] == pytest.approx(own.log_probs[1], abs=1e-4)


@pytest.mark.parametrize(("owner", "name", "call"), [(Round, "step", 2), (Round, "close", 0), (Pool, "_fill", 0)])
def test_a_guide_stays_in_step(owner, name, call, monkeypatch):
    (_, model), reply = causal_model(), [7, 8, 9, 10, 2]
    monkeypatch.setattr(owner, name, failing(getattr(owner, name), at_calls(call)))
    (found,) = model.engine.sample([[5, 6]], [[0]], 9, 1.0, [Forced(reply, VOCABULARY)])
    assert found.replies == [reply]


def test_diffusion_shrinks_its_passes(monkeypatch, caplog):
    write_checkpoint("model", "llada")
    model, prompts = load_model("model", device="cpu"), ragged(20, 9, 12)

    @torch.no_grad()
    def replies():
        sampling = Sampling(max_new_tokens=8, block=4, temperature=1.0, steps=4)
        return [own.replies for own in sample(model.network, prompts, [range(9)] * 3, sampling)]

    def scores():
        return model.score_span(prompts[0], (3, 9), [[], [9, 8]])

    expected = replies(), pytest.approx(scores(), abs=1e-4)
    limit_passes(monkeypatch, model.network, 40)
    for call, own in zip((replies, scores), expected, strict=True):
        model.network.squeeze.halvings = 0
        assert call() == own
    assert caplog.text.count("going on with smaller batches") == 2


@pytest.mark.parametrize("start", [None, 0.0, 0.5])
def test_no_gradient_is_lost_or_counted_twice(start, monkeypatch):
    network, found = causal_model()[1].network, []
    network.tree_tokens = 40
    for fails in (False, True):
        for weight in network.module.parameters():
            weight.grad = None if start is None else torch.full_like(weight, start)
        if fails:  # halfway through a backward pass, after others have ended
            middle = network.module.model.layers[1].mlp.up_proj.weight
            middle.register_hook(failing(lambda _: None, at_calls(1, 4)))
        log_probs = Tree(network, forks()).backward(lambda _, own: own.sum())
        found.append([log_probs, *(weight.grad for weight in network.module.parameters())])
    assert network.squeeze.halvings == 2
    torch.testing.assert_close(*found, atol=3e-4, rtol=1e-3)


def test_a_tree_follows_the_memory_that_is_free_when_it_starts(monkeypatch):
    network = causal_model()[1].network
    monkeypatch.setattr("unstuck.models.network.free_memory", lambda _: 600 * network._token_bytes)
    assert network.tree_sizes() == (600, 512)
    limit_passes(monkeypatch, network, 512)
    Tree(network, [forks()[0]._replace(context=[4] * 1200)]).backward(lambda _, own: own.sum())
    assert network.squeeze.halvings == 0


def test_where_the_smallest_size_fails_one_line_gives_the_remedy(monkeypatch):
    _, model = causal_model()
    expected = model.generate([[5, 6]], max_new_tokens=4)
    with monkeypatch.context() as patch:
        limit_passes(patch, model.network, 0)
        patch.setattr(model.engine.pool.decoder, "run", failing(None, lambda *_: True))
        patch.setattr(engines, "Decoder", failing(None, lambda *_: True))
        uses = lambda: model.generate([[5, 6]]), Tree(model.network, forks()).log_probs, lambda: Engine(model.network)
        for use in uses:
            with pytest.raises(InputError, match=r"^the device ran out of memory in .*smaller model.*$"):
                use()
    assert model.network.squeeze.halvings == 0
    assert model.generate([[5, 6]], max_new_tokens=4) == expected
