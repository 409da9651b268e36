"""What the CPU back end's bits rest on."""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samebits as sb
from samebits.cpu.fixed import LONGEST_SUM, row_sum
from samebits.ops.linear.op import ACTIVATIONS
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import attend, lay_out, random_sequence
from tests.support.weights import random_norm, random_weight, transposed_storage

pytestmark = pytest.mark.large

PRODUCTS = {"mm", "mv", "dot", "bmm", "addmm", "addmv", "addbmm", "baddbmm", "linear", "matmul"}


class NoBlas(TorchDispatchMode):
    """BLAS may pick its order by a call's shapes, strides, alignment and threads."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket.__name__.rstrip("_") not in PRODUCTS
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(params=[1, 3])
def _threads(request):
    with threads(request.param):
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (37, 33), (50, 1600), (1300, 1031)])
def test_linear_has_one_order_of_sums(n, k, dtype):
    x, (weight, _) = torch.randn(103, k + 1).to(dtype)[:, 1:], random_weight("plain", n, k, "cpu", dtype)
    linear = functools.partial(sb.linear, out_dtype=torch.float32)
    with NoBlas():
        whole = linear(x, weight)
        for rows in range(1, 8):
            assert_same_bits(linear(x[-rows:].contiguous(), weight), whole[-rows:])
        assert_same_bits(linear(x, weight[n // 2 :]), whole[:, n // 2 :])
        assert_same_bits(linear(x, torch.nn.functional.pad(weight, (1, 2))[:, 1:-2]), whole)
        assert_same_bits(linear(x.T.contiguous().T, transposed_storage(weight)), whole)


@pytest.mark.parametrize(("heads", "d"), [((9, 3), 64), ((7, 1), 48)])
def test_attention_has_one_order_of_sums(heads, d):
    sequences = [random_sequence(length, "cpu", heads, d) for length in (1, 70, 75, 300)]
    with NoBlas():
        alone = [torch.cat(parts) for parts in zip(*(attend([s]) for s in sequences), strict=True)]
        for page_size in (48, None):
            together = attend(sequences, [1, 3, 3, 200], lay_out(sequences, page_size, head_major=True))
            for got, want in zip(together, alone, strict=True):
                assert_same_bits(got[[0, 3, 6, 206]], want)


def test_the_number_of_threads_changes_no_bit():
    x, (weight, _) = torch.randn(101, 576).bfloat16(), random_weight("plain", 2402, 576, "cpu")
    norm, sequence, sinks = random_norm(576, "cpu"), random_sequence(200, "cpu", (9, 3)), torch.randn(9)
    logits = torch.randn(3, 49_153)

    def results(count):
        with threads(count):
            gated = [
                sb.linear(x, weight, norm=norm, activation=a, out_dtype=torch.float32) for a in ACTIVATIONS
            ]
            return *gated, *attend([sequence], [200], sinks=sinks), sb.logprobs(logits, torch.arange(3))

    for count in (2, 5):
        for got, want in zip(results(count), results(1), strict=True):
            assert_same_bits(got, want)


def test_a_later_infinite_value_does_not_reach_earlier_queries():
    sequence = random_sequence(40, "cpu")
    want = attend([sequence], [40])[0]
    sequence.k[30], sequence.v[30] = torch.nan, torch.inf
    assert_same_bits(attend([sequence], [40])[0][:30], want[:30])


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("width", [1, 2, 7, 8, 17, 576, LONGEST_SUM, LONGEST_SUM + 1, 151_936])
def test_a_row_sums_alike_beside_any_others(width):
    x = torch.randn(max(3, min(70, 500_000 // width)), width)
    whole = row_sum(x)
    assert_near(whole, x.double().sum(1, keepdim=True), 1e-5)
    assert_same_bits(row_sum(x.T.contiguous().T), whole)
    assert_same_bits(row_sum(x[1:3]), whole[1:3])
    assert_same_bits(torch.cat([row_sum(row) for row in x.split(1)]), whole)


@pytest.mark.usefixtures("_threads")
def test_threads_treat_rows_alike():
    x, (weight, _) = torch.randn(40, 576).bfloat16(), random_weight("plain", 2400, 576, "cpu")
    options = {"activation": "swiglu", "out_dtype": torch.float32}
    assert_same_bits(sb.linear(x[21:22], weight, **options), sb.linear(x, weight, **options)[21:22])
    sequence = random_sequence(200, "cpu", (9, 3))
    for got, want in zip(attend([sequence.cut(181)]), attend([sequence], [30]), strict=True):
        assert_same_bits(got, want[10:11])


def test_results_follow_changes_in_place():
    x, (weight, _) = torch.randn(2, 64).bfloat16(), random_weight("plain", 48, 64, "cpu")
    before = sb.linear(x, weight)
    weight.data *= 2
    assert_same_bits(sb.linear(x, weight), before * 2)

    sequences = [random_sequence(40, "cpu") for _ in range(2)]
    layout = lay_out(sequences)
    attend(sequences, layout=layout)
    layout["page_table"].data[0] = layout["page_table"][1]
    assert_same_bits(attend(sequences[1:] * 2, layout=layout)[0], attend(sequences[1:] * 2)[0])
    layout["seq_lens"].data -= 1
    shorter = [sequences[1].cut(39)] * 2
    assert_same_bits(attend(shorter, layout=layout)[0], attend(shorter)[0])


def test_a_cache_at_odd_strides_gives_the_same_bits():
    sequences = [random_sequence(70, "cpu")]
    layout = lay_out(sequences)
    want = attend(sequences, layout=layout)[0]
    layout["k_cache"] = torch.nn.functional.pad(layout["k_cache"], (1, 2))[..., 1:-2]
    layout["v_cache"] = layout["v_cache"].mT.contiguous().mT
    assert_same_bits(attend(sequences, layout=layout)[0], want)


def test_an_infinite_value_stays_infinite_in_a_partial_block():
    sequence = random_sequence(70, "cpu")
    sequence.v[[60, 69], :, 0] = torch.inf
    assert attend([sequence], window=10)[0][..., 0].isposinf().all()
