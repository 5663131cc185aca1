from random import Random

import numpy as np
import pytest
import torch

from unstuck.models.scorer import Query, draw_masks, score

MASK = 5
IDS = Random(0).choices(range(6, 262), k=40)
TAILS = [[], [9], [20, 21, 22, 23]]


def plain_phi(oracle, ids, span, tail, masks, cached):
    ids, (start, end) = ids + tail, span
    everything = list(range(len(ids)))
    blind = [MASK if start <= i < end else token for i, token in enumerate(ids)]
    fresh = [i for i in everything if start - oracle.shift <= i < end or i >= len(ids) - len(tail)]
    values = []
    for mask in masks:
        hidden = (start + np.flatnonzero(mask)).tolist()
        canvas = [MASK if i in hidden else token for i, token in enumerate(ids)]
        logits = oracle.logits((blind, everything), (canvas, fresh)) if cached else oracle.logits((canvas, everything))
        values.append(np.mean([logits[i].log_softmax(-1)[ids[i]] for i in hidden]))
    return np.mean(values)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("span", [(0, 3), (10, 16), (36, 40)])
def test_phi_equals_its_plain_definition(tiny, span, exact):
    masks = draw_masks(span[1] - span[0], 10, seed=1)
    expected = [plain_phi(tiny.oracle, IDS, span, tail, masks, not exact) for tail in TAILS]
    assert tiny.model.score_span(IDS, span, TAILS, masks=masks, exact=exact) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("exact", [False, True])
@torch.no_grad()
def test_a_score_depends_on_neither_neighbours_nor_pass_size(tiny, exact, monkeypatch):
    network = tiny.model.network
    queries = [
        Query(IDS[:length], span, tail, draw_masks(span[1] - span[0], 9, seed=length))
        for length, span, tail in [(40, (2, 9), 35), (12, (1, 3), 11), (25, (21, 24), 20), (33, (5, 6), 33)]
    ]
    alone = [score(network, [query], exact)[0].phi for query in queries]
    assert [result.phi for result in score(network, queries, exact)] == pytest.approx(alone, abs=1e-4)
    monkeypatch.setattr(network, "pass_tokens", 30)
    assert [result.phi for result in score(network, queries, exact)] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("exact", [False, True])
def test_a_fully_masked_goal_cannot_be_read(tiny, exact, monkeypatch):
    network, seen = tiny.model.network, []
    head = network._logits
    monkeypatch.setattr(network, "_logits", lambda hidden: seen.append(head(hidden)) or seen[-1])
    for goal in ([7, 8, 9, 10], [99, 98, 97, 96]):
        tiny.model.score_span(IDS[:5] + goal + IDS[5:], (5, 9), [[20, 21]], masks=[[True] * 4], exact=exact)
    assert torch.equal(*seen)


def test_candidates_share_their_masks(tiny):
    first, second = tiny.model.score_span(IDS, (10, 22), [[9], [9]], masks=3)
    assert first == pytest.approx(second, abs=1e-5)


@pytest.mark.parametrize("length", [1, 5, 12, 40])
def test_mask_sizes_are_uniform_and_never_zero(length):
    masks = np.concatenate([draw_masks(length, 20, seed) for seed in range(1000)])
    sizes = np.bincount(masks.sum(1), minlength=length + 1) / len(masks)
    assert sizes[0] == 0
    assert sizes[1:] == pytest.approx(1 / length, abs=0.01)
    assert masks.mean(0) == pytest.approx((length + 1) / 2 / length, abs=0.015)
