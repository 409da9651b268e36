import pytest
import torch
import torch.nn.functional as F

import samebits as sb
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.weights import (
    FORMATS,
    FP8,
    TYPED_FORMATS,
    dequantized,
    random_norm,
    random_weight,
    transposed_storage,
)

BF16, F32 = torch.bfloat16, torch.float32
FP8_FORMATS = FORMATS[1:4]
SHAPES = [(2, 136, 416), (20, 40, 1312), (130, 72, 1056)]


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize(("form", "dtype"), [pair for pair in TYPED_FORMATS if pair[0] != "plain"])
def test_quantized_weights_with_16_bit_inputs(device, form, dtype, m, n, k):
    x = torch.randn(m, k, device=device).to(dtype)
    weight, real = random_weight(form, n, k, device, dtype)
    assert_near(sb.linear(x, weight, out_dtype=F32), x.double() @ real.T, 1e-5)


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("mode", [0.01, "token", "group"])
@pytest.mark.parametrize("form", FP8_FORMATS)
def test_fp8_inputs(device, form, mode, m, n, k):
    x, norm = torch.randn(m, k, device=device).to(BF16), random_norm(k, device)
    weight, real = random_weight(form, n, k, device)
    stored, scale = sb.quantize(x, mode, norm=norm)
    got = sb.linear(stored, weight, x_scale=scale, out_dtype=F32)
    assert_near(got, dequantized(stored, scale) @ real.T, 5e-4)
    assert_same_bits(sb.linear(x, weight, x_scale=mode, norm=norm, out_dtype=F32), got)


@pytest.mark.parametrize("block", [(1, 32), (32, 64), (100, 256)])
def test_other_blocks(device, block):
    x = torch.randn(3, 1100, device=device).to(BF16)
    weight, real = random_weight("fp8-block", 120, 1100, device, block=block)
    assert_near(sb.linear(x, weight, out_dtype=F32), x.double() @ real.T, 1e-5)
    assert_near(
        sb.linear(x, weight, x_scale="group", out_dtype=F32),
        dequantized(*sb.quantize(x, "group")) @ real.T,
        5e-4,
    )


@pytest.mark.parametrize("x_scale", [None, "token"])
@pytest.mark.parametrize("form", ["fp8-row", "fp8-block"])
def test_weights_stored_k_by_n(device, form, x_scale):
    x = torch.randn(5, 1280, device=device).to(BF16)
    weight, _ = random_weight(form, 144, 1280, device)
    got, want = (
        sb.linear(x, w, x_scale=x_scale, out_dtype=F32) for w in (transposed_storage(weight), weight)
    )
    assert_same_bits(got, want)


@pytest.mark.parametrize(("offset", "spacing"), [(1, 1), (0, 3)])
def test_mxfp4_at_odd_addresses(device, offset, spacing):
    x = torch.randn(5, 416, device=device).to(BF16)
    blocks = torch.randint(256, (72, 208 * spacing + offset), dtype=torch.uint8, device=device)[
        :, offset::spacing
    ]
    scales = torch.randint(118, 123, (13, 72), dtype=torch.uint8, device=device).T
    got, want = (
        sb.linear(x, sb.Mxfp4Weight(*pair), out_dtype=F32)
        for pair in ((blocks, scales), (blocks.contiguous(), scales.contiguous()))
    )
    assert_same_bits(got, want)


def test_every_fp8_code_has_its_value(device):
    codes = torch.arange(256, device=device).to(torch.uint8)
    weight = F.pad(codes[:, None], (0, 31)).view(FP8)
    got = sb.linear(torch.ones(1, 32, dtype=BF16, device=device), sb.Fp8Weight(weight, 1.0), out_dtype=F32)
    torch.testing.assert_close(got[0], codes.view(FP8).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", FP8_FORMATS)
def test_swiglu_to_fp8(device, form):
    x = torch.randn(3, 256, device=device).to(BF16)
    weight, real = random_weight(form, 400, 256, device)
    scale = torch.tensor(0.001, device=device)
    wide = sb.linear(x, weight, x_scale="token", activation="swiglu", out_dtype=F32)
    gate, up = (dequantized(*sb.quantize(x)) @ real.T).chunk(2, -1)
    assert_near(wide, F.silu(gate) * up, 1e-3)
    stored = sb.linear(x, weight, x_scale="token", activation="swiglu", out_scale=scale)
    assert stored.float().abs().max() == 448
    assert_same_bits(stored, sb.quantize(wide, scale)[0])


def test_scales_by_value_or_on_the_device(device):
    x = torch.randn(1, 64, device=device).to(FP8)
    data = torch.randn(16, 64, device=device).to(FP8)
    by_value = sb.linear(x, sb.Fp8Weight(data, 2), x_scale=0.3)
    assert by_value.dtype == BF16
    for shape in [(), (1,), (1, 1)]:
        scales = [torch.full(shape, value, device=device) for value in (2.0, 0.3)]
        assert_same_bits(sb.linear(x, sb.Fp8Weight(data, scales[0]), x_scale=scales[1]), by_value)


@pytest.mark.large
def test_fp8_accumulator_keeps_small_products(device):
    row = torch.ones(4096, device=device)
    row[0] = 448
    weight = sb.Fp8Weight(row.repeat(64, 1).to(FP8), 1.0)
    one, many = (sb.linear(row.repeat(m, 1).to(FP8), weight, x_scale=1.0, out_dtype=F32) for m in (1, 512))
    assert (one - 204_799).abs().max() <= 128
    assert_same_bits(many, one.expand(512, 64))


@pytest.mark.parametrize("mode", ["token", "group"])
def test_no_scale_spans_the_batch(device, mode):
    x = torch.randn(2, 256, device=device).to(BF16)
    weight, _ = random_weight("fp8-row", 32, 256, device)
    alone = sb.linear(x[:1], weight, x_scale=mode, out_dtype=F32)
    for factor in (1e4, torch.nan):
        x[1] *= factor
        assert_same_bits(sb.linear(x, weight, x_scale=mode, out_dtype=F32)[:1], alone)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(8, 896, 5120), (512, 4096, 14336)])
def test_as_accurate_as_scaled_mm(m, n, k):
    x, x_scale = sb.quantize(torch.randn(m, k, device="cuda"))
    weight, real = random_weight("fp8-row", n, k, "cuda")
    peer = torch._scaled_mm(x, weight.data.T, x_scale, weight.scale.T, out_dtype=BF16)
    assert_as_accurate(sb.linear(x, weight, x_scale=x_scale), peer, dequantized(x, x_scale) @ real.T)


def test_errors_name_the_argument(device):
    x = torch.ones(4, 256, device=device, dtype=BF16)
    weight, _ = random_weight("fp8-row", 16, 256, device)
    accepted = r"\[\] \(per tensor\), \[4, 1\] \(per token\) or \[4, 2\] \(per 128 columns\)"
    cases = [
        ({"x": x.to(FP8)}, ValueError, "x_scale is None.*" + accepted),
        ({"x": x.to(FP8), "x_scale": x[:, 0]}, ValueError, r"x_scale has shape \[4\].*" + accepted),
        ({"x": x.to(FP8), "x_scale": "token"}, ValueError, "x_scale is 'token'.*" + accepted),
        ({"x": x.to(FP8), "x_scale": 1, "norm": random_norm(256, device)}, TypeError, "needs a 16-bit x"),
        ({"x_scale": x[:, :1]}, ValueError, r'"token" or "group", has shape \[4, 1\]'),
        ({"x_scale": "batch"}, ValueError, "x_scale is 'batch'"),
        ({"weight": weight.data}, TypeError, "Fp8Weight"),
        ({"weight": sb.Fp8Weight(weight.data, -1.0)}, ValueError, "it must be positive"),
        ({"weight": x, "x_scale": "token"}, TypeError, "Fp8Weight"),
        (
            {"weight": random_weight("mxfp4", 8, 64, device)[0]},
            ValueError,
            r"weight has shape \[8, 64\]; it must be \[N, 256\]",
        ),
        ({"out_scale": 1.0, "out_dtype": BF16}, TypeError, "out_scale"),
    ]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            sb.linear(**{"x": x, "weight": weight, **change})
    with pytest.raises(ValueError, match=r"scales must be \[N, K / 32\]"):
        sb.Mxfp4Weight(torch.zeros(8, 2, 16, dtype=torch.uint8), torch.zeros(8, 3, dtype=torch.uint8))
