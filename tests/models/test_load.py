import json
from random import Random
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM

from tests.tiny import write_checkpoint
from unstuck import InputError, load_model
from unstuck.models.locate import STARTERS, locate

IDS = Random(0).choices(range(3, 262), k=600)  # long enough for several bands of a sliding window


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def test_logits_match_the_stock_class_with_stock_attention(tiny):
    expected = tiny.stock(torch.tensor([IDS])).logits[0]
    if tiny.family == "Dream":
        expected = torch.cat([expected[:1], expected[:-1]])
    torch.testing.assert_close(tiny.model.logits(IDS), expected, atol=2e-4, rtol=0)


def test_each_family_has_its_mask_stops_and_template(tiny):
    traits, chat = tiny.model.network.traits, tiny.model.chat
    assert (traits.mask_id, traits.stop_ids) == (5, (2,) if tiny.family == "illada" else (2, 1))
    before, after = (chat.tokenizer.decode(ids) for ids in chat.frame("S"))
    chatml = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    assert (
        f"{before}U{after}"
        == {
            "llada": f"<|startoftext|>{header('system')}S<|eot_id|>{header('user')}U<|eot_id|>{header('assistant')}",
            "illada": "<[BOS]>user\nS\n\nU<[EOS]><[BOS]>assistant\n</think>\n",
            "Dream": chatml,
            "a2d-qwen3": chatml + "<think>\n\n</think>\n\n",
            "modernbert": "[CLS][SYS]\nS\n[/SYS]\n\n[Question]\nU\n[/Question]\n\n[Answer]\n",
        }[tiny.family]
    )


def test_text_cannot_spell_a_special_token(tiny):
    chat = tiny.model.chat
    text = " ".join(chat.tokenizer.convert_ids_to_tokens(range(6)))
    assert min(chat.encode(text)) > 5
    assert chat.decode(list(chat.encode(text))) == text


def test_a_saved_model_reloads_as_itself(tiny, tmp_path):
    tiny.model.save(tmp_path / "saved")
    again = load_model(tmp_path / "saved", device="cpu")
    assert again.network.traits == tiny.model.network.traits
    assert again.network.traits.shift == (tiny.family == "Dream")
    assert torch.equal(again.logits(IDS), tiny.model.logits(IDS))
    assert again.chat.frame("S") == tiny.model.chat.frame("S")
    assert again.chat.encode("é, 12 mugs") == tiny.model.chat.encode("é, 12 mugs")


def test_a_tied_model_uses_its_embedding_even_if_a_head_is_stored(tmp_path):
    write_checkpoint(tmp_path, "illada")
    expected = load_model(tmp_path).logits(IDS)
    edit_weights(tmp_path, lambda weights: weights.update({"lm_head.weight": torch.ones(272, 32)}))
    assert torch.equal(load_model(tmp_path).logits(IDS), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.pop("model.transformer.blocks.1.ff_proj.weight"), r"layers\.1\.mlp\.gate_proj\.weight is missing"),
        (lambda w: w.pop("model.transformer.ff_out.weight"), r"lm_head\.weight is missing"),
        (lambda w: w.update({"model.transformer.blocks.0.q_proj.bias": torch.ones(32)}), "bias is unexpected"),
        (lambda w: w.update({"model.transformer.ln_f.weight": torch.ones(3)}), "wrong shape"),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, change, cause):
    write_checkpoint(tmp_path, "llada")
    edit_weights(tmp_path, change)
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("llada", {"alibi": True}, "alibi"),
        ("llada", {"rope_theta": None}, "no value for rope_theta"),
        ("llada", {"mask_token_id": 4}, "no one mask token"),
        ("illada", {"layer_norm_eps": 1e-5}, "layer_norm_eps"),
        ("illada", {"model_type": "llama", "is_causal": False}, "none that unstuck knows"),
        ("Dream", {"rope_scaling": {"type": "yarn"}}, "rope_scaling"),
        ("Dream", {"unstuck": {"format": 99}}, "later unstuck"),
    ],
)
def test_a_config_that_the_stock_class_would_get_wrong_is_refused(tmp_path, family, change, cause):
    write_checkpoint(tmp_path, family)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path)


def test_a_model_too_large_for_its_device_is_refused_in_one_line(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(InputError, match="does not fit the free memory"):
        load_model("starter-causal")


@pytest.mark.parametrize("slow", [False, True])
def test_only_a_slow_download_shows_its_progress(slow, monkeypatch, capsys):
    def download(*_, tqdm_class, **__):
        with tqdm_class(total=2, desc="Fetching") as bar:
            bar.set_description("Fetched")
        return "folder"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("unstuck.models.locate._QUIET", -1 if slow else 60)
    locate("owner/name")
    assert bool(capsys.readouterr().err) == slow


def test_a_missing_shard_is_named(tmp_path):
    write_checkpoint(tmp_path, "Dream", shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match=r"00002-of-00002\.safetensors is missing"):
        load_model(tmp_path)


@torch.no_grad()
def test_another_masked_lm_runs_on_the_plain_path_with_a_notice(tmp_path, caplog):
    shape = {"vocab_size": 272, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mask_token_id": 5}
    stock = AutoModelForMaskedLM.from_config(AutoConfig.for_model("roberta", **shape, initializer_range=0.3)).eval()
    stock.save_pretrained(tmp_path)
    model, ids = load_model(tmp_path, device="cpu"), IDS[:20]
    assert "plain path" in caplog.text
    torch.testing.assert_close(model.logits(ids), stock(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)
    assert model.score_span(ids, (2, 6), [[7]]) == model.score_span(ids, (2, 6), [[7]], exact=True)
    assert model.generate([ids, ids[:5]], max_new_tokens=4)[1:] == model.generate([ids[:5]], max_new_tokens=4)


@torch.no_grad()
def test_real_modernbert(from_hub):
    model = from_hub("answerdotai/ModernBERT-base")
    text = "We walked along the river all day and talked. " * 30 + "The capital of France is"
    ids = [
        *model.chat.tokenizer.encode(text)[:-1],
        model.mask_id,
        *model.chat.encode("."),
        model.network.traits.stop_ids[0],
    ]
    logits = model.logits(ids)
    assert model.chat.decode([int(logits[-3].argmax())]) == " Paris"
    stock = AutoModelForMaskedLM.from_pretrained(model.folder)
    torch.testing.assert_close(logits, stock(torch.tensor([ids])).logits[0], atol=1e-2, rtol=0)


def test_the_starter_is_small_and_reads_any_text(starter):
    assert sum(path.stat().st_size for path in STARTERS["starter-diffusion"].iterdir()) <= 8_000_000
    text = "Ünïcode 冷蔵庫\t<|mask|> 🙂"
    assert starter.chat.decode(list(starter.chat.encode(text))) == text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(tiny):
    model = load_model(tiny.model.folder, dtype="float32", device="cuda")
    torch.testing.assert_close(model.logits(IDS).cpu(), tiny.model.logits(IDS), atol=1e-3, rtol=0)
    request = IDS[:50], (5, 12), [[7], [8, 9]]
    assert model.score_span(*request) == pytest.approx(tiny.model.score_span(*request), abs=1e-3)
    batch, settings = [IDS[:9], IDS[:40], IDS[:40]], {"max_new_tokens": 12, "block": 4, "temperature": 1.0}
    assert model.generate(batch, **settings) == tiny.model.generate(batch, **settings)
