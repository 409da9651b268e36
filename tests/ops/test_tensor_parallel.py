"""One GPU's share of a layer under tensor parallelism: as accurate as torch, and the same in any batch."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

import samebits as sb
from samebits.bench.tensor_parallel import HEAD_SIZE, SHARES, WAYS
from samebits.ops.launch import compile_ahead
from tests.support.asserts import assert_as_accurate, assert_same_bits
from tests.support.caches import attend, plain_attention, random_sequence
from tests.support.mixtures import random_mixture

pytestmark = [pytest.mark.gpu, pytest.mark.large]
BF16, F64, GPU = torch.bfloat16, torch.float64, torch.device("cuda")
# One row, and a full decode batch, out of a prefill's.
ROWS, PARTS = 200, (slice(5, 6), slice(100, 108))


@pytest.mark.parametrize("share", SHARES)
def test_linear(share):
    operands = {
        part: [torch.randn(rows, k, device=GPU, dtype=BF16) for rows in (ROWS, n)]
        for part, (n, k) in SHARES[share].weights().items()
    }
    with compile_ahead(GPU):
        for (x, weight), rows in product(operands.values(), (slice(None), *PARTS)):
            sb.linear(x[rows], weight)
    for part, (x, weight) in operands.items():
        whole = sb.linear(x, weight)
        assert_as_accurate(whole, F.linear(x, weight), F.linear(x.to(F64), weight.to(F64)))
        for rows in PARTS:
            assert_same_bits(sb.linear(x[rows], weight), whole[rows], f"{part}, rows {rows}")


@pytest.mark.parametrize("share", SHARES)
def test_attention(share):
    heads, count = (SHARES[share].heads, SHARES[share].kv_heads), 70
    sequences = [random_sequence(length, GPU, heads, HEAD_SIZE) for length in (4500, 300, 70)]
    prefill = attend(sequences, [count] * 3, out_dtype=BF16)[0]
    peer, exact = (torch.cat([plain_attention(s, count, t)[0] for s in sequences]) for t in (BF16, F64))
    assert_as_accurate(prefill, peer, exact)
    last = prefill[count - 1 :: count]
    assert_same_bits(attend(sequences, out_dtype=BF16)[0], last, "decoding together")
    assert_same_bits(attend(sequences[:1], out_dtype=BF16)[0], last[:1], "decoding alone")


@pytest.mark.parametrize("ways", WAYS)
def test_experts(ways):
    """Qwen3-30B-A3B's, of which every GPU has a slice of each."""
    m = random_mixture("plain", ROWS, GPU, count=16, k=8, sizes=(2048, 768 // ways, 2048))
    whole = m(out_dtype=BF16)
    assert_as_accurate(whole, m.in_torch(BF16), m.in_torch(F64))
    for rows in PARTS:
        assert_same_bits(m(rows, out_dtype=BF16), whole[rows], f"rows {rows}")
