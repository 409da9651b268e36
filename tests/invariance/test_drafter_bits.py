"""Every drafter gives plain decoding's tokens and log-probability bits, whatever else is going on."""

import random
from dataclasses import replace

import pytest

import samebits as sb
from tests.support.checkpoints import read_tensors, shuffle_tensors
from tests.support.drafters import given_drafter
from tests.support.engines import VOCABULARY, assert_idle, running_ahead, save_model, tiny_llm

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]

DRAFTERS = ["lookup", "self", "model", "eagle3", "dflash"]
SHARED = random.Random(0).choices(range(VOCABULARY), k=40)
PROMPTS = [SHARED + [1] * 20, SHARED + [2, 3] * 10, [4]]
# Strong noise lets a random drafter be right, and the bias does the same for a lookup.
NOISY = sb.SamplingParams(max_tokens=40, temperature=4, seed=1, top_logprobs=2)
PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.01, "repetition_penalty": 1.02}
PARAMS = [
    NOISY,
    replace(NOISY, temperature=0.5, top_p=0.9, logit_bias={2: 30, 3: 29}, **PENALTIES),
    replace(NOISY, max_tokens=12, **PENALTIES),
]


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_with_penalties_preemption_prefix_hits_and_an_update(folder, tmp_path, device, drafter, kv_dtype):
    if kv_dtype and device.type == "cuda" and drafter != "self":
        pytest.skip("only the copy shares the model's cache, and each cache compiles its own kernels")
    options = {"kv_dtype": kv_dtype, "cache_tokens": 160}
    plain = tiny_llm(folder, device, **options)
    llm = running_ahead(folder, device, given_drafter(drafter, folder, tmp_path), **options)
    for tensors in (shuffle_tensors(save_model(tmp_path / "new"), "mlp"), read_tensors(folder)):
        before = llm.stats()
        assert llm.generate(PROMPTS, PARAMS) == plain.generate(PROMPTS, PARAMS)
        after = llm.stats()
        assert after.accepted_tokens > before.accepted_tokens and after.cached_tokens > before.cached_tokens
        for engine in (llm, plain):
            engine.update_weights(tensors)
    assert after.preemptions > 0 and after.accepted_tokens < after.drafted_tokens
    assert_idle(llm)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_request_gets_the_same_drafts_whatever_ran_before_it(folder, tmp_path, drafter):
    def counts(*earlier):
        llm = running_ahead(folder, "cpu", given_drafter(drafter, folder, tmp_path), prefix_cache=False)
        for prompt in earlier:
            llm.generate([prompt], NOISY)
        before = llm.stats()
        llm.generate(PROMPTS[:1], NOISY)
        return [getattr(llm.stats(), n) - getattr(before, n) for n in ("drafted_tokens", "accepted_tokens")]

    assert counts() == counts(PROMPTS[0])
