"""Each family and option against transformers' modelling code."""

import pytest
import torch

from samebits.checkpoint import load
from tests.support.asserts import assert_as_accurate
from tests.support.checkpoints import (
    CPU,
    FAMILIES,
    YARN,
    edited_json,
    edited_tensors,
    our_logits,
    save_tiny,
    their_logits,
)
from tests.support.engines import assert_alone_batched_and_rescored_agree

pytestmark = pytest.mark.large

WINDOW = {"use_sliding_window": True, "sliding_window": 8}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
OPTIONS = {
    "llama attention bias": ("llama", {"attention_bias": True}),
    "llama mlp bias": ("llama", {"mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "norm eps": ("qwen3", {"rms_norm_eps": 0.1}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "tanh gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "rope theta": ("llama", {"rope_theta": 500000.0}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "mistral window": ("mistral", {"sliding_window": 8}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2 late windows": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3 layer types": ("qwen3", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3 attention bias": ("qwen3", {"attention_bias": True}),
    "smollm3 windows": ("smollm3", WINDOW),
    "olmo2 attention bias": ("olmo2", {"attention_bias": True, "rms_norm_eps": 0.1}),
    "phi3 plain": ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": 8}),
    "phi3 partial rope": ("phi3", {"rope_scaling": None}),
    "gemma3 local theta": ("gemma3_text", {"rope_local_base_freq": 100.0, "hidden_activation": "silu"}),
    "granite biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "heads wider than hidden": ("qwen3", {"head_dim": 48}),
}


def assert_matches(folder, device, dtype=torch.bfloat16):
    got = our_logits(load(folder, device, dtype))
    assert_as_accurate(got, their_logits(folder, dtype), their_logits(folder).double())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, device, family):
    assert_matches(save_tiny(tmp_path, family), device)


@pytest.mark.parametrize(("family", "options"), OPTIONS.values(), ids=OPTIONS)
def test_each_option_matches_transformers(tmp_path, device, family, options):
    assert_matches(save_tiny(tmp_path, family, **options), device)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_float16_matches_transformers(tmp_path, device, family):
    assert_matches(save_tiny(tmp_path, family), device, torch.float16)


@pytest.mark.parametrize("family", ["olmo3", "phi3", "ministral3", "gemma3_text", "gemma4_text"])
def test_same_bits_alone_batched_and_rescored(tmp_path, device, family):
    assert_alone_batched_and_rescored_agree(save_tiny(tmp_path, family, eos_token_id=None), device)


def test_gemma_keeps_norm_weights_that_are_too_small_to_add_to_1_in_16_bits(tmp_path):
    with edited_tensors(save_tiny(tmp_path, "gemma3_text")) as tensors:
        tensors["model.norm.weight"].fill_(2**-10)
    assert load(tmp_path, CPU).weights.norm.weight.unique().tolist() == [1 + 2**-10]


def test_config_as_older_transformers_wrote_it(tmp_path, device):
    with edited_json(save_tiny(tmp_path, "qwen2") / "config.json") as config:
        del config["rope_parameters"], config["layer_types"]
        scaling = {name.removeprefix("rope_"): value for name, value in YARN.items()}
        config.update(rope_theta=1e6, rope_scaling=scaling, torch_dtype=config.pop("dtype"))
        # Qwen2.5 names a window and leaves it switched off.
        config.update(sliding_window=8, max_window_layers=0, use_sliding_window=False)
    assert_matches(tmp_path, device)
