"""Every kind of schedule that the tuner may pick, whether or not the table picks it today."""

import contextlib
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.ops.linear import choice as linear_choice
from samebits.ops.linear import persistent_rule, tiled_rule
from samebits.ops.linear import rule as linear_rule
from samebits.ops.linear.persistent_rule import ManyRows
from samebits.ops.linear.rule import Problem, Tiling
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.backends import forget_plans
from tests.support.weights import dequantized, random_weight, transposed_storage

TILINGS = [
    Tiling("stacked", 64, 16, 256, 4, 3, 16),
    Tiling("spread", 64, 32, 256, 4, 4, 32),
    Tiling("serial", 64, 32, 512, 4, 3, 32),
    Tiling("spread", 128, 64, 128, 4, 3, 16, True),
    Tiling("serial", 128, 128, 128, 8, 3, 0, True),
    Tiling("spread", 64, 128, 256, 4, 4, 32, True),
    Tiling("spread", 128, 128, 128, 4, 3, 0, True),
]


@contextlib.contextmanager
def tiled(tiling):
    forget_plans()
    with (
        mock.patch.object(linear_choice, "choose", lambda p, target: linear_rule.fit(tiling, p, target)),
        mock.patch.object(persistent_rule, "for_plain", return_value=None),
        # A tiled weight is unpacked for these kernels.
        mock.patch.object(tiled_rule, "choose", return_value=None),
    ):
        yield
    forget_plans()


@pytest.mark.parametrize(
    ("form", "x_scale", "transposed", "gated"),
    [
        ("plain", None, False, True),
        ("plain", None, True, False),
        ("fp8-row", "token", False, True),
        ("fp8-row", "token", True, True),
        ("fp8-row", None, True, False),
        ("fp8-block", "group", False, True),
        ("fp8-block", "group", False, False),
        pytest.param("nvfp4", None, False, False, marks=pytest.mark.large),
    ],
)
def test_tilings_agree(device, on_kernels, form, x_scale, transposed, gated):
    if not on_kernels:
        pytest.skip("the CPU back end has one schedule")
    n, k = 384, 736
    x, bias = torch.randn(140, k, device=device).bfloat16(), torch.randn(n, device=device)
    weight, real = random_weight(form, n, k, device)
    weight = transposed_storage(weight) if transposed else weight
    want = (dequantized(*sb.quantize(x, x_scale)) if x_scale else x.double()) @ real.T + bias
    want = torch.nn.functional.silu(want[:, : n // 2]) * want[:, n // 2 :] if gated else want
    options = {"x_scale": x_scale, "activation": "swiglu" if gated else None, "out_dtype": torch.float32}
    usual = sb.linear(x, weight, bias, **options)
    for tiling in TILINGS:
        rows = max(tiling.tokens + 12, 40)
        with tiled(tiling):
            got = sb.linear(x[:rows], weight, bias, **options)
        assert_near(got, want[:rows], 1e-3)
        assert_same_bits(got, usual[:rows], str(tiling))


@pytest.mark.parametrize("split", ["serial", "spread"])
def test_a_row_that_two_tiles_overlap_gets_its_residual_once(device, split):
    x, residual = torch.randn(70, 512, device=device).bfloat16(), torch.randn(70, 64, device=device)
    weight, real = random_weight("plain", 64, 512, device)
    want = x.double() @ real.T + residual
    with tiled(Tiling(split, 64, 64, 128, 4, 3, 0, True)):
        assert_near(sb.linear(x, weight, residual=residual, out=residual), want, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("form", "x_scale"), [("plain", None), ("fp8-row", "token")])
@pytest.mark.parametrize("n", [4496, 12816], ids=["four segments", "one segment"])
def test_the_persistent_kernel_has_the_bits_of_the_few_row_kernel(n, form, x_scale, gated):
    """No tile divides the rows, the columns or K, and each block takes several tiles."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the persistent kernel needs Hopper")
    rows, k = 900, 1104
    x, (weight, _) = torch.randn(rows, k, device="cuda").bfloat16(), random_weight(form, n, k, "cuda")
    bias, residual = torch.randn(n, device="cuda"), torch.randn(rows, n // 2 if gated else n, device="cuda")
    options = {"x_scale": x_scale, "activation": "swiglu" if gated else None, "out_dtype": torch.float32}
    pieces = zip(x.split(30), residual.split(30), strict=True)
    want = torch.cat([sb.linear(part, weight, bias, residual=own, **options) for part, own in pieces])
    whole = (ManyRows(2, 128, 4, False, 4), ManyRows(3, 128, 2), ManyRows(2, 256, 3))
    # With fewer rows than a tile has, the loading warps gather them.
    gathered = ((ManyRows(3, 64, 5), 50), (ManyRows(2, 128, 4), 100))
    for schedule, count in (*((schedule, rows) for schedule in whole), *gathered):
        if persistent_rule.fits_registers(Problem(rows, n, k, x_scaling=x_scale and "row"), schedule):
            forget_plans()
            with mock.patch.object(persistent_rule, "for_plain", return_value=schedule):
                got = residual[:count].clone()
                sb.linear(x[:count], weight, bias, residual=got, out=got, **options)
            assert_same_bits(got, want[:count], str(schedule))
    forget_plans()
