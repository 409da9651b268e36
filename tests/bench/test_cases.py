"""The cases' operands, and the checks of their results."""

import pytest
import torch

from samebits.bench.attention_case import Shape
from samebits.bench.flashinfer_attention import _ragged
from samebits.bench.sampling import RECIPES
from samebits.bench.sampling_case import SamplingCase


@pytest.mark.large
@pytest.mark.parametrize("peaked", [True, False])
@pytest.mark.parametrize("name", RECIPES)
def test_both_samplers_pass_a_check_that_wrong_results_fail(name, peaked):
    case = SamplingCase(2, peaked, RECIPES[name], "cpu")
    case.check("torch", *case.eager(0))
    tokens, logprobs = case.call(0)
    case.check("samebits", tokens, logprobs)
    with pytest.raises(RuntimeError, match="log-probability is off"):
        case.check("shifted", tokens, logprobs + 0.01)
    if name != "temperature":
        worst = case.logits.log_softmax(1).min(1)
        with pytest.raises(RuntimeError, match="filters leave out"):
            case.check("worst", worst.indices, worst.values)


def test_ragged_lengths_span_their_range():
    assert sorted(Shape(4, 8192, shortest=16).lengths()) == [16, 128, 1024, 8192]


def test_flashinfer_gets_only_the_pages_in_use():
    table, lengths = torch.arange(9).view(3, 3).int(), torch.tensor([33, 1, 96]).int()
    parts = _ragged(table, lengths)
    assert [part.tolist() for part in parts] == [[0, 2, 3, 6], [0, 1, 3, 6, 7, 8], [1, 1, 32]]
    assert {part.dtype for part in parts} == {torch.int32}
