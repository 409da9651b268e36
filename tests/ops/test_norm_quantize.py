import pytest
import torch
import torch.nn.functional as F

import samebits as sb
from tests.oracle.norm import rms_norm
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.weights import FP8, dequantized, random_norm


@pytest.mark.parametrize("shape", [(3, 576), (2, 5, 64), (1, 4096), (2, 17000), (9, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rms_norm_is_as_accurate_as_torch(device, shape, dtype):
    x, norm = torch.randn(shape, device=device).to(dtype), random_norm(shape[-1], device, dtype)
    exact = rms_norm(x, norm.weight, norm.eps)
    assert_as_accurate(sb.rms_norm(x, norm), F.rms_norm(x, shape[-1:], norm.weight, norm.eps), exact)


def test_rms_norm_keeps_its_bits_alone_strided_and_in_place(device):
    x, norm = torch.randn(6, 4, 2200, device=device), random_norm(1100, device)
    x[1] = torch.nan
    for view in (x[:, 1, 3:1103], x[:, 2, ::2], x[:, :3, :1100]):
        whole = sb.rms_norm(view, norm)
        assert_same_bits(whole[2], sb.rms_norm(view[2].clone(), norm))
        copy = view.clone()
        assert_same_bits(sb.rms_norm(copy, norm, out=copy)[2:], whole[2:])


@pytest.mark.parametrize("k", [100, 1000, 4096, 17000])
@pytest.mark.parametrize("mode", ["token", "group", 0.013])
def test_quantize_rounds_the_quotient_to_nearest(device, mode, k):
    x = (torch.randn(5, k, device=device) * torch.rand(5, k, device=device) ** 8 * 3).bfloat16()
    stored, scale = sb.quantize(x, mode)
    if isinstance(mode, str):
        span = 128 if mode == "group" else k
        peaks = F.pad(x.float().abs(), (0, -k % span)).unflatten(1, (-1, span)).amax(-1)
        assert_same_bits(scale, (peaks.double() / 448).float())
    each = dequantized(torch.ones_like(x), scale).float().double()
    want = (x.double() / each).float().clamp(-448, 448).to(FP8)
    assert_near(stored.float(), want.float(), 0)


def test_quantize_keeps_every_e4m3_value(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).float()
    stored, _ = sb.quantize(codes, 1)
    torch.testing.assert_close(stored.float(), codes, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["token", "group"])
def test_quantize_keeps_zeros_and_tiny_values_and_saturates(device, mode):
    x = torch.zeros(2, 256, device=device, dtype=torch.bfloat16)
    x[1, 3] = 6.3e-38
    real = dequantized(*sb.quantize(x, mode))
    assert (real[0] == 0).all()
    assert_near(real[1], x[1].double(), 0.07)
    assert sb.quantize(x.new_tensor([500, -500, torch.inf]), 1.0)[0].float().tolist() == [448, -448, 448]


@pytest.mark.parametrize("mode", ["token", "group", 0.02])
def test_quantize_after_a_fused_norm(device, mode):
    x, norm = torch.randn(3, 1100, device=device).bfloat16(), random_norm(1100, device)
    fused, apart = sb.quantize(x, mode, norm=norm), sb.quantize(sb.rms_norm(x, norm), mode)
    assert_same_bits(fused[0], apart[0])
    assert_same_bits(torch.as_tensor(fused[1]), torch.as_tensor(apart[1]))


def test_no_rows(device):
    x = torch.empty(0, 256, device=device, dtype=torch.bfloat16)
    assert sb.rms_norm(x, random_norm(256, device)).shape == (0, 256)
    assert [t.shape for t in sb.quantize(x, "group")] == [(0, 256), (0, 2)]


def test_errors_name_the_argument(device):
    x = torch.ones(2, 8, device=device)
    with pytest.raises(ValueError, match=r"norm.weight has shape \[4\]; it must be \[8\]"):
        sb.rms_norm(x, random_norm(4, device))
    with pytest.raises(TypeError, match="norm is a Tensor"):
        sb.rms_norm(x, x[0])
    with pytest.raises(TypeError, match=r"x has dtype torch\.int32"):
        sb.quantize(x.int())
    with pytest.raises(ValueError, match="scale is 'tensor'; it must be one of 'token', 'group'"):
        sb.quantize(x, "tensor")
    with pytest.raises(ValueError, match=r"scale is 0\.0; it must be positive"):
        sb.quantize(x, 0)
