import shutil
from pathlib import Path

import pytest

from tests.tiny import write_causal
from unstuck import InputError, evaluate, load_model
from unstuck.models import locate
from unstuck.models.lora import add_adapter, save_adapter
from unstuck.runs.folder import read_config, replacing_folder


def play(**settings):
    return Path(evaluate("adapter", "countdown", limit=1, seeds=0, reply_tokens=2, device="cpu", **settings)["folder"])


@pytest.fixture
def adapter():
    write_causal("base")
    save_adapter(add_adapter(load_model("base", device="cpu").network.module, 2, 0), "./base", Path("adapter"))


def test_an_adapter_on_another_base_is_another_model(adapter):
    first = play()
    assert play() == first
    write_causal("base", context=2048)
    with pytest.raises(InputError, match="other versions"):
        play(out=first)
    assert play() != first
    shutil.rmtree("base")
    with pytest.raises(InputError, match=r"base model that .*adapter_config\.json names is missing"):
        play()


def test_a_run_that_knows_an_adapter_by_its_own_files_resumes(adapter, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(locate, "version", locate._own_version)
        first = play()
    stored = read_config(first)
    assert (play(), read_config(first)) == (first, stored)
    Path("adapter/other.json").write_text("{}")
    with pytest.raises(InputError, match="other versions"):
        play(out=first)


def test_a_model_with_several_chat_templates_is_saved_whole():
    write_causal("base")
    model = load_model("base", device="cpu")
    templates = model.chat.tokenizer.chat_template = {"default": model.chat.tokenizer.chat_template, "tool_use": "T"}
    with replacing_folder(Path("final")) as partial:
        model.save(partial)
    assert any(path.is_dir() for path in Path("final").iterdir())
    assert load_model("final", device="cpu").chat.tokenizer.chat_template == templates
