from dataclasses import replace
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.cpu import experts as cpu_experts
from samebits.formats import join, parts_of
from samebits.ops.experts import rule as experts_rule
from samebits.ops.experts.rule import TILINGS, Schedule
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.backends import forget_plans
from tests.support.mixtures import random_mixture
from tests.support.weights import FORMATS, FP8, TILED, random_experts, transposed_storage

# One token, a few, and enough for the table.
LOOKUPS = [1, 3, 19]


def check_accuracy(m, **options):
    got = m(out_dtype=None, **options)
    assert got.dtype == m.x.dtype
    assert_as_accurate(got, m.in_torch(m.x.dtype, **options), m.in_torch(torch.float64, **options))


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_is_as_accurate_as_torch(device, form):
    check_accuracy(random_mixture(form, 19, device))


@pytest.mark.parametrize(
    "form", ["plain", "mxfp4", *(pytest.param(f, marks=pytest.mark.large) for f in ("nvfp4", "int4"))]
)
def test_fp16_is_as_accurate_as_torch(device, form):
    check_accuracy(random_mixture(form, 3, device, dtype=torch.float16))


@pytest.mark.parametrize(("tokens", "weigh"), [(1, "output"), (3, "input"), (19, "input")])
def test_shared_experts_biases_and_residual(device, tokens, weigh):
    m = random_mixture("plain", tokens, device, k=1, shared=2)
    first, second, residual = (
        torch.randn(shape, device=device).bfloat16() for shape in ((5, 192), (5, 72), (tokens, 72))
    )
    options = {"gate_up_bias": first, "down_bias": second, "shared": 2, "weigh": weigh, "residual": residual}
    check_accuracy(m, **options)
    want = m(out_dtype=None, **options)
    assert m(out=residual, out_dtype=None, **options) is residual
    assert_same_bits(residual, want)


def test_with_no_rounding_between_projections_the_cpu_is_near_the_oracle():
    m = random_mixture("mxfp4", 7, "cpu", shared=1)
    gate_up, down = (cpu_experts.Projection(parts_of(w)) for w in (m.gate_up, m.down))
    got = cpu_experts.experts(m.x.float(), gate_up, down, m.weights, m.ids, shared=1)
    assert_near(got, m.in_torch(torch.float64, shared=1), 1e-6)


@pytest.mark.parametrize(
    ("form", "x_scale", "activation"),
    [
        ("fp8-row", "token", "geglu_tanh"),
        ("fp8-block", "group", "swiglu"),
        ("mxfp4", None, "swiglu_oss"),
        *(
            pytest.param(form, None, "swiglu", marks=pytest.mark.large)
            for form in ("nvfp4", "int4", "packed")
        ),
    ],
)
def test_an_expert_is_two_linears(device, form, x_scale, activation):
    """Bit for bit, at a K so short that `linear` does not cut it up either."""
    m = random_mixture(form, 3, device, k=1)
    m.weights.fill_(1)
    m.ids.fill_(3)
    gate_up, down = (join(parts_of(w).expert(3)) for w in (m.gate_up, m.down))
    hidden = sb.linear(m.x, gate_up, x_scale=x_scale, activation=activation)
    want = sb.linear(hidden, down, x_scale=x_scale, out_dtype=torch.float32)
    assert_same_bits(m(x_scale=x_scale, activation=activation), want)


@pytest.mark.parametrize("by_value", [True, False])
def test_one_scale_for_all_experts(device, by_value):
    m = random_mixture("fp8-tensor", 1, device)

    def scaled(scale):
        return replace(
            m, gate_up=sb.Fp8Weight(m.gate_up.data, scale), down=sb.Fp8Weight(m.down.data, scale)
        )()

    each = torch.full((5, 1, 1), 2.0**-10, device=device)
    assert_same_bits(scaled(2.0**-10 if by_value else each[:1].clone()), scaled(each))


@pytest.mark.parametrize("tokens", LOOKUPS)
def test_outputs_are_added_in_slot_order(device, tokens):
    """Slots that repeat an expert each count, and 1 + 2^30 - 2^30 is 0 where 2^30 - 2^30 + 1 is 1."""
    m = random_mixture("plain", tokens, device, k=3, sizes=(16, 8, 8))
    m.down.zero_()
    m.ids[:] = m.ids.new_tensor([4, 1, 4])
    ones = torch.ones(5, 8, device=device)
    for weights, total in (([1, 2**30, -(2**30)], 0), ([2**30, -(2**30), 1], 1)):
        m.weights[:] = m.weights.new_tensor(weights)
        assert (m(down_bias=ones) == total).all()


@pytest.mark.parametrize(("tokens", "wrong"), [(1, 5), (3, -1), (3, 2**31 - 1), (19, -7), (19, 5)])
def test_an_id_out_of_range_spoils_only_its_own_row(device, on_kernels, tokens, wrong):
    m = random_mixture("plain", tokens, device)
    if not on_kernels:
        m.ids[0, 1] = wrong
        with pytest.raises(ValueError, match=f"ids holds {wrong}; it must be from 0 to 4"):
            m()
        return
    m.ids[2:] = m.ids[0]
    want = m()
    m.ids[0, 1] = wrong
    got = m()
    assert got[0].isnan().all()
    assert_same_bits(got[1:], want[1:])
    m.ids.fill_(wrong)
    assert m().isnan().all()


def test_ids_may_not_name_a_shared_expert_or_wrap_round(device, on_kernels):
    m = random_mixture("plain", 2, device, shared=1, sizes=(16, 8, 8))
    m.ids = torch.tensor([[0, 4], [1 << 32, 1]], device=device)
    if on_kernels:
        assert m(shared=1).isnan().all()
    else:
        with pytest.raises(ValueError, match="ids holds 4; it must be from 0 to 3"):
            m(shared=1)


@pytest.mark.parametrize(("form", "x_scale"), [("plain", None), ("fp8-row", "token")])
def test_strides_change_no_bit(device, form, x_scale):
    m = random_mixture(form, 3, device, sizes=(160, 96, 80))
    want = m(x_scale=x_scale)

    def spaced(t):
        return torch.stack([torch.full_like(t, -1), t], -1)[..., 1]

    m = replace(m, x=spaced(m.x), weights=spaced(m.weights), ids=m.ids.T.contiguous().T)
    m = replace(m, gate_up=transposed_storage(m.gate_up), down=transposed_storage(m.down))
    guarded = torch.full((5, 82), 7.0, device=device)
    assert_same_bits(m(x_scale=x_scale, out=guarded[1:4, 1:81]), want)
    guarded[1:4, 1:81] = 7
    assert (guarded == 7).all()


@pytest.mark.parametrize(("form", "x_scale"), [("plain", None), ("fp8-block", "group")])
def test_schedules_agree(device, on_kernels, form, x_scale):
    if not on_kernels:
        pytest.skip("the CPU back end has one schedule")
    m = random_mixture(form, 19, device, sizes=(160, 32, 40), block=(32, 128))
    # Expert 0 overflows a job, expert 2 is idle, and some tokens name an expert twice.
    m.ids[:, 0] = 0
    m.ids[m.ids == 2] = 4
    m.ids[3::7, 1] = 0
    usual = m(x_scale=x_scale)
    for lookup, pairs in (("own", 16), ("scan", 16), ("table", 16), ("table", 64)):
        forget_plans()
        with mock.patch.object(experts_rule, "choose", return_value=Schedule(lookup, *TILINGS[pairs])):
            got = m(x_scale=x_scale)
        forget_plans()
        assert_same_bits(got, usual, f"{lookup} of {pairs}")


def test_more_pairs_than_the_grouping_takes_at_once(device):
    m = random_mixture("plain", 1400, device, count=3, k=3, sizes=(16, 8, 8))
    assert_near(m(), m.in_torch(torch.float64), 2**-7)


def test_no_tokens(device):
    assert random_mixture("plain", 0, device)().shape == (0, 72)


@pytest.mark.gpu
def test_experts_past_32_bit_offsets():
    m = random_mixture("plain", 1, "cuda", count=3, k=3)
    want = m()
    far = torch.empty(3, (1 << 30) + 16, dtype=torch.bfloat16, device="cuda")[:, : m.gate_up[0].numel()]
    m.gate_up = far.view(m.gate_up.shape).copy_(m.gate_up)
    assert_same_bits(m(), want)


def _halves(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.zeros(2, 32)}, TypeError, "x has dtype torch.float32"),
        ({"x": _halves(1, 2, 32)}, ValueError, r"x has shape \[1, 2, 32\]; it must be \[T, K\]"),
        ({"gate_up": _halves(64, 32)}, ValueError, r"gate_up has shape \[64, 32\]; it must be \[E, 2I, 32\]"),
        ({"gate_up": _halves(4, 63, 32)}, ValueError, "gate_up has 63 rows an expert"),
        ({"gate_up": _halves(4, 0, 32)}, ValueError, "no size may be 0"),
        (
            {"gate_up": _halves(4, 64, 32).to(FP8)},
            TypeError,
            "gate_up is FP8, so it must be a samebits.Fp8Weight",
        ),
        ({"down": _halves(3, 8, 32)}, ValueError, r"down has shape \[3, 8, 32\]; it must be \[4, H, 32\]"),
        ({"down": random_experts("mxfp4", 4, 8, 64, "cpu")[0]}, ValueError, r"down has shape \[4, 8, 64\]"),
        ({"down_bias": torch.zeros(8)}, ValueError, r"down_bias has shape \[8\]; it must be \[4, 8\]"),
        ({"ids": torch.zeros(2, 2)}, TypeError, "ids has dtype torch.float32"),
        ({"ids": torch.zeros(2, 0, dtype=torch.int32)}, ValueError, "k at least 1"),
        ({"weights": torch.zeros(2, 3)}, ValueError, r"weights has shape \[2, 3\]; it must be \[2, 2\]"),
        ({"weights": torch.zeros(2, 2, device="meta")}, ValueError, "weights is on meta"),
        ({"residual": torch.zeros(2, 32)}, ValueError, r"residual has shape \[2, 32\]; it must be \[2, 8\]"),
        ({"shared": 4}, ValueError, "shared is 4; it must be an integer from 0 to 3"),
        ({"weigh": "both"}, ValueError, "weigh is 'both'"),
        ({"activation": None}, ValueError, "activation is None"),
        ({"x_scale": "token"}, TypeError, "must each be a samebits.Fp8Weight"),
        ({"x_scale": 0.5}, TypeError, "x_scale is a float"),
        ({"out_dtype": FP8}, ValueError, "out_dtype is"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    args = {"x": _halves(2, 32), "gate_up": _halves(4, 64, 32), "down": _halves(4, 8, 32)}
    args |= {"weights": torch.ones(2, 2), "ids": torch.zeros(2, 2, dtype=torch.int32)}
    with pytest.raises(error, match=message):
        sb.experts(**args | changes)


@pytest.mark.parametrize("form", ["fp8-row", *TILED])
def test_linear_refuses_experts(form):
    with pytest.raises(ValueError, match="weight holds 4 experts"):
        sb.linear(_halves(1, 32), random_experts(form, 4, 16, 32, "cpu")[0])
