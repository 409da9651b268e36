"""The kernels of the backward pass compile for every supported architecture. No GPU is needed."""

import pytest
import torch

from samebits.ops.gradients import elementwise
from tests.support.offline import SHARED_BYTES, compiling_for

pytestmark = pytest.mark.large


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_each_step_moves_16_bytes_at_a_time(arch):
    activation = {80: "geglu", 89: "geglu_tanh", 100: "swiglu_oss"}.get(arch, "swiglu")
    logits, tokens, terms = torch.empty(3, 4096), torch.zeros(3, dtype=torch.int64), torch.empty(3, 5)
    with compiling_for(arch) as kernels:
        elementwise.gate(torch.empty(3, 3072), activation, torch.bfloat16, halves(3, 3072))
        elementwise.gate_gradient(halves(3, 1536), halves(3, 3072), activation)
        for width in (128, 5120):
            elementwise.norm_gradient(halves(3, width), halves(3, width), halves(width), 1e-5)
        elementwise.logits_gradient(logits, tokens, terms, torch.bfloat16)
    assert len(kernels) == 5
    assert all("ld.global.v4" in kernel.asm["ptx"] for kernel in kernels)
