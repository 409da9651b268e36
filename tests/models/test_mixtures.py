"""Each mixture-of-experts family and option against transformers' modelling code, and against itself."""

import pytest
import torch

from samebits.checkpoint import load
from tests.support.engines import assert_alone_batched_and_rescored_agree
from tests.support.moe_checkpoints import (
    MIXTURES,
    assert_mixture_matches,
    save_mixture,
    save_mxfp4,
)

pytestmark = pytest.mark.large

OPTIONS = {
    "granite attention bias": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    "mixtral window": ("mixtral", {"sliding_window": 8}),
    "qwen3 not renormalised": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "qwen3 sparse step": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "llama4 maverick": ("llama4_text", {"interleave_moe_layer_step": 2, "use_qk_norm": False}),
    "llama4 no temperature": ("llama4_text", {"attn_temperature_tuning": False, "num_experts_per_tok": 2}),
    "deepseek moonlight": (
        "deepseek_v3",
        {"q_lora_rank": None, "n_shared_experts": 2, "n_group": 1, "rope_parameters": None},
    ),
    "glm dense last": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    "deepseek others": (
        "deepseek_v3",
        {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False, "rms_norm_eps": 0.1},
    ),
}


@pytest.mark.parametrize("family", MIXTURES)
def test_each_family_matches_transformers(tmp_path, device, family):
    assert_mixture_matches(load(save_mixture(tmp_path, family), device), tmp_path)


@pytest.mark.parametrize(("family", "options"), OPTIONS.values(), ids=OPTIONS)
def test_each_option_matches_transformers(tmp_path, device, family, options):
    assert_mixture_matches(load(save_mixture(tmp_path, family, **options), device), tmp_path)


def test_float16_matches_transformers(tmp_path, device):
    assert_mixture_matches(load(save_mixture(tmp_path, "granitemoe"), device, torch.float16), tmp_path)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *((family, None) for family in MIXTURES),
        ("qwen3_moe", "fp8"),
        ("gpt_oss", "mxfp4"),
        ("deepseek_v3", "int8 cache"),
    ],
)
def test_same_bits_alone_batched_and_rescored(tmp_path, device, family, form):
    folder = save_mixture(tmp_path / "plain", family, eos_token_id=None)
    if form == "mxfp4":
        folder, form = save_mxfp4(folder, tmp_path / "mxfp4"), None
    options = {"kv_dtype": "int8"} if form == "int8 cache" else {"quantize": form}
    assert_alone_batched_and_rescored_agree(folder, device, **options)
