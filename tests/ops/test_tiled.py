"""Packed BF16 and the 4-bit formats: their values, and that every kernel multiplies by just those."""

import contextlib
from itertools import product
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits import formats
from samebits.formats.int4 import Int4Loader
from samebits.formats.packed import PackedLoader
from samebits.ops.launch import Target
from samebits.ops.linear import tiled_rule
from samebits.ops.linear.persistent_rule import ManyRows, many_rows
from samebits.ops.linear.rule import Problem
from samebits.ops.linear.tiled_rule import FewRows
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.backends import forget_plans
from tests.support.offline import SHARED_BYTES
from tests.support.weights import FP8, TILED, any_bits, random_experts, random_norm, random_weight, wild

F32 = torch.float32
TYPED = [(form, torch.bfloat16) for form in TILED] + [
    (form, torch.float16) for form in TILED if form != "packed"
]


@pytest.mark.parametrize("shape", [(1, 1), (3, 129), (256, 256), (17, 4300), (3, 9, 200)])
def test_any_bits_survive_packing(device, shape):
    count = torch.Size(shape).numel()
    every = any_bits(shape, device)
    ordinary = wild(count // shape[-1], shape[-1], device).view(shape)
    for weight in (every, every.sort(-1).values, ordinary, ordinary * 0, ordinary.mT.contiguous().mT):
        with mock.patch.object(formats.tiled, "CHUNK", 3000):
            packed = sb.pack(weight)
        assert packed.shape == shape
        assert_same_bits(packed.unpack(), weight)


def test_a_packed_weight_takes_three_quarters_of_the_bytes_despite_outliers():
    weight = torch.randn(256, 4096).bfloat16()
    weight[:, 77] *= 1000
    assert formats.stored_bytes(sb.pack(weight)) < 0.77 * weight.nbytes


@pytest.mark.parametrize("rows", [1, 9, 40, 200])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (50, 72), (48, 2200), (272, 640)])
def test_packing_changes_no_bit_of_linear(device, n, k, rows):
    x, weight = torch.randn(rows, k, device=device).bfloat16(), wild(n, k, device)
    bias, residual = torch.randn(n, device=device), torch.randn(rows, n, device=device).bfloat16()
    positions = torch.arange(rows, device=device) * 5000
    fusions = [
        {"out_dtype": F32},
        {"bias": bias, "residual": residual, "temperature": sb.Temperature(positions, n // 2)},
        {"norm": random_norm(k, device), "out_scale": 2.0},
        {"bias": bias, "activation": "swiglu"} if n % 2 == 0 else {},
    ]
    for options in fusions:
        assert_same_bits(
            sb.linear(x, sb.pack(weight), **options), sb.linear(x, weight, **options), str([*options])
        )


@pytest.mark.parametrize(("form", "dtype"), TYPED)
def test_the_kernels_read_the_values_that_were_given(device, form, dtype):
    """Times the identity, each sum is one weight. The first x is unaligned, so the weight is unpacked."""
    weight, real = random_weight(form, 42, 160, device, dtype)
    assert_same_bits(formats.dequantize(weight) + 0.0, real.float() + 0.0)
    identity = torch.eye(160, 161, device=device).to(dtype)[:, :160]
    for x in (identity, identity.contiguous(), identity[120:145].contiguous()):
        assert_near(sb.linear(x, weight, out_dtype=F32), x.double() @ real.T, 1e-7)


SCHEDULES = [
    FewRows(16, 1, 8, 1, 2),
    FewRows(32, 1, 16, 2, 3, 2, 1),
    FewRows(64, 2, 32, 1, 2, 1, 4),
    ManyRows(1, 64, 3),
    ManyRows(2, 64, 2, True),
    ManyRows(2, 128, 2),
    ManyRows(3, 128, 2, True),
    ManyRows(2, 256, 2, True),
    None,
]


@contextlib.contextmanager
def scheduled(schedule):
    forget_plans()
    with mock.patch.object(tiled_rule, "choose", return_value=schedule):
        yield
    forget_plans()


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", TILED)
def test_schedules_agree(form, gated):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the many-row kernel needs Hopper")
    n, k = 8592, 1440
    x, (weight, real) = torch.randn(150, k, device="cuda").bfloat16(), random_weight(form, n, k, "cuda")
    bias = torch.randn(n, device="cuda")
    want = x.double() @ real.T + bias
    want = torch.nn.functional.silu(want[:, : n // 2]) * want[:, n // 2 :] if gated else want
    options = {"activation": "swiglu" if gated else None, "out_dtype": F32}
    usual = sb.linear(x, weight, bias, **options)
    assert_near(usual, want, 1e-4)
    for schedule in SCHEDULES:
        with scheduled(schedule):
            for rows, pdl in ((150, "safe"), (37, "early")):
                assert_same_bits(
                    sb.linear(x[:rows], weight, bias, **options, pdl=pdl), usual[:rows], str(schedule)
                )


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", TILED)
def test_three_groups_agree_on_a_wide_weight(form, gated):
    """A 16-bit output leaves their ring more of the shared memory."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the many-row kernel needs Hopper")
    n, k = 19440, 800
    x, (weight, _) = torch.randn(600, k, device="cuda").bfloat16(), random_weight(form, n, k, "cuda")
    bias, activation = torch.randn(n, device="cuda"), "swiglu" if gated else None
    want = torch.cat([sb.linear(part, weight, bias, activation=activation) for part in x.split(30)])
    target = Target(90, 132, SHARED_BYTES[90])
    for block_m, rows in ((64, 50), (128, 100), (128, 600)):
        forget_plans()
        with mock.patch.object(
            tiled_rule, "choose", lambda p, _, m=block_m: many_rows(p, 3, m, False, target)
        ):
            assert_same_bits(sb.linear(x[:rows], weight, bias, activation=activation), want[:rows])
    forget_plans()


@pytest.mark.parametrize("tokens", [1, 5, 12, 40, pytest.param(700, marks=pytest.mark.large)])
@pytest.mark.parametrize("weigh", ["output", "input"])
def test_packing_changes_no_bit_of_experts(device, tokens, weigh):
    gate_up, down = wild(6 * 144, 200, device).view(6, 144, 200), wild(6 * 200, 72, device).view(6, 200, 72)
    x, (weights, ids) = (
        torch.randn(tokens, 200, device=device).bfloat16() / 50,
        torch.rand(tokens, 5, device=device).topk(2),
    )
    options = {"shared": 1, "weigh": weigh, "residual": x, "out_dtype": F32}
    options |= {
        "gate_up_bias": torch.randn(6, 144, device=device),
        "down_bias": torch.randn(6, 200, device=device),
    }
    want = sb.experts(x, gate_up, down, weights, ids, **options)
    assert_same_bits(sb.experts(x, sb.pack(gate_up), sb.pack(down), weights, ids, **options), want)


@pytest.mark.gpu
def test_a_block_goes_on_to_full_jobs_after_empty_ones():
    """There are several jobs for each SM, and every other expert has no tokens."""
    gate_up, down = (wild(40 * n, k, "cuda").view(40, n, k) for n, k in ((512, 384), (384, 256)))
    x, (weights, ids) = (
        torch.randn(3000, 384, device="cuda").bfloat16() / 50,
        torch.rand(3000, 20, device="cuda").topk(2),
    )
    want = sb.experts(x, gate_up, down, weights, 2 * ids + 1)
    assert_same_bits(sb.experts(x, sb.pack(gate_up), sb.pack(down), weights, 2 * ids + 1), want)


@pytest.mark.large
@pytest.mark.parametrize("form", ["int4", "nvfp4", "mxfp4"])
def test_four_bit_experts_are_right_for_any_number_of_tokens(device, form):
    (gate_up, first), (down, second) = (
        random_experts(form, 6, n, k, device) for n, k in ((192, 160), (160, 96))
    )
    x, (weights, ids) = (
        torch.randn(400, 160, device=device).bfloat16(),
        torch.rand(400, 6, device=device).topk(2),
    )
    gate, up = (first[ids] @ x.double()[:, None, :, None]).chunk(2, 2)
    hidden = (torch.nn.functional.silu(gate) * up).bfloat16().double()
    whole = sb.experts(x, gate_up, down, weights, ids, out_dtype=F32)
    assert_near(whole, ((second[ids] @ hidden)[..., 0] * weights[..., None]).sum(1), 5e-3)
    for count in (1, 5, 12, 30):
        assert_same_bits(
            sb.experts(x[:count], gate_up, down, weights[:count], ids[:count], out_dtype=F32), whole[:count]
        )


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_quantising_to_int4_errs_less_than_levels_that_span_the_whole_group(device, dtype, group_size):
    weight = torch.randn(20, 300, device=device).to(dtype)
    weight[3], weight[4], weight[5, 7] = 0, weight[4].abs(), torch.inf
    real = formats.dequantize(sb.Int4Weight.quantize(weight, group_size))
    assert not real[5, :group_size].isfinite().any() and not real[3].any()
    for got, want in zip(real[6:].split(group_size, 1), weight[6:].float().split(group_size, 1), strict=True):
        low, high = want.aminmax(dim=1, keepdim=True)
        step = ((high - low) / 15).to(dtype).float()
        zero = (-low / step).round()
        plain = ((want / step).round() + zero).clamp(0, 15).sub(zero).mul(step).to(dtype)
        ours, theirs = ((x - want).abs().pow(3).sum(1) for x in (got, plain))
        # The search does not count the last rounding to 16 bits.
        assert (ours <= 1.05 * theirs).all() and ours.sum() < theirs.sum()


def test_bad_weights_are_named():
    codes, scales = torch.zeros(4, 64, dtype=torch.uint8), torch.ones(4, 1).bfloat16()
    for make, message in (
        (lambda: sb.pack(scales.half()), "weight has dtype torch.float16"),
        (lambda: sb.pack(scales[:0]), "no size may be 0"),
        (lambda: sb.Int4Weight(codes + 16, scales), "codes holds 16"),
        (lambda: sb.Int4Weight(codes, scales, codes[:, :1] + 17), "zeros holds 17"),
        (lambda: sb.Int4Weight(codes, scales, group_size=32), r"scales has shape \[4, 1\].*must be \[4, 2\]"),
        (lambda: sb.Int4Weight(codes, scales, group_size=16), "group_size is 16"),
        (lambda: sb.Nvfp4Weight(codes, torch.ones(4, 8)), "scales has dtype"),
        (lambda: sb.Nvfp4Weight(codes, torch.full((4, 8), -1.0).to(FP8)), "negative number or NaN"),
        (lambda: sb.Nvfp4Weight(codes, torch.ones(4, 8).to(FP8), torch.ones(4)), r"scale has shape \[4\]"),
        (lambda: sb.linear(codes.half(), sb.Int4Weight(codes, scales)), "with this Int4Weight it must be"),
        (lambda: sb.linear(scales, sb.pack(codes.bfloat16())), r"weight has shape \[4, 64\]"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            make()


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_shape_gets_a_ring_that_fits_or_is_unpacked(arch):
    target = Target(arch, 132, SHARED_BYTES[arch])
    for loader, n, rows in product((PackedLoader(), Int4Loader()), (16, 512, 4096, 6144, 99999), (1, 16, 32)):
        problem = Problem(rows, n, 4096, loader)
        if schedule := tiled_rule.choose(problem, target):
            runs = schedule.unroll * schedule.stages * problem.segments
            stored = 16 if loader.has_table else 4
            assert runs * 128 * (schedule.block_n * stored // 8 + 2 * schedule.block_m) < target.shared_bytes
        assert schedule or arch != 90
