import math

import pytest
import torch

import samebits as sb
from tests.oracle import attention as oracle
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import attend, random_sequence


def constant(values, lses, device, rows=(1, 1)):
    outs = [torch.full((*rows, 16), float(value), device=device) for value in values]
    return outs, [torch.full(rows, float(lse), device=device) for lse in lses]


@pytest.mark.parametrize("base", [math.e, 2])
def test_lses_go_in_and_out_in_log_base(device, base):
    out, lse = sb.merge_states(*constant([0, 1], [0, math.log(3, base)], device), log_base=base)
    assert_near(out, [[[0.75] * 16]], 1e-6)
    assert_near(lse, [[math.log(4, base)]], 1e-6)


def test_an_empty_state_counts_for_nothing(device):
    out, lse = sb.merge_states(*constant([0, 0], [-math.inf] * 2, device))
    assert not out.any() and lse.item() == -math.inf
    outs, lses = constant([math.nan, 5], [-math.inf, 0.3], device)
    for order in (1, -1):
        out, lse = sb.merge_states(outs[::order], lses[::order])
        assert_same_bits(out, outs[1])
        assert_same_bits(lse, lses[1])


@pytest.mark.large
def test_more_rows_than_a_grid_axis(device):
    out, _ = sb.merge_states(*constant([1, 3], [0, 0], device, (2048, 32)))
    assert (out == 2).all()


def test_no_rows(device):
    out, lse = sb.merge_states(*constant([1, 3], [0, 0], device, (0, 4)))
    assert (out.shape, lse.shape) == ((0, 4, 16), (0, 4))


@pytest.mark.parametrize("count", [1, 3, 11])
def test_lists_stacks_and_views_agree_with_float64(device, count):
    outs = torch.randn(count, 2, 3, 5, 80, device=device).bfloat16()
    lses = torch.randn(count, 2, 3, 5, device=device) * 30
    out, lse = sb.merge_states(outs, lses, out_dtype=torch.float32)
    exact_out, exact_lse = oracle.merge_states(outs, lses)
    assert_near(out, exact_out, 1e-5)
    assert_near(lse, exact_lse, 1e-6)

    mixed = [x.float() if i % 2 else x for i, x in enumerate(outs)]
    listed = sb.merge_states(mixed, list(lses[..., None]), out=torch.empty_like(out))
    assert_same_bits(listed[0], out)
    assert_same_bits(listed[1], lse[..., None])
    uneven = sb.merge_states(outs[:, :, 1:], lses[:, :, 1:], out_dtype=torch.float32)
    assert_same_bits(uneven[0], out[:, 1:])
    assert_same_bits(sb.merge_states(outs, lses, out=outs[0])[0], out.bfloat16())


@pytest.mark.large
def test_a_row_keeps_its_bits_in_any_batch(device):
    outs, lses = torch.randn(2, 300, 32, 128, device=device).half(), torch.randn(2, 300, 32, device=device)
    want = sb.merge_states(outs, lses, out_dtype=torch.float32)
    for rows in (slice(0, 1), slice(5, 22), slice(299, 300)):
        for got, whole in zip(
            sb.merge_states(outs[:, rows], lses[:, rows], out_dtype=torch.float32), want, strict=True
        ):
            assert_same_bits(got, whole[rows])


def test_two_halves_of_the_keys_merge_to_the_whole(device):
    s = random_sequence(100, device)
    s.q[:] = s.q[0].clone()
    halves = [attend([s.pick(keys)]) for keys in (slice(30), slice(30, 100))]
    for got, want in zip(sb.merge_states(*zip(*halves, strict=True)), attend([s]), strict=True):
        assert_near(got, want, 5e-3)


def test_errors_name_the_argument(device):
    outs, lses = constant([0, 1], [0, 0], device, (3, 2))
    cases = [
        ({"lses": lses[:1]}, ValueError, "outs has 2 states and lses 1"),
        ({"outs": [], "lses": []}, ValueError, "at least 1"),
        ({"outs": [outs[0], outs[1][:2]]}, ValueError, r"outs\[1\] has shape \[2, 2, 16\]"),
        ({"lses": [lses[0], lses[1].T]}, ValueError, r"lses\[1\] has shape \[2, 3\]; it must be \[3, 2\]"),
        ({"outs": [outs[0].int(), outs[1]]}, TypeError, r"outs\[0\] has dtype"),
        ({"log_base": 1}, ValueError, "log_base is 1"),
    ]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            sb.merge_states(**{"outs": outs, "lses": lses, **change})
