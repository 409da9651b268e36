"""The records that ops take check themselves when they are made."""

import pytest
import torch

import samebits as sb
from tests.support.weights import FP8


@pytest.mark.parametrize(
    ("shape", "block"), [((256,), None), ((1, 256), None), ((2, 2), None), ((2, 3), (128, 128))]
)
def test_a_misshapen_weight_scale_gives_the_shapes_accepted(shape, block):
    accepted = (
        r"\[\] \(per tensor\) or \[256, 1\] \(per row\) with no block, or \[2, 2\] with block=\(128, 128\)"
    )
    with pytest.raises(ValueError, match=accepted):
        sb.Fp8Weight(torch.zeros(256, 256).to(FP8), torch.ones(shape), block)


@pytest.mark.parametrize(("shape", "block"), [((4,), None), ((16, 1), None), ((1, 1), (128, 128))])
def test_scales_need_the_expert_dimension(shape, block):
    with pytest.raises(ValueError, match=r"\[4, 1, 1\] \(per expert\) or \[4, 16, 1\] \(per row\)"):
        sb.Fp8Weight(torch.zeros(4, 16, 32).to(FP8), torch.ones(shape), block)
