"""Granite 3.1 1B-A400M with its real weights. `pytest -m slow` downloads it, which takes 2.7 GB."""

import pytest
import torch

import samebits as sb
from samebits.checkpoint import load
from tests.support.moe_checkpoints import assert_mixture_matches

pytestmark = [pytest.mark.large, pytest.mark.slow, pytest.mark.xdist_group("real mixture")]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?"},
]


def test_granite_answers_sensibly_and_matches_transformers(device):
    checkpoint = load(GRANITE, device)
    llm = sb.LLM(checkpoint, max_batch=1, cache_tokens=128, speculate=False)
    (done,) = llm.chat(QUESTION, sb.SamplingParams(max_tokens=24))
    assert "Paris" in done.text and done.finish_reason == "stop"
    tokens = done.prompt_token_ids + done.token_ids
    assert llm.score([tokens])[0][-len(done.logprobs) :] == done.logprobs
    assert_mixture_matches(checkpoint, GRANITE, tokens=torch.tensor(tokens))
