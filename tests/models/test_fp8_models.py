"""FP8 models against transformers on the dequantised weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from samebits.checkpoint import load
from tests.support.asserts import assert_as_accurate
from tests.support.checkpoints import (
    CPU,
    TOKENS,
    edited_tensors,
    our_logits,
    read_tensors,
    save_tiny,
    their_logits,
)
from tests.support.fp8_checkpoints import FORMATS, rounded, rounded_by_span, save_fp8

pytestmark = pytest.mark.large


@torch.no_grad()
def assert_matches(checkpoint, dequantized, x_scale, static_scales=None):
    """The peer is 16-bit transformers with its projections' inputs rounded to FP8 in the same way."""
    peer = AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.bfloat16)

    def round_input(name, x):
        if x_scale == "static":
            return rounded(x, static_scales[name])
        return rounded_by_span(x, 128 if x_scale == "group" else x.shape[-1])

    for name, module in peer.named_modules():
        if x_scale and name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, inputs, name=name: round_input(name, *inputs))
    assert_as_accurate(
        our_logits(checkpoint), peer(TOKENS[None]).logits[0], their_logits(dequantized).double()
    )


def assert_stored_format_matches(tmp_path, device, family, form):
    plain = save_tiny(tmp_path / "plain", family)
    folder = save_fp8(plain, tmp_path / "fp8", form)
    scales = {
        name.removesuffix(f".{form.input_scale}"): scale for name, scale in read_tensors(folder).items()
    }
    assert_matches(load(folder, device), plain, form.x_scale, scales)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_stored_format(tmp_path, device, form):
    assert_stored_format_matches(tmp_path, device, "qwen2", form)


@pytest.mark.parametrize(
    ("family", "form"), [("phi3", "fine-grained"), ("ministral3", "fine-grained static")]
)
def test_fused_modules_and_scaled_queries(tmp_path, family, form):
    assert_stored_format_matches(tmp_path, CPU, family, FORMATS[form])


@pytest.mark.parametrize(("mode", "x_scale"), [("fp8", "token"), ("fp8-weights", None)])
def test_quantised_at_load(tmp_path, device, mode, x_scale):
    checkpoint = load(save_tiny(tmp_path, "qwen2"), device, quantize=mode)
    with edited_tensors(tmp_path) as tensors:
        for name, weight in tensors.items():
            if name.endswith("_proj.weight"):
                tensors[name] = rounded_by_span(weight.float(), weight.shape[1])
    assert_matches(checkpoint, tmp_path, x_scale)
