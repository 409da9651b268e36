"""Hopper's specialised attention kernel gives the bits of the plain one, for good values and bad."""

import contextlib
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.ops import launch
from samebits.ops.attention import specialized_rule
from tests.support.asserts import assert_same_bits
from tests.support.backends import routed_to
from tests.support.scenes import TALL, Scene
from tests.support.weights import FP8

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def planned_by(choose, sms):
    target = launch.target_of(torch.device("cuda", torch.cuda.current_device()))
    if target.arch != 90:
        pytest.skip("needs Hopper")
    with routed_to(target._replace(sms=sms)), mock.patch.object(specialized_rule, "choose", choose):
        yield


def by_both_kernels(call, sms, **options):
    real, chosen = specialized_rule.choose, []

    def note(*problem):
        chosen.append(real(*problem))
        return chosen[-1]

    results = []
    for choose in (note, lambda *problem: None):
        with planned_by(choose, sms):
            results.append(sb.attention(**call, out_dtype=torch.float32, return_lse=True, **options))
    assert chosen[-1]
    return results


@pytest.mark.parametrize("name", TALL)
def test_the_kernels_agree(name):
    features, sms = TALL[name]
    call = Scene(features, [2300, 130, 61] if sms == 2 else [2300], "cuda").arguments()
    for got, want in zip(*by_both_kernels(call, sms), strict=True):
        assert got.isfinite().all()
        assert_same_bits(got, want)


@pytest.mark.parametrize("name", ["prefill", "fp8 window", "256", "mla"])
@pytest.mark.parametrize("bad", ["page", "length", "nothing cached"])
def test_a_bad_value_spoils_the_same_rows(name, bad):
    features, sms = TALL[name]
    call = Scene(features, [2300, 130, 61] if sms == 2 else [2300], "cuda").arguments()
    if bad == "page":
        call["page_table"][1, 2100 // features.page_size] = 1 << 20
    else:
        call["seq_lens"][1] = 1 << 20 if bad == "length" else 0
    (got, _), (want, _) = by_both_kernels(call, sms)
    start, end = call["q_starts"][1:3].tolist()
    assert got[start:end].isnan().all() if bad != "nothing cached" else not got[start:end].any()
    for rows in (slice(start), slice(end, None)):
        assert got[rows].isfinite().all()
        assert_same_bits(got[rows], want[rows])


def test_a_long_prompt_reads_the_keys_that_its_own_call_appends():
    """Its blocks run head by head, and an early launch may start while the keys are still being stored."""
    q, k, v = torch.randn(8200, 12, 128, device="cuda").bfloat16().split([8, 2, 2], 1)
    lengths, starts = torch.tensor([8200, 0, 8200], device="cuda").split([1, 2])
    results = []
    for choose in (specialized_rule.choose, lambda *problem: None):
        caches = q.new_full((2, 1, 8200, 2, 128), torch.nan)
        with planned_by(choose, 132):
            results.append(sb.attention(q, *caches, lengths, q_starts=starts, new_kv=(k, v), pdl="early"))
    assert results[0].isfinite().all()
    assert_same_bits(*results)


@pytest.mark.parametrize("d", [64, 256])
def test_8_bit_queries_and_outputs_without_a_causal_mask(d):
    q, k, v = torch.randn(300, 6, d, device="cuda").bfloat16().split([4, 1, 1], 1)
    lengths, starts = torch.tensor([300, 0, 300], device="cuda").split([1, 2])
    scales = {"q_scale": torch.rand(300, 4, device="cuda") + 0.5, "out_scale": 0.01}
    results = []
    for choose in (specialized_rule.choose, lambda *problem: None):
        out = torch.zeros(300, 4, d, 2, device="cuda", dtype=torch.int8)[..., 0]
        with planned_by(choose, 132):
            results.append(
                sb.attention(
                    q.to(FP8), k[None], v[None], lengths, q_starts=starts, causal=False, out=out, **scales
                )
            )
    assert results[0].any()
    assert_same_bits(*results)
