"""The cases' operands, and the checks of their results."""

import pytest
import torch

import samebits as sb
from samebits.bench.attention_case import Shape
from samebits.bench.delta import DeltaCase
from samebits.bench.flashinfer_attention import _ragged
from samebits.bench.sampling import RECIPES
from samebits.bench.sampling_case import SamplingCase
from samebits.bench.updates import random_tensors
from samebits.bench.vllm_int4 import gptq_tensors
from samebits.bench.weights import int4_scale
from samebits.checkpoint import random_checkpoint, update
from tests.support.checkpoints import CPU
from tests.support.deltas import SMALL
from tests.support.moe_checkpoints import mixture_config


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


def test_vllms_int4_kernels_get_the_codes_in_gptqs_order():
    codes = torch.randint(16, (8, 256), dtype=torch.uint8)
    weight = sb.Int4Weight(codes, torch.full((8, 2), int4_scale(256)).bfloat16())
    words, scales = gptq_tensors(weight, torch.bfloat16)
    assert words.shape == (32, 8) and words.stride() == (1, 32) and scales.tolist() == [[2**-6] * 8] * 2
    assert all(torch.equal(words >> 4 * i & 15, codes.T[i::8].int()) for i in range(8))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_an_update_is_timed_with_every_tensor_of_the_model(family):
    model = random_checkpoint(mixture_config(family), CPU)
    tensors = random_tensors(model)
    update(model, {name: tensor * 0 for name, tensor in tensors.items()})
    matrices = [p.weight for layer in model.weights.layers for p in layer.projections]
    assert not any(
        x.any() for x in (*matrices, model.weights.head.weight, model.weights.layers[-1].mlp.down.weight)
    )


def test_ragged_lengths_span_their_range():
    assert sorted(Shape(4, 8192, shortest=16).lengths()) == [16, 128, 1024, 8192]


def test_flashinfer_gets_only_the_pages_in_use():
    table, lengths = torch.arange(9).view(3, 3).int(), torch.tensor([33, 1, 96]).int()
    parts = _ragged(table, lengths)
    assert [part.tolist() for part in parts] == [[0, 2, 3, 6], [0, 1, 3, 6, 7, 8], [1, 1, 32]]
    assert {part.dtype for part in parts} == {torch.int32}


def test_the_delta_rules_case_matches_its_expected_values(device):
    case = DeltaCase(2, 5, SMALL, str(device))
    torch.testing.assert_close(case.call(0).float(), case.expected(), rtol=0.01, atol=0.01)
