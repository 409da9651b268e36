"""With no GPU: start-up asks for every kernel variant that requests go on to need."""

from contextlib import nullcontext

import pytest

import samebits as sb
from samebits.checkpoint import load
from tests.support.checkpoints import CPU
from tests.support.drafters import given_drafter
from tests.support.engines import VOCABULARY, packing_everything, save_model
from tests.support.offline import listing_variants
from tests.support.prompts import mixed_params, random_prompts

pytestmark = pytest.mark.large
WINDOWED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("drafter", "config", "packed"),
    [
        ("none", {}, False),
        ("lookup", {}, True),
        pytest.param("model", {}, False, marks=pytest.mark.slow),
        ("self", {}, False),
        ("eagle3", {}, True),
        ("dflash", {}, False),
        ("lookup", WINDOWED, False),
        ("self", {"family": "qwen3_5_text"}, False),
        pytest.param("self", {"family": "gemma4_text"}, False, marks=pytest.mark.slow),
    ],
)
def test_no_variant_is_new_after_start_up(tmp_path, drafter, config, packed):
    """No kernel runs, so every token is 0 and every draft is right."""
    with packing_everything() if packed else nullcontext():
        model = load(save_model(tmp_path, max_position_embeddings=4096, **config), CPU, pack=packed)
        speculate = given_drafter(drafter, model, tmp_path)
        llm = sb.LLM(model, speculate=speculate, max_batch=32, cache_tokens=1 << 15, pack=packed)
    if speculate:
        llm.engine.scheduler.policy = llm.engine.scheduler.policy.free()
    with listing_variants(90) as variants:
        llm.engine.call(llm.engine.runner.warm_up)
        warmed = set(variants)
        for count in (1, 2, 3, 7, 16, 17, 20, 32):
            llm.generate(random_prompts(count, VOCABULARY, 300), mixed_params(count, 20))
            ranked = sb.SamplingParams(max_tokens=9, n=count, top_logprobs=3, prompt_logprobs=True)
            llm.generate([[1] * count], ranked)
            penalised = sb.SamplingParams(max_tokens=20, n=count, frequency_penalty=1)
            llm.generate([[1] * count], penalised)
        for others in (0, 31):
            llm.generate([[2] * 2100, *[[3]] * others], sb.SamplingParams(max_tokens=20))
    assert warmed and variants == warmed
    assert (llm.stats().accepted_tokens > 0) == bool(speculate)
