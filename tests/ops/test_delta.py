"""`delta_rule` against float64, and with the same bits however a sequence is cut or batched."""

from dataclasses import replace
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.delta_args import Heads
from samebits.ops.delta import rule as schedules
from tests.support.asserts import assert_as_accurate, assert_same_bits
from tests.support.backends import forget_plans
from tests.support.caches import ints
from tests.support.deltas import QWEN, SMALL, random_deltas

NAN = float("nan")


def assert_same_state(got, got_slot, want, want_slot=0):
    for ours, theirs in zip(got, want, strict=True):
        assert_same_bits(ours[got_slot], theirs[want_slot])


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (QWEN, torch.bfloat16),
        (Heads(2, 6, 16, 64, 2), torch.float16),
        (Heads(1, 1, 64, 16, 6), torch.bfloat16),
    ],
)
def test_output_and_state_match_float64(device, heads, dtype):
    case = random_deltas(19, device, heads, dtype)
    state, (want, matrix) = case.new_state(1), case.in_torch()
    torch.testing.assert_close(case(state=state).double(), want, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(state.matrices[0].double(), matrix, rtol=1e-4, atol=1e-5)
    assert_as_accurate(case(out_dtype=None), case.in_torch(dtype=dtype)[0], want)


@pytest.mark.parametrize("heads", [SMALL, pytest.param(QWEN, marks=pytest.mark.large)])
def test_prefill_chains_and_decode_have_the_same_bits(device, heads):
    counts = [1, 2, 17, 1, 9, 3, 1]
    case = random_deltas(sum(counts), device, heads)
    whole, cut = case.new_state(1), case.new_state(1)
    want = case(state=whole)
    assert_same_bits(case(), want)
    for first, end in pairwise([0, *accumulate(counts)]):
        options = {"q_starts": None} if end - first == 1 else {"max_q_len": end - first}
        assert_same_bits(case(slice(first, end), cut, **options), want[first:end])
    assert_same_state(cut, 0, whole)


@pytest.mark.large
def test_a_long_sequence_stays_accurate_and_keeps_its_bits(device):
    case = random_deltas(1500, device, QWEN)
    want, state = case(), case.new_state(1)
    torch.testing.assert_close(want.double(), case.in_torch()[0], rtol=1e-3, atol=1e-3)
    assert_same_bits(
        torch.cat([case(slice(t, t + 15), state, max_q_len=15) for t in range(0, 1500, 15)]), want
    )


@pytest.mark.parametrize("max_q_len", [None, 4])
def test_a_packed_batch_keeps_sequences_and_slots_apart(device, max_q_len):
    """A `max_q_len` that is too small is only slow."""
    counts, targets = [3, 0, 18, 2, 1], [4, 0, 2, -1, 5]
    case = random_deltas(sum(counts), device)
    case.projected[21:23] = NAN
    state = case.new_state(6, NAN)
    got = case(state=state, counts=counts, sources=[-1] * 5, targets=targets, max_q_len=max_q_len)
    for rows, slot in ((slice(0, 3), 4), (slice(3, 21), 2), (slice(23, 24), 5)):
        alone = case.new_state(1)
        assert_same_bits(got[rows], case(rows, alone))
        assert_same_state(state, slot, alone)
    assert_same_state(state, 0, case.new_state(1))
    assert all(x[[1, 3]].isnan().all() for x in state)


@pytest.mark.parametrize("max_q_len", [None, 8])
def test_sequences_fork_from_one_slot_and_leave_snapshots(device, max_q_len):
    case = random_deltas(10, device)
    state, want = case.new_state(5), case()
    case(slice(5), state)
    rows = torch.tensor([5, 6, 7, 8, 9, 5, 6], device=device)
    snapshots = ints([2, 0], device), ints([3, 4], device)
    got = case(rows, state, [5, 2], sources=[0, 0], targets=[1, 2], snapshots=snapshots, max_q_len=max_q_len)
    assert_same_bits(got, want[rows])
    for slot, length in enumerate([5, 10, 7, 7, 5]):
        case(slice(length), alone := case.new_state(1))
        assert_same_state(state, slot, alone)


def test_drafts_leave_the_state_alone_until_some_are_accepted(device):
    case = random_deltas(9, device)
    state, want, (qkv, _, b, a) = case.new_state(1), case(), case.inputs(slice(4, 9))
    case(slice(4), state)
    assert_same_bits(case(slice(4, 9), state, targets=[-1], max_q_len=5), want[4:])
    chain = {"q_starts": ints([0, 5], device), "max_q_len": 5, "targets": ints([-1], device)}
    accepted = ints([2], device), ints([0], device)
    assert sb.delta_rule(qkv, None, b, a, case.rule, state, **chain, snapshots=accepted) is None
    assert_same_bits(case(slice(6, 9), state), want[6:])


@pytest.mark.parametrize(
    "changes", [{"columns": 16, "in_flight": 2, "tile": 4}, {"in_flight": 1, "warps": 2}]
)
def test_no_schedule_changes_a_bit(device, changes):
    case = random_deltas(11, device)
    want, other = case(), schedules.choose(SMALL, None)._replace(**changes)
    forget_plans()
    with mock.patch.object(schedules, "choose", return_value=other):
        got = case()
    forget_plans()
    assert_same_bits(got, want)


def test_strides_do_not_show(device):
    case = random_deltas(5, device)
    conv = case.rule.conv.T.contiguous().T
    strided = case._replace(projected=case.projected.T.contiguous().T, rule=replace(case.rule, conv=conv))
    state, want = sb.DeltaState(*(x[::2] for x in case.new_state(4))), case.new_state(2)
    assert_same_bits(strided(state=state, counts=[2, 3]), case(state=want, counts=[2, 3]))
    assert_same_state(state, 1, want, 1)


def test_no_tokens(device):
    case = random_deltas(0, device)
    assert case(q_starts=None).shape == case().shape == (0, 64)


def test_a_slot_that_does_not_exist_is_neither_read_nor_written(device, on_kernels):
    case = random_deltas(2, device)
    guarded = case.new_state(3, 7)
    call = {"state": sb.DeltaState(*(x[1:2] for x in guarded)), "counts": [1, 1], "sources": [1, -2]}
    if on_kernels:
        assert case(**call).isnan().all()
    else:
        with pytest.raises(ValueError, match="sources holds 1; it must be from -1 to 0"):
            case(**call)
    assert all((x == 7).all() for x in guarded)


@pytest.mark.large
def test_bad_arguments_are_named():
    case = random_deltas(4, "cpu")
    state, rule = case.new_state(2), case.rule
    faults = {
        "sources is given, which needs a state": {"sources": [0]},
        "state has 2 slots for 4 sequences": {"state": state, "q_starts": None},
        r"targets has shape \[2\]; it must be \[1\]": {"state": state, "targets": [0, 1]},
        r"snapshots\[1\] is None": {"state": state, "snapshots": (ints([1], "cpu"), None)},
        "state.history has dtype torch.float16": {"state": rule.new_state(1, torch.float16)},
        "each slot must be contiguous": {"state": state._replace(matrices=state.matrices.mT)},
        "q_starts must rise from 0 to 4": {"q_starts": [0, 3]},
        "max_q_len is -1": {"max_q_len": -1},
    }
    for message, options in faults.items():
        with pytest.raises((TypeError, ValueError), match=message):
            case(**options)
    for message, changes in {
        "it must divide the 2 value heads": {"key_heads": 3},
        r"conv has shape \[128, 1\]": {"conv": rule.conv[:, :1]},
        r"rule.dt_bias has shape \[1\]": {"dt_bias": rule.dt_bias[:1]},
    }.items():
        with pytest.raises(ValueError, match=message):
            case._replace(rule=replace(rule, **changes))()


@pytest.mark.large
def test_gradients_match_float64(device):
    counts = [70, 0, 1, 130, 64]
    case = random_deltas(sum(counts), device, Heads(2, 4, 32, 16, 4))
    leaves = [x.requires_grad_() for x in (case.projected, *case.weights)]
    with torch.no_grad():
        plain = case(counts=counts)
    out, d_out = case(counts=counts), torch.randn_like(plain)
    assert_same_bits(out.detach(), plain)
    spans = [slice(*span) for span in pairwise([0, *accumulate(counts)]) if span[0] < span[1]]
    want = torch.autograd.grad(torch.cat([case.in_torch(rows)[0] for rows in spans]), leaves, d_out.double())
    for ours, theirs in zip(torch.autograd.grad(out, leaves, d_out), want, strict=True):
        assert (ours.double() - theirs.double()).norm() <= 1e-3 * theirs.double().norm()


def test_a_call_with_a_state_has_no_gradient():
    case = random_deltas(3, "cpu")
    case.projected.requires_grad_()
    with pytest.raises(NotImplementedError, match=r"samebits\.delta_rule has no backward pass"):
        case(state=case.new_state(1)).sum().backward()
