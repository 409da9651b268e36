import math

import pytest
import torch

import samebits as sb
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.caches import Sequence, attend, ints, lay_out, plain_attention, ramp, random_sequence

BF16, F32 = torch.bfloat16, torch.float32


def check_against_sdpa(sequences, counts, layout=None, **options):
    dtype = sequences[0].q.dtype
    out, lse = attend(sequences, counts, layout, out_dtype=dtype, **options)
    pairs = [(s, n) for s, n in zip(sequences, counts or [1] * len(sequences), strict=True) if n]
    exact, exact_lse = map(
        torch.cat, zip(*(plain_attention(*p, torch.float64, **options) for p in pairs), strict=True)
    )
    assert_as_accurate(out, torch.cat([plain_attention(*p, dtype, **options)[0] for p in pairs]), exact)
    assert_near(lse, exact_lse, 1e-5)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("counts", [None, [3, 0, 1], [70, 5, 33]])
@pytest.mark.parametrize("page_size", [16, None])
def test_as_accurate_as_sdpa(device, page_size, counts, dtype):
    sequences = [random_sequence(n, device, dtype=dtype) for n in (200, 5, 65)]
    check_against_sdpa(sequences, counts, lay_out(sequences, page_size))


@pytest.mark.parametrize("counts", [None, [40, 2]])
@pytest.mark.parametrize(
    ("heads", "d", "dv"),
    [
        ((28, 4), 48, 48),
        ((9, 3), 80, 80),
        ((71, 1), 96, 96),
        ((2, 2), 224, 224),
        ((4, 1), 256, 16),
        ((8, 1), 512, 512),
    ],
)
def test_odd_heads_cut_from_a_buffer_of_nan(device, heads, d, dv, counts):
    sequences = [random_sequence(n, device, heads, d, dv) for n in (90, 17)]
    layout = lay_out(sequences)
    for name in ("k_cache", "v_cache"):
        layout[name] = torch.nn.functional.pad(layout[name], (16, 16), value=torch.nan)[..., 16:-16]
    check_against_sdpa(sequences, counts, layout)


@pytest.mark.parametrize("counts", [None, [150, 4]])
@pytest.mark.parametrize("options", [{"window": 70}, {"causal": False}, {"scale": -0.05}])
def test_windows_non_causal_and_a_negative_scale_match_sdpa(device, options, counts):
    check_against_sdpa([random_sequence(n, device) for n in (300, 40)], counts, **options)


@pytest.mark.parametrize("length", [2300, pytest.param(131_072, marks=pytest.mark.large)])
def test_a_long_context_matches_sdpa(device, length):
    check_against_sdpa([random_sequence(length, device, (8, 1))], [2])


def test_padding_rows_give_zeros(device):
    sequences = [ramp(n, device) for n in (5, 0, 1, 0)]
    q = torch.zeros(4, 2, 16, device=device, dtype=BF16)
    q[1::2] = torch.nan
    out = torch.full_like(q, torch.nan)
    _, lse = sb.attention(q, **lay_out(sequences), out=out, return_lse=True)
    assert_near(out, torch.tensor([2, 0, 0, 0])[:, None, None].expand(4, 2, 16), 0)
    assert_near(lse[:, 0], [math.log(5), -math.inf, 0, -math.inf], 1e-6)


def test_no_sequences(device):
    cache = torch.empty(3, 16, 1, 16, device=device, dtype=BF16)
    table = torch.empty(0, 2, dtype=torch.int32, device=device)
    out, lse = sb.attention(
        cache.new_empty(0, 2, 16), cache, cache, table[:, 0], page_table=table, return_lse=True
    )
    assert (out.shape, lse.shape) == ((0, 2, 16), (0, 2))


@pytest.mark.parametrize("tokens", [5, 50])
def test_tokens_past_the_last_sequence_are_padding(device, tokens):
    q = torch.zeros(tokens, 2, 16, device=device, dtype=BF16)
    out = sb.attention(q, **lay_out([ramp(9, device)]), q_starts=ints([0, 2], device), out=q + torch.nan)
    assert out[:, 0, 0].tolist() == [3.5, 4] + [0] * (tokens - 2)


def test_garbage_in_the_cache_changes_no_bit(device):
    sequences = [ramp(13, device)]
    out, lse = attend(sequences)
    assert (out == 6).all()
    clean, clean_lse = attend(sequences, layout=lay_out(sequences, fill=0))
    assert_same_bits(out, clean)
    assert_same_bits(lse, clean_lse)


@pytest.mark.parametrize(("length", "want"), [(10, 7.5), (200, 197.5)])
def test_a_window_counts_the_query_and_never_reads_left_of_itself(device, length, want):
    sequence = ramp(length, device)
    sequence.k[:-4], sequence.v[:-4] = torch.nan, torch.nan
    layout = lay_out([sequence])
    layout["page_table"][0, : (length - 4) // 16] = -1
    out, lse = attend([sequence], layout=layout, window=4)
    assert (out == want).all()
    assert_near(lse, [[math.log(4)] * 2], 1e-6)


@pytest.mark.parametrize(
    ("length", "window", "want"), [(96, None, 71.5), (97, None, 96), (90, 10, 84.5), (99, 10, 97)]
)
def test_a_chunk_starts_at_a_multiple_of_its_size(device, length, window, want):
    assert (attend([ramp(length, device)], chunk=48, window=window)[0] == want).all()


def test_a_sink_is_counted_once_and_unscaled(device):
    sinks = torch.tensor([math.log(200), -math.inf], device=device)
    q = torch.zeros(2, 2, 16, device=device, dtype=BF16)
    layout = lay_out([ramp(200, device), ramp(0, device)])
    out, lse = sb.attention(q, **layout, sinks=sinks, scale=7, return_lse=True, out_dtype=F32)
    assert_near(out[..., 0], [[49.75, 99.5], [0, 0]], 1e-6)
    assert_near(lse, [[math.log(400), math.log(200)], [math.log(200), -math.inf]], 1e-6)


def test_soft_cap_from_tiny_scores_to_huge_ones(device):
    scores = torch.tensor([0, 1e-3, -0.5, 9.5, 10.5, -30, 200, 1e30, -1e30], device=device, dtype=BF16)
    q, k = torch.zeros(2, len(scores), 1, 1, 16, device=device, dtype=BF16)
    q[..., 0], k[:, 0, 0, 0] = 1, scores
    _, lse = sb.attention(q[:, 0], k, k, ints([1] * len(k), device), scale=1, softcap=50, return_lse=True)
    torch.testing.assert_close(lse[:, 0].double(), torch.tanh(scores.double() / 50) * 50, rtol=2e-6, atol=0)


def test_lse_is_natural_and_the_scale_is_applied(device):
    q, k, v = (torch.zeros(2, 1, 16, device=device, dtype=BF16) for _ in range(3))
    q[:, :, 0], k[1, :, 0], v[1] = 1, 4, 0.5
    out, lse = attend([Sequence(q, k, v)], scale=0.25)
    assert_near(out, [[[0.365529] * 16]], 1e-5)
    assert_near(lse, [[1.313262]], 1e-6)


def test_strided_arguments_keep_the_bits(device):
    sequences = [random_sequence(n, device, (32, 8), 128) for n in (40, 70, 3, 64)]
    layout = lay_out(sequences)
    want, _ = attend(sequences, layout=layout)
    layout["page_table"] = layout["page_table"].long().T.contiguous().T
    layout["seq_lens"] = layout["seq_lens"].repeat_interleave(2)[::2]
    for offset in (0, 1):
        packed = torch.full((4, 48 * 128 + 16), torch.nan, device=device, dtype=BF16)
        q = (
            packed[:, offset : offset + 4096]
            .unflatten(1, (32, 128))
            .copy_(torch.stack([s.q[-1] for s in sequences]))
        )
        out = torch.empty(32, 4, 256, device=device).transpose(0, 1)[..., ::2]
        assert_same_bits(sb.attention(q, **layout, out=out), want)


@pytest.mark.parametrize("counts", [None, [40, 40, 40]])
@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("page_table", (1, 4), -1),
        ("page_table", (1, 0), 2**31 - 1),
        ("seq_lens", 1, -3),
        ("seq_lens", 1, 2**31 - 1),
    ],
)
def test_a_value_out_of_range_spoils_only_its_own_row(device, on_kernels, name, at, value, counts):
    sequences = [random_sequence(100, device) for _ in range(3)]
    layout = lay_out(sequences)
    want = attend(sequences, counts, layout)
    layout[name][at] = value
    if not on_kernels:
        with pytest.raises(ValueError, match=rf"{name}\[1\].*{value}"):
            attend(sequences, counts, layout)
        return
    for got, clean in zip(attend(sequences, counts, layout), want, strict=True):
        got, clean = got.unflatten(0, (3, -1)), clean.unflatten(0, (3, -1))
        assert got[1, -1].isnan().all()
        assert_same_bits(got[::2], clean[::2])


@pytest.mark.parametrize("starts", [[0, 2**31 - 1, 6], [-5, 3, 6], [0, 5, 2]])
def test_broken_q_starts_stay_in_bounds(device, on_kernels, starts):
    layout = lay_out([random_sequence(20, device) for _ in range(2)])
    frame = torch.full((8, 8, 64), 7.0, device=device)
    call = {"q": frame[1:-1].to(BF16), "q_starts": ints(starts, device), "out": frame[1:-1], **layout}
    if on_kernels:
        sb.attention(**call)
        assert (frame[::7] == 7).all()
    else:
        with pytest.raises(ValueError, match="q_starts"):
            sb.attention(**call)


def test_a_nan_query_gives_nan(device):
    sequence = random_sequence(130, device)
    sequence.q[-1, 3, 0] = torch.nan
    out, lse = attend([sequence])
    assert lse.isnan()[0].tolist() == out.isnan().all(-1)[0].tolist() == [head == 3 for head in range(8)]


def test_a_workspace_changes_no_bit_and_must_be_large_enough(device, on_kernels):
    sequences = [random_sequence(200, device)]
    workspace = torch.full((1 << 16,), 255, dtype=torch.uint8, device=device)
    assert_same_bits(attend(sequences, workspace=workspace)[0], attend(sequences)[0])
    if on_kernels:
        with pytest.raises(ValueError, match=r"workspace has 64 bytes; this call needs \d+"):
            attend(sequences, workspace=workspace[:64])


def test_errors_name_the_argument(device):
    sequence = random_sequence(20, device, (8, 4))
    q, layout = sequence.q[-1:], lay_out([sequence])
    cases = [
        ({"q": q.new_zeros(1, 10, 64)}, ValueError, "q has 10 heads; it must have a multiple of k_cache's 4"),
        ({"q": q.float()}, TypeError, r"q has dtype torch\.float32"),
        ({"q": sequence.q}, ValueError, "needs q_starts"),
        ({"q": q[..., :32]}, ValueError, r"k_cache has shape .*; it must be \[pages, page_size, Hkv, 32\]"),
        ({"v_cache": layout["v_cache"][..., :24]}, ValueError, "multiple of 16"),
        ({"v_cache": layout["v_cache"].half()}, TypeError, "v_cache has dtype"),
        ({"seq_lens": [20]}, TypeError, "seq_lens is a list"),
        ({"page_table": None}, ValueError, r"it must be \[1, capacity, Hkv, 64\]"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"chunk": 2.5}, ValueError, "chunk is 2.5"),
        ({"max_seq_len": 2.5}, ValueError, "max_seq_len is 2.5"),
        ({"max_q_len": -1}, ValueError, "max_q_len is -1"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"sinks": q[0, :4, 0]}, ValueError, r"sinks has shape \[4\]; it must be \[8\]"),
        ({"draft_mask": ints([[1]], device), "causal": False}, ValueError, "draft_mask is given with causal"),
        ({"draft_mask": ints([[1] * 33], device)}, ValueError, "draft_mask has 33 words"),
        ({"beam_indices": ints([[[0], [0]]], device)}, ValueError, "B x beams must be"),
        ({"shared_prefix": ints([0, 1], device)}, TypeError, "shared_prefix is a Tensor"),
        ({"shared_prefix": (ints([0], device),) * 2}, ValueError, r"shared_prefix\[0\] has shape \[1\]"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
    ]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            sb.attention(**{"q": q, **layout, **change})
