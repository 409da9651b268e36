from functools import partial

import pytest
import torch
import torch.nn.functional as F

from samebits.ops.gate import gelu_gate, sigmoid_gate


@pytest.mark.parametrize(
    ("op", "opening"), [(sigmoid_gate, torch.sigmoid), (gelu_gate, partial(F.gelu, approximate="tanh"))]
)
def test_a_gate_and_its_gradients_match_float64(device, op, opening):
    pairs = torch.randn(3, 5, 2, 240, device=device).bfloat16().requires_grad_()
    got = op(*pairs.unbind(2), "safe")
    want = pairs[:, :, 0].double() * opening(pairs[:, :, 1].double())
    torch.testing.assert_close(got, want.bfloat16())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), pairs)[0] for y in (got, want)))
