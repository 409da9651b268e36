"""Loading from a folder."""

import sys

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from samebits.checkpoint import load
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import (
    CPU,
    edited_json,
    edited_tensors,
    layer_projections,
    read_tensors,
    save_tiny,
    stacked_projections,
    tiny_model,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path)


@pytest.fixture
def shards(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    return sorted(tmp_path.glob("*.safetensors"))


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "<end>": 3}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def test_shards_follow_the_index(tmp_path, shards):
    assert len(shards) > 4
    (tmp_path / "consolidated.safetensors").write_text("not in the index")
    weights = load(str(tmp_path), CPU).weights
    for got, want in zip(
        layer_projections(weights), stacked_projections(tiny_model().state_dict()), strict=True
    ):
        assert got.weight.is_contiguous()
        assert_same_bits(got.weight, want)


def test_weights_do_not_alias_the_file(folder):
    want = read_tensors(folder)[EMBEDDING]
    weights = load(folder, CPU).weights
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(len(file.read()) + file.seek(0)))
    assert_same_bits(weights.embedding, want)


@pytest.mark.parametrize("in_config", [True, False])
@pytest.mark.parametrize(
    ("stored", "asked", "want"),
    [
        (torch.float16, None, torch.float16),
        (torch.bfloat16, None, torch.bfloat16),
        (torch.float32, None, torch.bfloat16),
        (torch.bfloat16, torch.float16, torch.float16),
    ],
)
def test_dtype_is_the_one_asked_for_or_else_follows_the_checkpoint(tmp_path, stored, asked, want, in_config):
    with edited_json(save_tiny(tmp_path, dtype=stored) / "config.json") as config:
        if not in_config:
            del config["dtype"]
    weights = load(tmp_path, CPU, asked).weights
    assert_same_bits(weights.embedding, read_tensors(tmp_path)[EMBEDDING].to(want))
    assert weights.layers[0].mixer.qkv.weight.dtype == want


def test_a_value_too_large_for_float16_is_refused(folder):
    with edited_tensors(folder) as tensors:
        tensors[UP][3, 5] = -1e6
    with pytest.raises(ValueError, match=f"{UP} has values too large for float16"):
        load(folder, CPU, torch.float16)


@pytest.mark.parametrize(("name", "value"), [("dtype", torch.float32), ("quantize", "int4")])
def test_a_bad_argument_is_named(folder, name, value):
    with pytest.raises(ValueError, match=f"{name} is '?{value}"):
        load(folder, CPU, **{name: value})


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_matrix_is_held_once(tmp_path, stored):
    with edited_tensors(save_tiny(tmp_path, tie_word_embeddings=True)) as tensors:
        matrix = tensors.pop(EMBEDDING)
        tensors |= {name: matrix.clone() for name in stored}
    checkpoint = load(tmp_path, CPU)
    assert checkpoint.spec.tied
    assert checkpoint.weights.head.weight is checkpoint.weights.embedding
    assert_same_bits(checkpoint.weights.embedding, matrix)


def test_a_different_stored_head_unties(folder):
    with edited_json(folder / "config.json") as config:
        config["tie_word_embeddings"] = True
    checkpoint = load(folder, CPU)
    assert not checkpoint.spec.tied
    assert_same_bits(checkpoint.weights.head.weight, read_tensors(folder)[HEAD])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (UP, None, f"no tensor {UP}"),
        (HEAD, None, f"no tensor {HEAD}"),
        (UP, torch.ones(128, 256), rf"{UP} has shape \[128, 256\]; the config calls for \[256, 128\]"),
        (UP, torch.ones(256, 128, dtype=torch.int8), f"{UP} has dtype torch.int8"),
        ("model.layers.0.mlp.up_proj.bias", torch.ones(256), "no place for: model.layers.0.mlp.up_proj.bias"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, value, message):
    with edited_tensors(folder) as tensors:
        tensors[name] = value
        if value is None:
            del tensors[name]
    with pytest.raises(ValueError, match=message):
        load(folder, CPU)


def test_old_rope_buffers_are_skipped(folder):
    want = load(folder, CPU).spec
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    assert load(folder, CPU).spec == want


def test_a_source_that_is_no_checkpoint_is_refused(tmp_path):
    (tmp_path / "model.gguf").touch()
    for source, message in [
        (tmp_path / "absent", "absent does not exist"),
        (str(tmp_path / "absent"), "absent is not a folder"),
        (tmp_path / "model.gguf", "model.gguf is a file"),
        (tmp_path, "has no config.json"),
    ]:
        with pytest.raises(OSError, match=message):
            load(source, CPU)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors.*\.bin"):
        load(folder, CPU)


def test_a_missing_shard_is_named(tmp_path, shards):
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"no {shards[1].name}, which"):
        load(tmp_path, CPU)


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_shard_is_named(tmp_path, shards, kept):
    shards[1].write_bytes(shards[1].read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{shards[1].name} is truncated"):
        load(tmp_path, CPU)


def test_a_tensor_in_two_shards_is_refused(tmp_path, shards):
    shards[1].write_bytes(shards[0].read_bytes())
    with pytest.raises(ValueError, match=f"in both {shards[0].name} and {shards[1].name}"):
        load(tmp_path, CPU)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "{", "config.json of .* is not valid JSON"),
        ("config.json", "[]", "config.json of .* holds a list"),
        ("model.safetensors.index.json", "{}", "has no weight_map"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id in generation_config.json"),
        ("tokenizer.json", "{}", "the tokenizer of .* cannot be loaded"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, shards, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, CPU)


def test_stop_tokens_come_from_three_places(tmp_path):
    save_tiny(tmp_path, eos_token_id=0)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    bare = load(tmp_path, CPU)
    assert (bare.tokenizer, bare.stop_tokens) == (None, {0, 7, 9})
    save_tokenizer(tmp_path)
    full = load(tmp_path, CPU)
    assert (full.tokenizer.encode("b"), full.stop_tokens) == ([2], {0, 3, 7, 9})


def test_code_in_the_checkpoint_is_not_run(folder):
    save_tokenizer(folder)
    (folder / "custom.py").write_text("raise SystemExit('the code ran')")
    with edited_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    with edited_json(folder / "tokenizer_config.json") as config:
        config["auto_map"] = {"AutoTokenizer": ["custom.Tokenizer", None]}
    assert load(folder, CPU).tokenizer.encode("a") == [1]


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_shows_only_on_a_terminal(folder, capsys, monkeypatch, terminal, progress):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    capsys.readouterr()
    load(folder, CPU, progress=progress)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Loading weights" in err if terminal and progress else err == ""
