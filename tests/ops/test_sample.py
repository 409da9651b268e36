import pytest
import torch
import triton
import triton.language as tl
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import samebits as sb
from samebits.cpu import sample as cpu_sample
from samebits.kernels.sample.noise import gumbel_of_bits
from tests.oracle import sample as oracle
from tests.support.asserts import assert_near, assert_same_bits

FILTERS = [
    {},
    {"top_k": 5},
    {"top_k": 300},
    {"top_p": 0.3},
    {"min_p": 0.2},
    {"top_k": 40, "top_p": 0.6, "min_p": 0.02},
]


def filtered(logits, temperature, top_k=None, top_p=None, min_p=None):
    """The tempered logits, with -inf wherever transformers' filters put it."""
    scores = logits.double() / temperature
    for warper, value in ((TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p), (MinPLogitsWarper, min_p)):
        scores = warper(value)(None, scores) if value else scores
    return scores


@pytest.mark.parametrize("vocabulary", [1, 5000, pytest.param(151_936, marks=pytest.mark.large)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_greedy_picks_the_first_maximum_and_scores_it(device, vocabulary, dtype):
    logits = (torch.randn(4, vocabulary, device=device) * 4).to(dtype)
    logits[1, vocabulary // 3 :] = 50
    logits[2, 1:] = -torch.inf
    tokens, logprobs = sb.sample(logits)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == logits.cpu().argmax(1).tolist()
    want = oracle.logprobs(logits, tokens)
    torch.testing.assert_close(logprobs.double(), want, rtol=0, atol=2e-5)
    assert_same_bits(sb.logprobs(logits, tokens), logprobs)


@pytest.mark.parametrize("vocabulary", [4500, pytest.param(151_936, marks=pytest.mark.large)])
@pytest.mark.parametrize("filters", FILTERS)
def test_picks_the_noisy_maximum_of_what_transformers_keeps(device, filters, vocabulary):
    logits = torch.randn(6, vocabulary, device=device) * 2 - 5
    seeds = [0, 1, -1, 2**63 - 1, 12345, 2**40]
    tokens, _ = sb.sample(
        logits,
        temperature=0.8,
        seed=torch.tensor(seeds, device=device),
        sample_index=2,
        position=77,
        **filters,
    )
    noise = torch.stack(
        [oracle.gumbel(oracle.philox(seed, 2, 77, torch.arange(vocabulary))) for seed in seeds]
    )
    assert tokens.tolist() == (filtered(logits.cpu(), 0.8, **filters) + noise).argmax(1).tolist()


@pytest.mark.parametrize("philox", [cpu_sample.philox, oracle.philox], ids=["cpu", "oracle"])
def test_philox_known_answer(philox):
    assert philox(0, 0, 0, torch.tensor([0])).item() == 0x6627E8D5  # from Random123's test vectors


@pytest.mark.large
@pytest.mark.parametrize("filters", [{}, {"top_k": 4, "top_p": 0.9}])
def test_draws_follow_the_distribution(device, filters):
    draws, logits = 4000, torch.randn(1, 12, device=device)
    position = torch.arange(draws, device=device)
    tokens, _ = sb.sample(logits.expand(draws, 12), temperature=1.3, seed=5, position=position, **filters)
    expected = filtered(logits, 1.3, **filters).softmax(1)[0] * draws
    assert ((tokens.bincount(minlength=12) - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_row_draws_the_same_beside_any_others(device):
    logits = torch.randn(5, 3000, device=device)
    logits[4] = torch.nan
    settings = {
        "temperature": torch.tensor([1.0, 0.0, 0.7, 1.5, 1.0]),
        "top_k": torch.tensor([0, 0, 10, 0, 3]),
        "top_p": torch.tensor([1.0, 1.0, 1.0, 0.2, 0.5]),
        "seed": torch.arange(5),
    }
    tokens, logprobs = sb.sample(logits, **{name: values.to(device) for name, values in settings.items()})
    assert 0 <= tokens[4] < 3000
    assert logprobs[4].isnan()
    for row in range(4):
        alone = sb.sample(
            logits[row : row + 1], **{name: values[row].item() for name, values in settings.items()}
        )
        assert alone[0] == tokens[row]
        assert_same_bits(alone[1], logprobs[row : row + 1])


@pytest.mark.parametrize("filters", [{"top_p": 0.999}, {"top_k": 100}, {"top_k": 1}])
def test_never_picks_a_masked_token(device, filters):
    logits = torch.full((8, 700), -torch.inf, device=device)
    logits[:, [3, 650]] = logits.new_tensor([-1e4, -1e4])
    tokens, _ = sb.sample(logits, temperature=100.0, seed=torch.arange(8, device=device), **filters)
    assert set(tokens.tolist()) == {3, 650}


@triton.jit
def _noise_kernel(bits, out):
    at = tl.arange(0, 4)
    tl.store(out + at, gumbel_of_bits(tl.load(bits + at).to(tl.uint32)))


def test_noise_is_finite_for_extreme_bits(device, on_kernels):
    bits = torch.tensor([0, 2**32 - 1, 2**25 - 1, 2**25 + 999], device=device)
    want = oracle.gumbel(bits)
    assert want.isfinite().all()
    assert_near(cpu_sample.gumbel_of_bits(bits), want, 1e-12)
    if on_kernels:
        got = torch.empty(4, device=device)
        _noise_kernel[(1,)](bits, got)
        assert_near(got, want, 1e-6)


def test_tempered_logprobs(device):
    logits = torch.randn(3, 900, device=device)
    tokens, logprobs = sb.sample(logits, temperature=0.5, seed=1, top_k=20, tempered=True)
    assert_near(logprobs, oracle.logprobs(logits, tokens, 0.5), 1e-5)
    assert_same_bits(sb.logprobs(logits, tokens, temperature=0.5), logprobs)


def test_bad_values_on_the_device(device, on_kernels):
    logits = torch.randn(2, 50, device=device)
    calls = {
        "tokens": lambda: sb.logprobs(logits, torch.tensor([3, 50], device=device)),
        "temperature": lambda: sb.sample(logits, temperature=logits.new_tensor([1, -1]), seed=0)[1],
        "top_p": lambda: sb.sample(logits, temperature=1.0, top_p=logits.new_tensor([0.5, 0]), seed=0)[1],
    }
    for name, call in calls.items():
        if on_kernels:
            assert call().isnan().tolist() == [False, True]
        else:
            with pytest.raises(ValueError, match=name):
                call()


def test_errors_name_the_argument(device):
    logits = torch.zeros(2, 9, device=device)
    cases = [
        ({"temperature": 1.0}, "seed is None"),
        ({"temperature": -1, "seed": 0}, "temperature is -1; it must be finite and at least 0"),
        ({"top_k": 2.5}, r"top_k is 2\.5; it must be an integer"),
        ({"top_p": logits[0]}, r"top_p has shape \[9\]; it must be \[2\]"),
    ]
    with pytest.raises(TypeError, match="out is a Tensor; it must be a pair"):
        sb.sample(logits, out=logits[:, 0])
    for change, message in cases:
        with pytest.raises(ValueError, match=message):
            sb.sample(logits, **change)


def test_no_rows(device):
    assert sb.sample(torch.zeros(0, 9, device=device))[0].shape == (0,)
