"""Small families with their real weights. `pytest -m slow` downloads them, which takes 10 GB."""

import gc

import pytest
import torch
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

import samebits as sb
from samebits.checkpoint import load
from tests.support.asserts import assert_as_accurate
from tests.support.checkpoints import our_logits
from tests.support.engines import assert_rescoring_agrees

pytestmark = [pytest.mark.large, pytest.mark.slow, pytest.mark.xdist_group("real families")]

MODELS = [
    "ibm-granite/granite-4.0-350m",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
]


class Widened(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


def our_results(name, device):
    checkpoint = load(name, device)
    llm = sb.LLM(checkpoint, max_batch=1, cache_tokens=128, speculate=False)
    (done,) = llm.generate(
        ["Rome is the capital of Italy, and the capital of France is"], sb.SamplingParams(max_tokens=3)
    )
    assert "Paris" in done.text
    assert_rescoring_agrees(llm, [done])
    tokens = torch.tensor(done.prompt_token_ids + done.token_ids)
    return tokens, our_logits(checkpoint, tokens)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_answers_sensibly_and_matches_transformers(name, device):
    tokens, got = our_results(name, device)
    gc.collect()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    peer = model(tokens[None]).logits[0]
    # The reference runs in float32, but widens only one weight at a time.
    for module in list(model.modules()):
        if "weight" in module._parameters:
            parametrize.register_parametrization(module, "weight", Widened(), unsafe=True)
    assert_as_accurate(got, peer, model(tokens[None]).logits[0].double())
