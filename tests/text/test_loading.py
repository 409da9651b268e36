"""Tokenizers that transformers would load wrongly, or not at all."""

import json

import pytest
from transformers.models.auto import tokenization_auto

from samebits.checkpoint.files import Files
from samebits.checkpoint.text import read_tokenizer
from tests.support.checkpoints import edited_json
from tests.support.tokenizers import CHATML, byte_level, sentencepiece

TEXT = "the naïve fox went  home\n"


def save(folder, tokenizer, model_type, label):
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with edited_json(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] = label


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer"])
def test_the_file_decides_and_not_the_label(tmp_path, kind, model_type, label):
    save(tmp_path, kind(), model_type, label)
    tokenizer = read_tokenizer(Files(tmp_path))
    assert tokenizer.encode(TEXT) == kind().encode(TEXT)
    assert tokenizer.decode(tokenizer.encode(TEXT), skip_special_tokens=True) == TEXT


def test_a_byte_level_tokenizer_with_no_label(tmp_path):
    save(tmp_path, byte_level(), "llama", None)
    assert read_tokenizer(Files(tmp_path)).encode(TEXT) == byte_level().encode(TEXT)


def test_mistral_common_does_not_take_the_chat_template_away(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenization_auto, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    save(tmp_path, byte_level(), "mistral", "LlamaTokenizerFast")
    (tmp_path / "tekken.json").write_text("{}")
    tokenizer = read_tokenizer(Files(tmp_path))
    assert (tokenizer.chat_template, tokenizer.encode(TEXT)) == (CHATML, byte_level().encode(TEXT))


@pytest.mark.parametrize("name", ["tekken.json", "tiktoken.model"])
def test_a_vocabulary_that_is_not_read_is_named(tmp_path, name):
    for file in ("config.json", name):
        (tmp_path / file).write_text("{}")
    with pytest.warns(UserWarning, match=f"no tokenizer.json, .*{name}.* is not read"):
        assert read_tokenizer(Files(tmp_path)) is None
