"""A token's bits must not depend on the tokens beside it, nor on which of them share its experts."""

import pytest
import torch

import samebits as sb
from samebits.ops.experts.routing import SCORES
from tests.support.asserts import assert_same_bits
from tests.support.mixtures import random_mixture
from tests.support.weights import TILED

pytestmark = pytest.mark.large

CHUNKS = [1, 2, 15, 16, 17, 64, 65, 129, 255, 256, 257]


def mixture(form, device):
    tokens, sizes = (4096, (1056, 384, 544)) if device.type == "cuda" else (300, (160, 96, 72))
    return random_mixture(form, tokens, device, count=25, k=3, shared=1, sizes=sizes)


@pytest.mark.parametrize(
    ("form", "x_scale"),
    [("plain", None), ("fp8-row", "token"), ("fp8-block", "group"), *((form, None) for form in TILED)],
)
def test_any_chunk_of_tokens(device, form, x_scale):
    m = mixture(form, device)
    whole = m(shared=1, x_scale=x_scale)
    for size in CHUNKS:
        for start in (3, len(whole) - size):
            part = slice(start, start + size)
            assert_same_bits(m(part, shared=1, x_scale=x_scale), whole[part], f"{size} tokens from {start}")


@pytest.mark.parametrize("tokens", [16, 300])
def test_mates_that_crowd_the_same_experts_or_are_nan(device, tokens):
    m = mixture("fp8-row", device)
    options = {"shared": 1, "x_scale": "token"}
    want = m(slice(9, 10), **options)
    mates = torch.arange(len(m.x), device=device) != 9
    m.ids[mates] = m.ids[9].flip(0)
    for factor in (1e4, torch.nan):
        m.x[mates] *= factor
        assert_same_bits(m(slice(tokens), **options)[9:10], want)


@pytest.mark.parametrize("score", SCORES)
def test_routing_any_chunk_of_rows(device, score):
    logits, bias = torch.randn(2000, 60, device=device) * 3, torch.randn(60, device=device) / 60
    whole = sb.route(logits, 5, score=score, bias=bias)
    for size in CHUNKS:
        for start in (3, 1001):
            part = slice(start, start + size)
            for got, want in zip(sb.route(logits[part], 5, score=score, bias=bias), whole, strict=True):
                assert_same_bits(got, want[part], f"{size} rows from {start}")
