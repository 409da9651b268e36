"""What the CPU back end's bits rest on, whichever BLAS torch was built with."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samebits as sb
from samebits.reference.fixed import LONGEST_SUM, row_sum
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import attend, lay_out, random_sequence
from tests.support.weights import random_weight, transposed_storage

pytestmark = pytest.mark.large

PRODUCTS = {"mm", "mv", "dot", "bmm", "addmm", "addmv", "addbmm", "baddbmm", "linear", "matmul"}


class BlasCalls(TorchDispatchMode):
    """Records all that BLAS can tell of each product, but its values."""

    def __init__(self):
        super().__init__()
        self.kinds = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.rstrip("_")
        if name in PRODUCTS:
            self.kinds.add((name, *((t.shape, t.stride(), t.data_ptr() % 64) for t in (*args, result))))
        return result


def blas_calls(op, *args, **options):
    with BlasCalls() as calls:
        op(*args, **options)
    assert calls.kinds
    return calls.kinds


@pytest.fixture(params=[1, 3])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (37, 33), (1300, 1031)])
def test_linear_makes_one_kind_of_blas_call(n, k):
    x, (weight, _) = torch.randn(20, k + 1).bfloat16()[:, 1:], random_weight("plain", n, k, "cpu")
    alone = blas_calls(sb.linear, x[:1].contiguous(), weight)
    assert len(alone) == 1
    assert blas_calls(sb.linear, x, weight) == alone
    assert blas_calls(sb.linear, x.T.contiguous().T, transposed_storage(weight)) == alone


@pytest.mark.parametrize(("heads", "d"), [((9, 3), 64), ((5, 1), 48)])
def test_attention_makes_two_kinds_of_blas_call(heads, d):
    sequences = [random_sequence(length, "cpu", heads, d) for length in (1, 70, 75, 300)]
    alone = blas_calls(attend, sequences[:1])
    assert len(alone) == 2
    assert blas_calls(attend, sequences, window=100) == alone
    for page_size in (48, None):
        layout = lay_out(sequences, page_size, head_major=True)
        assert blas_calls(attend, sequences, [1, 3, 3, 200], layout) == alone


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
