from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tests.tiny import CAUSAL, VOCABULARY, stock_log_probs, write_causal
from unstuck import InputError, load_model
from unstuck.models.engine import Engine, Forced
from unstuck.models.prefixes import Prefixes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def ragged(*lengths):
    """They share openings of several lengths."""
    rng = Random(0)
    trunk = rng.choices(range(3, 259), k=max(lengths))
    return [trunk[: n // 2] + rng.choices(range(3, 259), k=n - n // 2) for n in lengths]


def assert_like_stock(model, stock, prompts, limit):
    samples = model.engine.sample(prompts, [[0]] * len(prompts), limit, 0.0)
    for prompt, sample in zip(prompts, samples, strict=True):
        ids = torch.tensor([prompt])
        expected = stock.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=limit)
        assert sample.replies[0] == expected[0, len(prompt) :].tolist()
        assert sample.log_probs[0] == pytest.approx(
            stock_log_probs(stock, prompt, sample.replies[0]).tolist(), abs=3e-4
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", CAUSAL)
def test_greedy_replies_and_log_probabilities_are_stock(kind, device):
    stock, model = write_causal("model", kind), load_model("model", device=device)
    assert model.network.shares == (kind != "gpt2")
    prompts = ragged(1, 7, 40, 40, 300, 23)
    assert_like_stock(model, stock, prompts, 40)
    torch.testing.assert_close(
        model.logits(prompts[4]).cpu(), stock(torch.tensor([prompts[4]])).logits[0], atol=1e-4, rtol=0
    )


def test_smollm2_is_stock(from_hub):
    model = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = ["Hi", "What is the capital of France?", "Name three things that are kept in a fridge, and say why."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [
        model.chat.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats
    ]
    assert_like_stock(model, AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32), prompts, 12)


def test_a_prefix_is_computed_once_across_a_group_and_across_turns():
    write_causal("model")
    engine, (opening,) = load_model("model").engine, ragged(100)
    first = engine.sample([opening] * 4, [[0], [1], [2], [3]], 5, 1.0)
    assert sum(sample.tokens for sample in first) == 99 + sum(len(sample.replies[0]) for sample in first)
    (second,) = engine.sample([opening + first[2].replies[0] + [7] * 10], [[0]], 5, 1.0)
    assert second.tokens == 10 + len(second.replies[0])


@pytest.mark.parametrize("cache_gb", [1e-9, 3e-4, 1])
def test_replies_depend_on_neither_their_neighbours_nor_the_memory_bound(cache_gb):
    write_causal("model", "qwen2")
    model = load_model("model")
    engine, prompts = Engine(model.network, cache_gb=cache_gb), ragged(5, 60, 60, 90, 31, 12, 77)
    for turn in range(3):
        replies = [sample.replies[0] for sample in engine.sample(prompts, [[turn]] * 7, 45, 1.0)]
        for prompt, reply in zip(prompts, replies, strict=True):
            model.engine.forget()
            assert model.generate([prompt], max_new_tokens=45, temperature=1.0, seed=[turn]) == [reply]
        prompts = [prompt + reply + [9] * turn for prompt, reply in zip(prompts, replies, strict=True)]
    if cache_gb == 3e-4:
        assert engine.pool.store.nbytes + engine.pool.workspace.nbytes <= 1.01 * cache_gb * 1e9


@given(st.lists(st.lists(st.integers(0, 2), max_size=10), max_size=30))
def test_a_found_slot_always_holds_that_very_prefix(sequences):
    prefixes, held = Prefixes(20), {}
    for sequence in sequences:
        ids = np.array(sequence, dtype=np.int64)
        before = len(prefixes.find(ids))
        if prefixes.free < len(ids) - before:
            prefixes.evict([ids], len(ids) - before)
        slots, known = prefixes.add(ids)
        assert known == before
        held |= {slot: sequence[: i + 1] for i, slot in enumerate(slots) if i >= known}
        assert [held[slot] for slot in prefixes.find(ids)] == [sequence[: i + 1] for i in range(len(ids))]


def test_draws_follow_the_tempered_distribution_whatever_the_folder_says():
    stock = write_causal("model")  # with top_k = 1
    tokens = load_model("model").generate([[5, 6]] * 4000, max_new_tokens=1, temperature=0.6)
    expected = (stock(torch.tensor([[5, 6]])).logits[0, -1] / 0.6).softmax(-1).detach().numpy()
    assert np.abs(np.bincount(np.ravel(tokens), minlength=VOCABULARY) / 4000 - expected).max() < 0.025


@pytest.mark.parametrize("stop", [1, 2])
def test_each_stop_token_ends_a_reply(stop):
    write_causal("model")
    (sample,) = load_model("model").engine.sample([[5]], [[0]], 9, 1.0, [Forced([7, stop, 8, 8], VOCABULARY)])
    assert sample.replies == [[7, stop]]


def test_an_interrupted_pass_leaves_nothing_stale_in_the_cache(monkeypatch):
    stock, model = write_causal("model"), load_model("model")
    with monkeypatch.context() as patch:
        patch.setattr(model.engine.pool.decoder, "run", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.generate(ragged(30))
    assert_like_stock(model, stock, ragged(30), 5)


def test_a_model_that_has_sampled_still_saves_and_reloads_whole():
    stock, model = write_causal("model", "qwen3"), load_model("model")
    model.generate([[5]])
    model.save("saved")
    assert load_model("saved").network.traits == model.network.traits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("saved").state_dict(), stock.state_dict())


@pytest.mark.parametrize(("prompt", "cause"), [([], "empty"), ([5] * 60, "do not fit"), ([999], "between")])
def test_a_bad_prompt_is_refused(prompt, cause):
    write_causal("model", context=64)
    with pytest.raises(InputError, match=cause):
        load_model("model").generate([prompt], max_new_tokens=8)
