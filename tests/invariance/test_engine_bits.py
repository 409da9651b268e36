"""One seeded request, whatever the engine does around it.

The CPU's engine is made to run a step ahead, as a GPU's does.
"""

import random
from dataclasses import replace

import pytest

import samebits as sb
from samebits.checkpoint import load
from samebits.engine.draft_policy import COPY, DraftShape
from samebits.ops.attention.rule import SHORT_CONTEXT
from tests.support.checkpoints import save_tiny
from tests.support.engines import VOCABULARY, always, assert_idle, paused, running_ahead, save_model, tiny_llm
from tests.support.moe_checkpoints import save_mixture
from tests.support.prompts import mixed_params, random_prompts

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]

# With few tokens and a low temperature the tiny model repeats itself, so a lookup is often right.
PROMPT = random.Random(0).choices(range(4), k=70)
PARAMS = sb.SamplingParams(
    max_tokens=70, temperature=0.2, top_p=0.95, seed=3, top_logprobs=3, prompt_logprobs=True
)
DRAFTERS = ["none", "lookup", "self", "model"]


@pytest.fixture(scope="module")
def alone(plain):
    return plain.generate([PROMPT], PARAMS)[0]


@pytest.fixture
def make(folder, device):
    def make(drafter="none", **options):
        speculate = {"none": False, "model": load(folder, device)}.get(drafter, drafter)
        if drafter == "model":
            speculate.weights.layers[-1].mlp.down.weight.mul_(0.8)
        return running_ahead(folder, device, speculate, **options)

    return make


def test_in_a_full_batch_that_outgrows_a_short_context(tmp_path, device):
    llm = tiny_llm(save_model(tmp_path, max_position_embeddings=4096), device, prefix_cache=False)
    prompts = [random.Random(1).choices(range(VOCABULARY), k=SHORT_CONTEXT - 4), *[PROMPT[:5]] * 31]
    params = sb.SamplingParams(max_tokens=9, temperature=1.0, seed=2)
    assert llm.generate(prompts, params)[:2] == [llm.generate([prompt], params)[0] for prompt in prompts[:2]]


def test_under_200_concurrent_mixed_requests(make, alone):
    llm = make("lookup")
    llm.engine.scheduler.chunk_tokens = 100
    prompts = [PROMPT[: i % 70] * (i % 5 == 0) + p for i, p in enumerate(random_prompts(200, VOCABULARY, 20))]
    others = [
        replace(p, n=1 + (i % 20 == 0), top_logprobs=i % 9 * (i % 7 == 0), prompt_logprobs=i % 11 == 0)
        for i, p in enumerate(mixed_params(200, 8))
    ]
    with paused(llm):
        jobs = [llm.submit(prompt, p) for prompt, p in zip(prompts[:100], others, strict=False)]
        ours = llm.submit(PROMPT, PARAMS)
        jobs += [llm.submit(prompt, p) for prompt, p in zip(prompts[100:], others[100:], strict=True)]
    for job in jobs[::13]:
        job.cancel()
    assert ours.result() == [alone]
    assert {done.finish_reason for job in jobs for done in job.result()} == {"length", "cancelled"}
    assert_idle(llm)


@pytest.fixture(scope="module")
def long(plain):
    """300 tokens that can be decoded from their first, and what follows them."""
    seeded = sb.SamplingParams(max_tokens=299, temperature=1.0, seed=5)
    tokens = [7, *plain.generate([[7]], seeded)[0].token_ids]
    params = replace(PARAMS, max_tokens=8, prompt_logprobs=False)
    return tokens, seeded, params, plain.generate([tokens], params)[0]


@pytest.mark.parametrize("by", ["prefill", "decode"])
def test_on_a_prefix_hit(make, long, by):
    llm, (tokens, seeded, params, want) = make(), long
    for cached in (0, 16, 96, 288):
        llm.engine.scheduler.pool.forget()
        if cached and by == "prefill":
            llm.generate([tokens[:cached]], replace(seeded, max_tokens=1))
        elif cached:
            llm.generate([tokens[:1]], replace(seeded, max_tokens=cached))
        (done,) = llm.generate([tokens], params)
        assert done == want and done.cached_tokens == cached // 32 * 32
    assert want.cached_tokens == 0


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_after_preemption(make, alone, drafter):
    """The first request grows into every page but one, so ours is preempted and loses its prefix."""
    llm = make(drafter, cache_tokens=224)
    first = sb.SamplingParams(max_tokens=120, temperature=1.0, seed=1)
    assert llm.generate([[1] * 60, PROMPT], [first, PARAMS])[1] == alone
    assert llm.stats().preemptions > 0
    assert_idle(llm)


@pytest.mark.parametrize("drafter", DRAFTERS[1:])
def test_with_each_drafter(make, plain, alone, drafter):
    llm = make(drafter)
    assert llm.generate([PROMPT], PARAMS) == [alone]
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens
    # The batch shrinks through every draft size, and the last sequence ends with the context.
    prompts = [*random_prompts(18, VOCABULARY, 30), [4, 5] * 243]
    params = [*mixed_params(18, 16), sb.SamplingParams(max_tokens=100, seed=0)]
    assert llm.generate(prompts, params) == plain.generate(prompts, params)
    assert_idle(llm)


@pytest.mark.parametrize(
    ("family", "kv_dtype"),
    [("mistral", "fp8"), ("llama4_text", None), ("gpt_oss", None), ("deepseek_v3", None)],
)
def test_trees_with_each_kind_of_attention(tmp_path, device, family, kv_dtype):
    """A window and scales, chunks and a temperature, sinks, and a latent cache."""
    folder = (save_tiny if family == "mistral" else save_mixture)(tmp_path, family)
    options = {"kv_dtype": kv_dtype, "max_batch": 1, "cache_tokens": 256}
    plain, fast = (sb.LLM(folder, device, speculate=s, **options) for s in (False, "self"))
    always(fast, DraftShape(6, True, COPY))
    params = sb.SamplingParams(
        max_tokens=40, temperature=1.0, top_k=3, seed=0, top_logprobs=2, ignore_eos=True
    )
    assert fast.generate([[5] * 20], params) == plain.generate([[5] * 20], params)
    assert fast.stats().accepted_tokens >= 10


def test_samples_are_distinct_reproducible_and_share_their_prompt(plain):
    params = sb.SamplingParams(max_tokens=8, temperature=1.0, seed=9, n=5)
    samples = plain.generate([PROMPT, [3]], params)
    assert [done.index for done in samples] == [*range(5)] * 2
    assert len({tuple(done.token_ids) for done in samples}) == 10
    assert [done.cached_tokens for done in samples[:5]] == [0, 64, 64, 64, 64]
    assert plain.generate([PROMPT], replace(params, n=2)) == samples[:2]
    assert plain.generate([PROMPT], replace(params, n=1)) == samples[:1]


def test_top_and_prompt_log_probabilities_have_the_bits_of_decoding(plain, alone):
    (scored,) = plain.generate([PROMPT + alone.token_ids], replace(PARAMS, max_tokens=0))
    assert (scored.token_ids, scored.finish_reason) == ([], "length")
    assert scored.prompt_logprobs == alone.prompt_logprobs + alone.logprobs
    assert scored.prompt_top_logprobs == alone.prompt_top_logprobs + alone.top_logprobs
    ranked = plain.score([[*PROMPT, token] for token, _ in alone.top_logprobs[0]])
    assert [scores[-1] for scores in ranked] == sorted((x for _, x in alone.top_logprobs[0]), reverse=True)
    (greedy,) = plain.generate([PROMPT], sb.SamplingParams(max_tokens=4, top_logprobs=1))
    assert greedy.top_logprobs == [[pair] for pair in zip(greedy.token_ids, greedy.logprobs, strict=True)]
