"""8-bit caches, queries and outputs."""

import pytest
import torch

import samebits as sb
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import Sequence, attend, ints, lay_out, ramp, random_sequence
from tests.support.scenes import Features, Scene
from tests.support.weights import FP8

BF16 = torch.bfloat16
both_types = pytest.mark.parametrize("dtype", [FP8, torch.int8])


@both_types
@pytest.mark.parametrize("shape", [None, (), (1,), (1, 16, 1)])
def test_no_scale_is_dropped(device, dtype, shape):
    q, (k, v) = torch.zeros(1, 1, 16, device=device, dtype=BF16), torch.zeros(2, 1, 16, 1, 16, device=device)
    q[..., 0], k[0, 1, 0, 0], v[0, 1] = 1, 4, 1
    scales = [x if shape is None else torch.full(shape, x, device=device) for x in (0.25, 0.5)]
    call = (q, k.to(dtype), v.to(dtype), ints([2], device))
    options = {"scale": 1, "k_scale": scales[0], "v_scale": scales[1], "out_dtype": torch.float32}
    out, lse = sb.attention(*call, **options, return_lse=True)
    assert_near(out, [[[0.365529] * 16]], 1e-5)
    assert_near(lse, [[1.313262]], 1e-6)
    if shape is None:
        assert_same_bits(sb.attention(*call, **options), out)


@both_types
def test_every_stored_value_is_read_exactly(device, dtype):
    codes = torch.arange(256, device=device).to(torch.uint8).view(dtype).view(16, 1, 1, 16)
    q = torch.zeros(16, 1, 16, device=device, dtype=BF16)
    out = sb.attention(q, torch.zeros_like(codes), codes, ints([1] * 16, device), out_dtype=torch.float32)
    torch.testing.assert_close(out, codes[:, 0].float(), rtol=0, atol=0, equal_nan=True)


@both_types
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_scales_by_token_need_no_calibration(device, dtype, size):
    s = random_sequence(70, device, (2, 1), 32)
    s.v[:, :, 0] = 4
    s.q, s.k, s.v = s.q / size, s.k * size, s.v * size
    s.k[3], s.v[5] = 0, 0
    cache = torch.zeros(2, 1, 70, 1, 32, device=device).to(dtype)
    scales = dict(
        zip(("k_scale", "v_scale"), torch.full((2, 1, 70, 1), torch.nan, device=device), strict=True)
    )
    sb.append_kv(s.k, s.v, *cache, ints([70], device), q_starts=ints([0, 70], device), **scales)
    k, v = (x[0].double() * scale[0, ..., None] for x, scale in zip(cache, scales.values(), strict=True))
    for real, given in ((k, s.k), (v, s.v)):
        error = (real - given).abs().amax(-1)
        assert (error <= given.abs().amax(-1).double() / (27.9 if dtype == FP8 else 253)).all()
    out = sb.attention(s.q[-1:], *cache, ints([70], device), **scales, out_dtype=torch.float32)
    assert_near(out[0], (s.q[-1].double() @ k[:, 0].T * 32**-0.5).softmax(-1) @ v[:, 0], 1e-3)


@both_types
def test_a_nan_token_is_not_hidden_by_quantising(device, dtype):
    s = random_sequence(1, device, (2, 1), 32)
    s.v[0, 0, 7] = torch.nan
    cache, scales = (
        torch.zeros(2, 1, 16, 1, 32, device=device).to(dtype),
        torch.ones(2, 1, 16, 1, device=device),
    )
    out = sb.attention(
        s.q, *cache, ints([1], device), new_kv=(s.k, s.v), k_scale=scales[0], v_scale=scales[1]
    )
    assert out[0, :, 7].isnan().all()


@pytest.mark.parametrize(("dtype", "want"), [(FP8, [2.5, 3.5, 448, -448]), (torch.int8, [2, 4, 127, -128])])
def test_stores_round_to_even_and_saturate(device, dtype, want):
    x = torch.tensor([1.25, 1.75, 500, -500] * 4, device=device, dtype=BF16).view(1, 1, 16)
    cache, one = torch.zeros(2, 1, 1, 1, 16, device=device).to(dtype), ints([1], device)
    sb.append_kv(x, x, *cache, one, k_scale=0.5, v_scale=torch.tensor([0.5], device=device))
    assert cache.float().flatten().tolist() == want * 8
    out = sb.attention(x, x[None], x[None], one, out_dtype=dtype, out_scale=0.5)
    assert (out.dtype, out.float().flatten().tolist()) == (dtype, want * 4)


@pytest.mark.parametrize("cache", [BF16, FP8])
def test_e4m3_queries(device, cache):
    s = random_sequence(90, device, (4, 2), 32)
    q, k, v = s.q.to(FP8), s.k.to(cache), s.v.to(cache)
    scale = 2.0 ** torch.randint(-2, 2, (2, 4), device=device)
    layout = {**lay_out([Sequence(q, k, v)]), "q_starts": ints([0, 2], device)}
    out = sb.attention(q[-2:], **layout, q_scale=scale)
    assert_same_bits(out, sb.attention((q[-2:].float() * scale[..., None]).to(BF16), **layout))


@both_types
def test_a_cache_at_odd_strides_keeps_the_bits(device, dtype):
    call = Scene(Features(cache=dtype, heads=(2, 1)), [70], device).arguments()
    want = sb.attention(**call, out_dtype=torch.float32)
    for name in ("k_cache", "v_cache"):
        spread = call[name].new_zeros(*call[name].shape[:3], 65)
        call[name] = spread[..., 1::2].copy_(call[name])
    assert_same_bits(sb.attention(**call, out_dtype=torch.float32), want)


def test_garbage_in_the_cache_and_its_scales(device):
    s = ramp(13, device)
    s = Sequence(s.q, s.k.to(FP8), s.v.to(FP8), *torch.ones(2, 13, 1, device=device))
    assert (attend([s])[0] == 6).all()
    for part in (s.k, s.v, s.k_scale, s.v_scale):
        part[:9] = torch.nan
    assert (attend([s], window=4)[0] == 10.5).all()


def test_errors_name_the_argument(device):
    call = Scene(Features(cache=FP8), [20], device).arguments()
    plain = {name: call[name].to(BF16) for name in ("k_cache", "v_cache")}
    cases = [
        (
            {"k_scale": call["k_scale"][:, 0]},
            ValueError,
            r"k_scale has shape .*\[2\] \(per head\) or \[\d+, 16, 2\]",
        ),
        ({"v_scale": call["v_scale"].half()}, TypeError, "v_scale has dtype"),
        ({"v_scale": -1}, ValueError, "v_scale is -1"),
        (plain, TypeError, r"k_scale is given for a torch\.bfloat16 cache"),
        ({"out_scale": 2, "out_dtype": BF16}, TypeError, "out_scale is given for"),
        ({"q_scale": torch.ones(5, device=device)}, ValueError, "q_scale has shape"),
    ]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            sb.attention(**{**call, **change})
