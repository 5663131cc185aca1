from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch

from unstuck import InputError
from unstuck.models import attention
from unstuck.models.sampler import Sampling, sample

CACHES = ("none", "prefix", "dual", "frozen")
MASK = 5


def prompts(*lengths):
    return [Random(length).choices(range(6, 262), k=length) for length in lengths]


def plain_sample(oracle, prompt, length, block, threshold, cache):
    """One greedy reply, with nothing shared and nothing kept."""
    canvas, lead = prompt + [MASK] * length, oracle.shift
    everything = list(range(len(canvas)))
    first = (list(canvas), everything)
    for start in range(len(prompt), len(canvas), block):
        end = min(start + block, len(canvas))
        base = [(list(canvas), everything)]
        if cache == "frozen" and start > len(prompt):
            base = [first, (list(canvas), everything[len(prompt) - lead :])]
        passes = base
        while masked := [position for position in range(start, end) if canvas[position] == MASK]:
            logits = oracle.logits(*passes)
            best = {p: logits[p].softmax(-1).index_fill(0, torch.tensor(MASK), 0).max(0) for p in masked}
            bar = min(threshold, max(confidence for confidence, _ in best.values()))
            for position, (confidence, token) in best.items():
                if confidence >= bar:
                    canvas[position] = int(token)
            fresh = everything[start - lead : None if cache == "prefix" else end]
            passes = [(canvas, everything)] if cache == "none" else [*base, (canvas, fresh)]
    return canvas[len(prompt) :]


@pytest.mark.parametrize("cache", CACHES)
def test_each_cache_equals_its_plain_definition(tiny, cache):
    batch = prompts(1, 9, 30)
    replies = tiny.model.generate(batch, max_new_tokens=14, block=4, threshold=0.1, cache=cache, stop=False)
    assert replies == [plain_sample(tiny.oracle, prompt, 14, 4, 0.1, cache) for prompt in batch]


@pytest.mark.parametrize("cache", CACHES)
@torch.no_grad()
def test_a_reply_depends_on_neither_neighbours_nor_pass_size(tiny, cache, monkeypatch):
    network, batch = tiny.model.network, prompts(3, 20, 21, 40)
    seeds = [[1, 2, 3, 1], [4], [5, 6, 7, 8, 9, 10], [11, 12]]
    sampling = Sampling(max_new_tokens=12, block=4, temperature=0.7, threshold=0.2, cache=cache)
    together = [result.replies for result in sample(network, batch, seeds, sampling)]
    alone = [
        [sample(network, [p], [[s]], sampling)[0].replies[0] for s in own] for p, own in zip(batch, seeds, strict=True)
    ]
    monkeypatch.setattr(network, "pass_tokens", 70)
    monkeypatch.setattr(network, "_head_rows", 3)
    assert together == alone == [result.replies for result in sample(network, batch, seeds, sampling)]
    assert together[0][0] == together[0][3] != together[0][1]


@torch.no_grad()
def test_equal_prompts_are_computed_once_and_share_the_cost(tiny):
    (long, other), sampling = prompts(60, 7), Sampling(max_new_tokens=4, temperature=0.7, stop=False)
    batch, seeds = [long, other, long, long], [[1, 2], [3], [4], [5, 6, 7]]
    together = sample(tiny.model.network, batch, seeds, sampling)
    alone = [sample(tiny.model.network, [prompt], [own], sampling)[0] for prompt, own in zip(batch, seeds, strict=True)]
    assert [one.replies for one in together] == [one.replies for one in alone]
    assert sum(one.tokens for one in together) <= sum(one.tokens for one in alone) - 2 * len(long)


def test_the_portable_kernel_gives_the_same_replies(tiny, monkeypatch):
    settings = {"max_new_tokens": 12, "block": 4, "temperature": 1.0}
    expected = tiny.model.generate(prompts(5, 30, 30), **settings)
    monkeypatch.setattr(attention, "_cpu_kernel", attention.portable_kernel)
    assert tiny.model.generate(prompts(5, 30, 30), **settings) == expected


@pytest.mark.parametrize("temperature", [0.5, 1.5])
def test_draws_follow_the_tempered_softmax(tiny, temperature):
    (prompt,) = prompts(8)
    counts = Counter(
        reply[0] for reply in tiny.model.generate([prompt] * 20_000, max_new_tokens=1, temperature=temperature)
    )
    expected = (
        (tiny.model.logits([*prompt, MASK])[-1] / temperature).index_fill(0, torch.tensor(MASK), -torch.inf).softmax(0)
    )
    assert counts[MASK] == 0
    assert max(abs(counts[token] / 20_000 - p) for token, p in enumerate(expected.tolist())) < 0.012


@torch.no_grad()
def test_stopping_early_changes_no_token_and_saves_work(tiny, monkeypatch):
    network, batch = tiny.model.network, prompts(12)
    sampling = Sampling(max_new_tokens=24, block=4, temperature=1.0, threshold=0.3)
    (whole,) = sample(network, batch, [range(6)], replace(sampling, stop=False))
    stops = tuple(reply[i] for i, reply in enumerate(whole.replies))
    monkeypatch.setattr(network, "traits", replace(network.traits, stop_ids=stops))
    (cut,) = sample(network, batch, [range(6)], sampling)
    (ended,) = sample(network, batch, [range(6)], replace(sampling, stop=False), lambda ids: len(ids) >= 6)
    for full, reply, early in zip(whole.replies, cut.replies, ended.replies, strict=True):
        assert reply == full[: min(i for i, token in enumerate(full) if token in stops) + 1]
        assert early == full[: len(early)]
        assert 6 <= len(early) <= 8
    assert max(cut.tokens, ended.tokens) < whole.tokens / 2


@torch.no_grad()
def test_the_frozen_prompt_is_computed_once(tiny):
    sampling = Sampling(max_new_tokens=8, block=2, steps=4, temperature=1.0, stop=False)
    short, long = sample(tiny.model.network, prompts(10, 510), [range(20)] * 2, sampling)
    assert abs(long.tokens - short.tokens - 500) < 250


@pytest.mark.parametrize("cache", CACHES)
def test_one_fixed_step_for_each_block_fills_it(tiny, cache):
    (reply,) = tiny.model.generate(prompts(4), max_new_tokens=8, block=4, steps=2, cache=cache, stop=False)
    assert len(reply) == 8
    assert MASK not in reply


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([], {}, "empty"),
        ([9999], {}, "must lie between"),
        ([7] * 5000, {}, "do not fit"),
        ([7], {"cache": "duel"}, "did you mean 'dual'"),
        ([7], {"steps": 6}, "shared equally"),
        ([7], {"temperature": float("nan")}, "temperature"),
    ],
)
def test_bad_requests_are_refused(starter, prompt, settings, cause):
    with pytest.raises(InputError, match=cause):
        starter.generate([prompt], **settings)
