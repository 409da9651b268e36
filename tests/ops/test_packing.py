"""The kernels that pack and unpack BF16 weights, against the CPU back end."""

import pytest
import torch

import samebits as sb
from samebits.formats.packing import _survey_by_kernel, repack
from samebits.ops.unpack import unpack
from tests.support.asserts import assert_same_bits
from tests.support.backends import routed_to
from tests.support.weights import any_bits, wild


@pytest.fixture(autouse=True)
def _kernels_even_in_the_interpreter(monkeypatch):
    monkeypatch.setattr("samebits.formats.packing._survey_by_kernel", _survey_by_kernel)


def tensors(packed):
    return [part for part in packed.parts() if torch.is_tensor(part)]


@pytest.mark.parametrize("shape", [(1, 1), (3, 129), (5, 2200), (2, 3, 200)])
def test_every_back_end_packs_into_the_same_tensors(device, shape):
    ordinary = wild(torch.Size(shape[:-1]).numel(), shape[-1], device).view(shape)
    for weight in (any_bits(shape, device), ordinary, ordinary.mT.contiguous().mT):
        with routed_to(None):
            want = sb.pack(weight.cpu())
        packed = sb.pack(weight)
        for got, part in zip(tensors(packed), tensors(want), strict=True):
            assert_same_bits(got.cpu(), part)
        assert_same_bits(unpack(packed), weight)


def test_repacking_moves_only_a_table_that_is_too_short(device):
    ordinary, every = torch.randn(9, 700, device=device).bfloat16(), any_bits((9, 700), device)
    packed = sb.pack(ordinary)
    for weight, moves in ((-ordinary.flip(1), False), (every, True), (ordinary, False), (-every, False)):
        before = tensors(packed)
        repack(packed, weight)
        assert [old is not new for old, new in zip(before, tensors(packed), strict=True)] == [
            False,
            False,
            moves,
        ]
        assert_same_bits(packed.unpack(), weight)


def test_matrices_that_are_alike_have_tables_of_one_length():
    """Otherwise each layer would need plans of its own."""
    with routed_to(None):
        tables = [sb.pack(torch.randn(256, 4096).bfloat16()).parts().table for _ in range(4)]
    assert len({table.shape for table in tables}) == 1


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_rows_are_looked_up(device, dtype):
    weight = wild(37, 700, device)
    ids = torch.tensor([36, 0, 7, 7, 8, 21, 35, 1, 16], dtype=dtype, device=device).repeat_interleave(3)[::3]
    assert_same_bits(unpack(sb.pack(weight), ids), weight[ids])
