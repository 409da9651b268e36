"""Quantised mixtures of experts against transformers on the dequantised weights."""

from functools import partial

import pytest

from samebits.checkpoint import load
from tests.support.checkpoints import edited_tensors
from tests.support.fp8_checkpoints import CHANNEL, FORMATS, ROW, Format, compressed, rounded_by_span, save_fp8
from tests.support.moe_checkpoints import (
    assert_mixture_matches,
    fuse_llama4_experts,
    save_mixture,
    save_mxfp4,
    split_llama4_experts,
)

pytestmark = pytest.mark.large


@pytest.mark.parametrize(
    ("family", "form", "rounding"),
    [
        ("qwen3_moe", "fine-grained", partial(rounded_by_span, span=128)),
        ("mixtral", "compressed dynamic", rounded_by_span),
        ("deepseek_v3", "modelopt block", None),
    ],
)
def test_stored_as_fp8(tmp_path, device, family, form, rounding):
    plain = save_mixture(tmp_path / "plain", family)
    folder = save_fp8(plain, tmp_path / "fp8", FORMATS[form], r".*(_proj|_mqa|\.w\d)")
    assert_mixture_matches(load(folder, device), plain, rounding)


def test_shared_expert_that_is_exempt_as_in_maverick(tmp_path, device):
    plain = split_llama4_experts(save_mixture(tmp_path / "plain", "llama4_text"))
    form = Format(compressed(CHANNEL, ignore=["re:.*(self_attn|shared_expert|lm_head)"]), ROW, None)
    checkpoint = load(save_fp8(plain, tmp_path / "fp8", form, r".*\.experts\..*"), device)
    assert checkpoint.weights.layers[0].mlp.shared == 0
    assert_mixture_matches(checkpoint, fuse_llama4_experts(plain))


def test_stored_as_mxfp4(tmp_path, device):
    plain = save_mixture(tmp_path / "plain", "gpt_oss")
    assert_mixture_matches(load(save_mxfp4(plain, tmp_path / "mxfp4"), device), plain)


@pytest.mark.parametrize(
    ("family", "mode", "rounding"),
    [("qwen3_moe", "fp8", rounded_by_span), ("llama4_text", "fp8-weights", None)],
)
def test_quantised_at_load(tmp_path, device, family, mode, rounding):
    checkpoint = load(save_mixture(tmp_path, family), device, quantize=mode)
    with edited_tensors(tmp_path) as tensors:
        for name, weight in tensors.items():
            if name.endswith("_proj.weight"):
                tensors[name] = rounded_by_span(weight.float())
            elif name.endswith("_proj"):
                tensors[name] = rounded_by_span(weight.float().mT).mT.contiguous()
    assert_mixture_matches(checkpoint, tmp_path, rounding)
