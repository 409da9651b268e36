"""Agreement with FlashInfer on the same tensors, where it is installed."""

import pytest
import torch

import samebits as sb
from samebits.bench import flashinfer_attention as theirs
from samebits.bench.attention_case import AttentionCase, MergeCase, Shape
from tests.support.asserts import assert_near

pytestmark = [pytest.mark.gpu, pytest.mark.large]
flashinfer = pytest.importorskip("flashinfer")


@pytest.mark.parametrize(
    ("shape", "tolerance"),
    [
        (Shape(5, 1000), 0.01),
        (Shape(2, 700, 8, drafts="tree"), 0.01),
        # With this cache XQA does its dots in FP8 too.
        (Shape(5, 1000, fp8=True), 0.1),
    ],
)
def test_xqa(shape, tolerance):
    case = AttentionCase(shape)
    assert_near(case.call(0).clone(), theirs.xqa(case)(0), tolerance)


def test_merge_state():
    case = MergeCase(100)
    outs, lses = case.outs[0], case.lses[0]
    out, lse = flashinfer.merge_state(outs[0], lses[0], outs[1], lses[1])
    ours = sb.merge_states(outs, lses, log_base=2)
    torch.testing.assert_close(ours[0], out)
    assert_near(ours[1], lse, 1e-5)
