"""The CUDA path's logic on a CPU, against the plain path and stock transformers; and the path itself, on a GPU."""

import gc
import weakref
from functools import cache
from random import Random
from unittest.mock import MagicMock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.models.standins import use_cuda_path
from tests.models.test_engine import assert_like_stock, ragged
from tests.tiny import CAUSAL, VOCABULARY, stock_log_probs, write_causal
from unstuck import InputError, load_model
from unstuck.models import fused, graphs, selfcheck
from unstuck.models.engine import Engine, Forced
from unstuck.models.network import Heads
from unstuck.models.sampler import Sampling, sample
from unstuck.models.tree import Branch, Tree

CPU, HEADS = torch.device("cpu"), Heads(4, 2, 16)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def causal_model(kind="qwen2", **shape):
    stock, model = write_causal("model", kind, **shape), load_model("model", device="cpu")
    model.network.checked = True  # the self-check has its own tests
    return stock, model


def forks():
    rng, branches = Random(0), [Branch([4] * 30, [5, 6])]
    for _ in range(20):
        path = [token for part in rng.choice(branches)[:2] for token in part]
        branches.append(Branch(path[: rng.randint(1, len(path))], rng.choices(range(3, 9), k=rng.randint(1, 9))))
    return branches


@pytest.mark.parametrize("kind", CAUSAL[:4])
def test_greedy_replies_are_stock(kind, monkeypatch):
    captures, (stock, model) = use_cuda_path(monkeypatch), causal_model(kind)
    assert_like_stock(model, stock, ragged(1, 7, 40, 40, 100), 20)
    assert captures


@pytest.mark.parametrize("cache_gb", [3e-4, 0.01])
def test_draws_are_the_plain_paths_over_turns_and_evictions(cache_gb, monkeypatch):
    _, model = causal_model(vocab_size=60)  # so that many replies stop inside a burst
    plain = Engine(model.network)
    use_cuda_path(monkeypatch)
    fast, prompts = Engine(model.network, cache_gb=cache_gb), [[t % 60 for t in ids] for ids in ragged(5, 60, 60, 31)]
    for turn in range(2):
        expected, found = (own.sample(prompts, [[turn, 7]] * 4, 40, 1.5) for own in (plain, fast))
        assert len({len(reply) for own in found for reply in own.replies}) > 2
        for a, b in zip(found, expected, strict=True):
            assert a.replies == b.replies
            assert a.log_probs[0] == pytest.approx(b.log_probs[0], abs=1e-4)
            assert a.tokens == b.tokens or cache_gb < 0.01
        prompts = [[*prompt, *own.replies[0], 9] for prompt, own in zip(prompts, found, strict=True)]


def test_a_guide_sees_every_token(monkeypatch):
    use_cuda_path(monkeypatch)
    (stock, model), reply = causal_model(), [7, 8, 9, 2]
    (found,) = model.engine.sample([[5, 6]], [[0]], 9, 1.0, [Forced(reply, VOCABULARY)])
    assert found.replies == [reply]
    assert found.log_probs[0] == pytest.approx(stock_log_probs(stock, [5, 6], reply).tolist(), abs=1e-4)


def test_the_host_reads_nothing_between_the_steps_of_a_burst(monkeypatch):
    use_cuda_path(monkeypatch)
    _, model = causal_model()
    events, step = [], graphs.GraphRound.step
    reads = {"item", "tolist", "cpu", "numpy", "nonzero", "to", "__bool__", "__int__", "__float__", "__index__"}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            casts = function.__name__ == "to" and not any(isinstance(arg, torch.device) for arg in args)
            events.extend(["read"] * (function.__name__ in reads and not casts))
            return function(*args, **kwargs or {})

    def replay(_, step):
        with torch._C.DisableTorchFunction():  # the stand-in kernel reads its offsets
            result = step()
        return lambda: result

    monkeypatch.setattr(graphs.Graphs, "capture", replay)
    monkeypatch.setattr(graphs.GraphRound, "step", lambda *args: events.append("step") or step(*args))
    with Watch():
        model.engine.sample([[5, 6]] * 3, [[0], [1], [2]], 16, 1.0)
    first = events.index("step")
    assert events[first : first + 17] == ["step"] * 16 + ["read"]


def test_captures_are_few_and_go_with_their_engine(monkeypatch):
    captures, (_, model) = use_cuda_path(monkeypatch), causal_model()
    engine = Engine(model.network, torch.float32)
    for rows in range(1, 33, 3):
        engine.sample(ragged(*range(rows, 2 * rows)), [[0]] * rows, 1, 1.0)
    assert len(captures) == 2
    store = weakref.ref(engine.pool.store)
    del engine, captures[:]
    gc.collect()  # the stand-in's replays refer to their pool
    assert store() is None


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    collecting = []
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", MagicMock())
        patch.setattr(graphs, "_side_stream", MagicMock())
        graphs.Graphs(CPU).capture(lambda: collecting.append(gc.isenabled()))
    assert [*collecting, gc.isenabled()] == [True, False, True]  # warming up, capturing, afterwards


@pytest.mark.parametrize(("tree_tokens", "graph_tokens"), [(10_000, 10_000), (16, 10_000), (7, 7)])
def test_tree_gradients_are_stock(tree_tokens, graph_tokens, monkeypatch):
    use_cuda_path(monkeypatch)
    monkeypatch.setattr("unstuck.models.tree._READS", 1)
    monkeypatch.setattr("unstuck.models.tree.attend_causally", None)
    stock, model = causal_model("qwen3")
    expected = torch.cat([stock_log_probs(stock, *branch) for branch in forks()])
    expected.sum().backward()
    model.network.tree_tokens, model.network.graph_tokens = tree_tokens, graph_tokens
    found = Tree(model.network, forks()).backward(lambda _, own: own.sum())
    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=0)
    for a, b in zip(model.network.module.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad, atol=3e-4, rtol=1e-3)


def test_bfloat16_weights_add_to_float32_gradients(monkeypatch):
    use_cuda_path(monkeypatch)
    monkeypatch.setattr("unstuck.models.linear._ROWS", 100)
    stock, model = causal_model(dtype=torch.bfloat16)
    torch.cat([stock_log_probs(stock.float(), *branch) for branch in forks()]).sum().backward()
    for weight in model.network.module.parameters():
        weight.data, weight.grad_dtype = weight.data.bfloat16(), torch.float32
        weight.grad = torch.zeros(weight.shape)
    model.network.tree_tokens = 16
    Tree(model.network, forks(), torch.bfloat16).backward(lambda _, own: own.sum())
    for a, b in zip(model.network.module.parameters(), stock.parameters(), strict=True):
        assert a.grad.dtype == torch.float32
        assert (a.grad - b.grad).norm() < 0.15 * b.grad.norm()


@torch.no_grad()
def test_diffusion_replies_and_scores_are_the_plain_paths(tiny, monkeypatch):
    def results():
        network, prompts = tiny.model.network, ragged(1, 20, 9)
        settings = [{"cache": cache, "block": 4} for cache in ("none", "prefix", "dual", "frozen")]
        samples = [
            sample(network, prompts, [[0, 1]] * 3, Sampling(max_new_tokens=8, temperature=1.0, steps=4, **own))
            for own in [*settings, {"block": 8}]
        ]
        spans = [(prompts[1], (3, 9)), (prompts[1][:1], (0, 1))]  # the second leaves nothing in the cache
        return samples, [phi for ids, span in spans for phi in tiny.model.score_span(ids, span, [[], [9, 8]], masks=4)]

    samples, scores = results()
    use_cuda_path(monkeypatch)
    monkeypatch.setattr(tiny.model.network, "checked", True)
    if tiny.family != "modernbert":  # whose sliding windows stay on the portable kernels
        monkeypatch.setattr("unstuck.models.attention._bias", None)
    assert results() == (samples, pytest.approx(scores, abs=1e-4))


def test_the_compiled_steps_trace_whole(monkeypatch):
    use_cuda_path(monkeypatch, [torch.bfloat16])
    compiled = cache(lambda function: torch.compile(function, dynamic=True, fullgraph=True, backend="eager"))
    monkeypatch.setattr(fused, "compiled", compiled)
    assert max(selfcheck.differences(HEADS, True, CPU, torch.bfloat16).values()) < selfcheck.TOLERANCE
    assert compiled.cache_info().currsize == 5


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", [Heads(4, 2, 8), Heads(12, 2, 128), Heads(8, 8, 128)])
def test_rounding_stays_far_inside_the_self_checks_tolerance(heads, causal, monkeypatch):
    use_cuda_path(monkeypatch, [torch.bfloat16])
    assert 0 < max(selfcheck.differences(heads, causal, CPU, torch.bfloat16).values()) < selfcheck.TOLERANCE / 3


def _decoding(change):
    return lambda q, k, v, a, b, *rest: (q, k, v, a, b if b.used is None else b._replace(used=change(b.used)), *rest)


def _backward_only(q, k, *rest):
    return q, k.detach() + (k - k.detach()) / 2, *rest


FAULTS = {
    "head grouping": (True, lambda q, k, v, *rest: (q, k.repeat(1, 2, 1), v.repeat(1, 2, 1), *rest)),
    "head grouping, both ways": (False, lambda q, k, v, *rest: (q, k.repeat(1, 2, 1), v.repeat(1, 2, 1), *rest)),
    "no causal mask": (True, lambda *args: (*args[:5], False, args[6])),
    "a causal mask": (False, lambda *args: (*args[:5], True, args[6])),
    "a key too few": (True, _decoding(lambda used: (used - 1).clamp(min=1))),
    "keys shifted by one": (False, lambda q, k, v, *rest: (q, k.roll(1, 0), v.roll(1, 0), *rest)),
    "a wrong gradient": (True, _backward_only),
    "not a number": (False, lambda q, *rest: (q * torch.nan, *rest)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_check_catches_a_wrong_kernel(fault, monkeypatch):
    use_cuda_path(monkeypatch, [torch.bfloat16])
    flash, (causal, spoil) = fused.flash, FAULTS[fault]
    monkeypatch.setattr(fused, "flash", lambda *args: flash(*spoil(*args)))
    with pytest.raises(InputError, match=r"differ from the plain path's.*UNSTUCK_PLAIN=1"):
        selfcheck.verify(HEADS, causal, CPU, torch.bfloat16)


@pytest.mark.parametrize("fault", ["position", "stale replay", "log-sum-exp"])
def test_the_self_check_catches_a_fault_around_the_kernel(fault, monkeypatch):
    use_cuda_path(monkeypatch, [torch.bfloat16])
    flash, run = fused.flash, graphs.PackedPool._step

    def late(pool, *shape):
        with monkeypatch.context() as patch:
            patch.setattr(pool.decoder, "rotary", lambda x, at, rotary=pool.decoder.rotary: rotary(x, at + 1))
            return run(pool, *shape)

    if fault == "position":
        monkeypatch.setattr(graphs.PackedPool, "_step", late)
    elif fault == "stale replay":
        monkeypatch.setattr(graphs.Graphs, "capture", lambda _, step: step().clone)
    else:
        monkeypatch.setattr(fused, "flash", lambda *args: (flash(*args)[0], flash(*args)[1].roll(1, 1)))
    with pytest.raises(InputError, match="differ from the plain path's"):
        selfcheck.verify(HEADS, fault != "log-sum-exp", CPU, torch.bfloat16)


def test_a_model_checks_itself_once_and_stops_with_the_cause(monkeypatch):
    use_cuda_path(monkeypatch, [torch.bfloat16])
    write_causal("model")
    model, state = load_model("model", dtype="bfloat16", device="cpu"), torch.get_rng_state()
    with monkeypatch.context() as patch:
        patch.setattr(fused, "flash", lambda *_: 1 / 0)
        for use in (lambda: model.generate([[5]]), lambda: model.log_likelihoods([Branch([5], [6])])):
            with pytest.raises(InputError, match=r"self-check \(division by zero\); set UNSTUCK_PLAIN=1"):
                use()
    model.generate([[5]], max_new_tokens=2)
    monkeypatch.setattr(selfcheck, "differences", None)
    assert torch.equal(state, torch.get_rng_state())
    assert load_model("model", dtype="bfloat16", device="cpu").generate([[5]], max_new_tokens=2)


def test_what_takes_the_cuda_path(monkeypatch):
    cuda = torch.device("cuda")
    monkeypatch.delenv(fused.PLAIN, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert not fused.serves(cuda, torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert fused.serves(cuda, torch.bfloat16)
    assert not fused.serves(cuda, torch.float32)
    assert not fused.serves(CPU, torch.bfloat16)
    monkeypatch.setenv(fused.PLAIN, "1")
    assert not fused.serves(cuda, torch.bfloat16)


@needs_gpu
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", [HEADS, Heads(12, 2, 128), Heads(32, 32, 128)])
def test_the_real_kernels_pass_the_self_check(heads, causal):
    found = selfcheck.differences(heads, causal, torch.device("cuda"), torch.bfloat16)
    assert max(found.values()) < selfcheck.TOLERANCE / 2


@needs_gpu
def test_real_graphs_of_several_sizes_sample_what_stock_scores():
    stock, network = write_causal("model", "qwen2"), load_model("model", device="cuda").network
    for _ in range(2):  # as after an update
        engine = Engine(network, torch.bfloat16, cache_gb=0.1)
        for prompts in (ragged(*range(1, 41)), ragged(3, 2500), ragged(*range(2, 42))):
            for prompt, own in zip(prompts, engine.sample(prompts, [[0]] * len(prompts), 40, 1.0), strict=True):
                gap = torch.tensor(own.log_probs[0]) - stock_log_probs(stock, prompt, own.replies[0])
                assert gap.abs().mean() < 0.15
        assert len(engine.pool.graphs.replays) > 1
