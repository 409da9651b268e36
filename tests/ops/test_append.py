import pytest
import torch

import samebits as sb
from tests.oracle.rope import rotate
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import ints, lay_out, random_sequence
from tests.support.weights import random_norm

BF16 = torch.bfloat16


def table(width, positions, device):
    return sb.Rope.make_table(10000 ** -(torch.arange(0, width, 2, device=device) / width), positions)


@pytest.mark.parametrize("page_size", [16, None])
def test_stores_each_token_in_its_slot_and_nothing_else(device, page_size):
    sequences = [random_sequence(n, device, (2, 3), 48, 32) for n in (40, 7, 17)]
    want = lay_out(sequences, page_size, head_major=True, fill=3)
    got = {**want, "k_cache": want["k_cache"].clone().fill_(3), "v_cache": want["v_cache"].clone().fill_(3)}
    for firsts, ends in [((0, 0, 0), (30, 0, 16)), ((30, 0, 16), (40, 7, 17))]:
        spans = list(zip(sequences, firsts, ends, strict=True))
        k, v = (torch.cat([getattr(s, name)[a:b] for s, a, b in spans]) for name in "kv")
        starts = ints([0, *(b - a for _, a, b in spans)], device).cumsum(0)
        assert sb.append_kv(k, v, **{**got, "seq_lens": ints(ends, device)}, q_starts=starts) is None
    assert_same_bits(got["k_cache"], want["k_cache"])
    assert_same_bits(got["v_cache"], want["v_cache"])


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("style", "d", "width", "start"), [("neox", 64, 64, 0), ("neox", 80, 20, 7), ("gptj", 128, 64, 64)]
)
def test_rope_matches_complex_multiplication_after_any_norm(device, style, d, width, start, normed):
    s = random_sequence(3, device, (18, 2), d)
    norms = [random_norm(d, device) for _ in range(2)] if normed else [None, None]
    rope = sb.Rope(table(width, 50, device), style, *norms, start)
    k_cache, v_cache = torch.zeros(2, 3, 50, 2, d, device=device, dtype=BF16)
    lengths = ints([1, 50, 9], device)
    q = sb.append_kv(s.k, s.v, k_cache, v_cache, lengths, q=s.q, rope=rope)
    k = k_cache[range(3), lengths - 1]
    if normed:
        s.q, s.k = sb.rms_norm(s.q, norms[0]), sb.rms_norm(s.k, norms[1])
        plain = sb.Rope(rope.table, style, start=start)
        assert_same_bits(sb.append_kv(s.k, s.v, k_cache, v_cache, lengths, q=s.q, rope=plain), q)
        assert_same_bits(k_cache[range(3), lengths - 1], k)
    for got, x in ((q, s.q), (k, s.k)):
        torch.testing.assert_close(got.double(), rotate(x, lengths - 1, rope), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("pdl", ["safe", "early"])
@pytest.mark.parametrize(
    ("counts", "style", "hint"),
    [
        (None, "neox", None),
        ([3, 0, 8], "gptj", 8),
        pytest.param([70, 2, 1], None, 1, marks=pytest.mark.large),
        ([70, 2, 1], "neox", 70),
    ],
)
def test_fused_input_equals_append_then_attend(device, counts, style, hint, pdl):
    sequences = [random_sequence(n, device) for n in (130, 2, 65)]
    norms = [random_norm(64, device) for _ in range(2)] if style == "gptj" else []
    rope = style and sb.Rope(table(32, 130, device), style, *norms)
    q, k, v = torch.randn(sum(counts or [1] * 3), 12, 64, device=device).to(BF16).split([8, 2, 2], 1)
    apart = {**lay_out(sequences), "q_starts": counts and ints([0, *counts], device).cumsum(0)}
    fused = {**apart, "k_cache": apart["k_cache"].clone(), "v_cache": apart["v_cache"].clone()}
    want = sb.attention(sb.append_kv(k, v, q=q, rope=rope, **apart), **apart, out_dtype=torch.float32)
    got = sb.attention(q, new_kv=(k, v), rope=rope, **fused, out_dtype=torch.float32, max_q_len=hint, pdl=pdl)
    assert_same_bits(got, want)
    assert_same_bits(fused["k_cache"], apart["k_cache"])
    assert_same_bits(fused["v_cache"], apart["v_cache"])


def test_partial_rope_at_a_far_position(device):
    x = torch.zeros(1, 1, 128, device=device, dtype=torch.float16)
    x[..., [0, 100]] = 1
    cache = x.new_zeros(2, 16, 1, 128)
    pages = torch.zeros(1, 8192, dtype=torch.int32, device=device)
    rope = sb.Rope(table(64, 131072, device))
    y = sb.append_kv(x, x, cache[:1], cache[1:], ints([131072], device), q=x, page_table=pages, rope=rope)[
        0, 0
    ]
    assert_near(y[[0, 32, 100]], [-0.817983, -0.575242, 1], 2**-12)
    assert y.count_nonzero() == 3
    assert_same_bits(cache[0, 15, 0], y)


@pytest.mark.parametrize(("length", "page"), [(0, 0), (5, 2), (5, -1), (17, 0), (-1, 0)])
def test_padding_and_bad_values_store_nothing(device, on_kernels, length, page):
    x = torch.ones(1, 1, 16, device=device, dtype=BF16)
    cache = x.new_zeros(2, 4, 16, 1, 16)
    call = (x, x, cache[0, 1:3], cache[1, 1:3], ints([length], device))
    if on_kernels or length == 0:
        sb.append_kv(*call, page_table=ints([[page]], device))
    else:
        with pytest.raises(ValueError, match=r"page_table|seq_lens"):
            sb.append_kv(*call, page_table=ints([[page]], device))
    assert not cache.any()


def test_a_position_past_the_rope_table(device, on_kernels):
    x = torch.ones(1, 1, 16, device=device, dtype=BF16)
    call = (x, x, *x.new_zeros(2, 1, 16, 1, 16), ints([9], device))
    rope = sb.Rope(table(16, 8, device))
    if on_kernels:
        assert sb.append_kv(*call, q=x, rope=rope).isnan().all()
    else:
        with pytest.raises(ValueError, match=r"rope\.table has only 8 positions"):
            sb.append_kv(*call, q=x, rope=rope)


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn])
def test_offsets_past_32_bits(device, dtype):
    # Untouched pages of host memory cost nothing.
    cache = torch.empty(131073, 16, 8, 128, device=device, dtype=dtype)
    layout = {"seq_lens": ints([1], device), "page_table": ints([[131072]], device)}
    x = torch.full((1, 8, 128), 7, device=device, dtype=BF16)
    cache[-1] = 0
    sb.append_kv(x, x, cache, cache, **layout)
    assert (cache[-1, 0].float() == 7).all()
    assert (sb.attention(x, cache, cache, **layout) == 7).all()


def test_errors_name_the_argument(device):
    s = random_sequence(1, device)
    layout = lay_out([s])
    with pytest.raises(ValueError, match=r"v has shape \[1, 1, 64\]; it must be \[1, 2, 64\]"):
        sb.append_kv(s.k, s.v[:, :1], **layout)
    with pytest.raises(ValueError, match=r"rope\.table is 128 wide"):
        sb.append_kv(s.k, s.v, **layout, rope=sb.Rope(table(128, 4, device)))
    with pytest.raises(ValueError, match=r"Rope\.style is 'half'"):
        sb.Rope(table(64, 4, device), "half")
