import math

import pytest
import torch
import torch.nn.functional as F

import samebits as sb
from tests.oracle.linear import GATES, linear
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.weights import random_norm, random_weight, transposed_storage

BF16, F32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 200, 576), (8, 96, 2048), (20, 70, 1100), (130, 80, 1280)])
def test_as_accurate_as_torch(device, m, n, k, dtype):
    x = torch.randn(m, k, device=device).to(dtype)
    weight, real = random_weight("plain", n, k, device, dtype)
    assert_as_accurate(sb.linear(x, weight), F.linear(x, weight), linear(x, real))
    assert_near(sb.linear(x, transposed_storage(weight), out_dtype=F32), linear(x, real), 1e-5)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (2, 15, 32),
        pytest.param(1, 2880, 2880, marks=pytest.mark.large),
        (3, 129, 257),
        (1, 1, 1),
        (0, 8, 8),
        (40, 9, 1030),
    ],
)
def test_edge_tiles_leave_their_surroundings_alone(device, m, n, k):
    def inside(rows, columns, dtype):
        frame = torch.full((rows + 2, columns + 6), torch.nan, dtype=dtype, device=device)
        return frame, frame[1:-1, 3:-3].fill_(1)

    frame, out = inside(m, n, F32)
    assert sb.linear(inside(m, k, BF16)[1], inside(n, k, BF16)[1], out=out) is out
    assert (out == k).all()
    assert frame.isnan().sum() == frame.numel() - m * n


@pytest.mark.parametrize("m", [3, 40, 130])
@pytest.mark.parametrize("activation", [None, *GATES])
def test_bias_activation_and_residual_match_float64(device, activation, m):
    n, k = 88, 1152
    x = (torch.randn(m, k, device=device) * 4).to(BF16)
    weight, real = random_weight("plain", n, k, device)
    bias = torch.randn(n, device=device).to(BF16)
    exact = linear(x, real, bias, activation)
    residual = torch.randn_like(exact).to(BF16)
    got = sb.linear(x, weight, bias, activation=activation, residual=residual, out_dtype=F32)
    assert_near(got, exact + residual.double(), 1e-5)
    assert_same_bits(
        sb.linear(x, weight, bias, activation=activation, residual=residual, out=residual), got.to(BF16)
    )


@pytest.mark.parametrize("m", [1, 7, 20])
@pytest.mark.parametrize("k", [576, 2100])
def test_fused_norm_equals_norm_then_linear(device, m, k):
    x, norm = torch.randn(m, k, device=device).to(BF16), random_norm(k, device)
    weight, _ = random_weight("plain", 48, k, device)
    fused = sb.linear(x, weight, norm=norm, out_dtype=F32)
    assert_same_bits(fused, sb.linear(sb.rms_norm(x, norm), weight, out_dtype=F32))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_llama4_temperature(device, dtype):
    x, weight = (
        torch.ones(4, 32, device=device, dtype=BF16),
        torch.ones(24, 32, device=device, dtype=BF16) / 32,
    )
    positions = torch.tensor([0, 8190, 8191, 131071], dtype=dtype, device=device)
    got = sb.linear(x, weight, temperature=sb.Temperature(positions, 20), out_dtype=F32)
    assert_near(got[:, :20], [[t] * 20 for t in (1, 1, 1.0693147, 1.2833213)], 2e-7)
    assert (got[:, 20:] == 1).all()
    other = sb.linear(x, weight, temperature=sb.Temperature(positions, 20, 1000.0, 0.5), out_dtype=F32)
    assert other[1, 0].item() == pytest.approx(1 + 0.5 * math.log(9))


def test_leading_dimensions_and_views(device):
    weight, _ = random_weight("plain", 24, 64, device)
    x = torch.randn(3, 4, 129, device=device).to(BF16)
    residual = torch.randn(3, 4, 24, device=device)
    for view in (
        x[..., :64],
        x[..., 1:65],
        x[..., :128:2],
        x.transpose(0, 1).contiguous().transpose(0, 1)[..., :64],
    ):
        want = sb.linear(view.reshape(12, 64).clone(), weight, residual=residual.view(12, 24), out_dtype=F32)
        out = torch.empty(4, 3, 24, device=device).transpose(0, 1)
        assert_same_bits(sb.linear(view, weight, residual=residual, out_dtype=F32), want.view(3, 4, 24))
        assert_same_bits(sb.linear(view, weight, residual=residual, out=out), want.view(3, 4, 24))
    assert_same_bits(sb.linear(x[1, 2, :64], weight), sb.linear(x[1, 2:3, :64], weight)[0])


def test_takes_parameters(device):
    layer = torch.nn.Linear(32, 8, device=device, dtype=BF16)
    x = torch.ones(2, 32, device=device, dtype=BF16)
    want = sb.linear(x, layer.weight.detach(), layer.bias.detach())
    assert_same_bits(sb.linear(x, layer.weight, layer.bias).detach(), want)


def test_errors_name_the_argument(device):
    x, weight = torch.ones(2, 32, device=device, dtype=BF16), torch.ones(32, 32, device=device, dtype=BF16)
    warm = sb.Temperature(torch.zeros(2, dtype=torch.int32, device=device), 64)
    cases = [
        ({"x": x.float()}, TypeError, r"x has dtype torch\.float32; it must be torch\.bfloat16"),
        ({"x": [1.0]}, TypeError, "x is a list; it must be a tensor"),
        ({"weight": weight.half()}, TypeError, r"weight has dtype torch\.float16"),
        ({"weight": weight[:, :8]}, ValueError, r"weight has shape \[32, 8\]; it must be \[N, 32\]"),
        ({"weight": weight.to("meta")}, ValueError, "weight is on meta"),
        ({"weight": weight[:7], "activation": "swiglu"}, ValueError, "weight has 7 rows"),
        ({"bias": weight[0, :3]}, ValueError, r"bias has shape \[3\]; it must be \[32\]"),
        ({"residual": weight}, ValueError, r"residual has shape \[32, 32\]; it must be \[2, 32\]"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"temperature": warm}, ValueError, r"temperature\.columns is 64"),
        ({"temperature": 0.5}, TypeError, "temperature is a float"),
        ({"out": x}, ValueError, "out is x"),
        ({"out": weight[0].expand(2, 32)}, ValueError, "must not share memory"),
        ({"out_dtype": torch.int8}, ValueError, r"out_dtype is torch\.int8"),
        ({"pdl": "on"}, ValueError, "pdl is 'on'"),
    ]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            sb.linear(**{"x": x, "weight": weight, **change})
