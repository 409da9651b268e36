"""A query's bits must not depend on its batch, its chunk or the cache's layout."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.asserts import assert_same_bits
from tests.support.caches import attend, lay_out, random_sequence

pytestmark = pytest.mark.large

# Where tiles end, and where the lanes come round again.
BOUNDARIES = [64, 128, 256, 1024, 2048, 2176, 4096, 4352]


def assert_same_state(got, want, context):
    for part, wanted in zip(got, want, strict=True):
        assert_same_bits(part, wanted, context)


@pytest.mark.parametrize(
    ("heads", "d", "dtype", "window", "cache"),
    [
        ((32, 8), 128, torch.bfloat16, None, None),
        ((9, 3), 64, torch.bfloat16, None, None),
        ((7, 1), 80, torch.float16, 200, None),
        ((2, 2), 256, torch.bfloat16, 2500, None),
        ((8, 1), 512, torch.bfloat16, 1100, None),
        ((20, 1), 16, torch.float16, None, None),
        ((32, 8), 128, torch.bfloat16, None, torch.float8_e4m3fn),
        ((8, 2), 64, torch.float16, 2500, torch.int8),
    ],
)
def test_prefill_decode_and_chunks_agree(device, heads, d, dtype, window, cache):
    total = 4400 if device.type == "cuda" else 300
    sequence = random_sequence(total, device, heads, d, dtype=dtype)
    sequence.q *= 3
    if cache:
        sequence.k, sequence.v = ((x * 20).to(cache) for x in (sequence.k, sequence.v))
        sequence.k_scale, sequence.v_scale = torch.rand(2, total, heads[1], device=device) / 10
    out, lse = attend([sequence], [total], window=window)
    lengths = [1, 2, 88, *(b + step for b in BOUNDARIES for step in (-1, 0, 1) if b < total), total]
    for length in lengths:
        at = slice(length - 1, length)
        assert_same_state(
            attend([sequence.cut(length)], window=window), (out[at], lse[at]), f"decode at {length}"
        )
    for count in (1, 2, 4, 15, 16, 17, 64, 255, 256, 257):
        for length in (270, total):
            at = slice(length - count, length)
            got = attend([sequence.cut(length)], [count], window=window)
            assert_same_state(got, (out[at], lse[at]), f"{count} queries up to {length}")
    for batch in (lengths, lengths * 12, range(88, 257)):
        at = [length - 1 for length in batch]
        got = attend([sequence.cut(length) for length in batch], window=window)
        assert_same_state(got, (out[at], lse[at]), f"a batch of {len(batch)}")


@pytest.mark.parametrize("counts", [None, [90, 3]])
@pytest.mark.parametrize("page_size", [32, 48, 128, None])
def test_layouts_and_hints_agree(device, page_size, counts):
    sequences = [random_sequence(n, device) for n in (700, 129)]
    want = attend(sequences, counts)
    layout = lay_out(sequences, page_size, head_major=True)
    assert_same_state(attend(sequences, counts, layout), want, "head-major")
    assert_same_state(
        attend(sequences, counts, layout, max_seq_len=700, max_q_len=1, pdl="off"), want, "hints"
    )
    assert_same_state(attend(sequences, counts, layout, pdl="early"), want, "early")


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 70)), min_size=1, max_size=40))
def test_ragged_batches(device, spans):
    sequence = random_sequence(270, device, (4, 2), 32)
    out, lse = attend([sequence], [270])
    at = [position for cached, new in spans for position in range(cached, cached + new)]
    got = attend([sequence.cut(cached + new) for cached, new in spans], [new for _, new in spans])
    assert_same_state(got, (out[at], lse[at]), str(spans))
