"""The product with a matrix for each head, which latent attention needs."""

import pytest
import torch

from samebits.ops.linear.heads import project_heads
from tests.support.asserts import assert_as_accurate, assert_same_bits


@pytest.mark.parametrize(("n", "k", "dtype"), [(576, 192, torch.bfloat16), (24, 80, torch.float16)])
def test_is_accurate_and_has_the_same_bits_for_any_tokens(device, n, k, dtype):
    x = torch.randn(70, 3, k + 16).to(device, dtype)[..., :k]
    weight = torch.randn(3, n, k).to(device, dtype)
    got = project_heads(x, weight)
    exact = torch.einsum("thk,hnk->thn", x.double(), weight.double())
    assert_as_accurate(got, torch.einsum("thk,hnk->thn", x, weight), exact)
    assert_same_bits(torch.cat([project_heads(part, weight) for part in x.split([1, 16, 17, 36])]), got)
