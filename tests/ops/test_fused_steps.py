"""The steps that the engine fuses have the bits of the torch operations that training takes."""

import pytest
import torch

import samebits as sb
from samebits.ops.add_norm import add_norm
from samebits.ops.experts.scaling import scale_routes
from tests.support.asserts import assert_same_bits
from tests.support.weights import random_norm


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("rows", "width", "dtype"), [(3, 2816, torch.bfloat16), (130, 96, torch.float16)])
def test_adding_a_norm(device, rows, width, dtype, scaled):
    hidden, x = torch.randn(2, rows, width + 8, device=device).to(dtype)[..., :width]
    norm, scale = random_norm(width, device), hidden.new_full([1], 0.37) if scaled else None
    want = hidden + sb.rms_norm(x, norm)
    assert add_norm(hidden, x, norm, scale, "safe") is hidden
    assert_same_bits(hidden, want * scale if scaled else want)


def test_scaling_routes(device):
    weights, ids = sb.route(torch.randn(37, 24, device=device), 5)
    scales = torch.randn(24, device=device).bfloat16()
    want = weights * scales[ids]
    assert_same_bits(scale_routes(weights, ids, scales, "safe", True), want)
