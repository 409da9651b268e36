"""Models with windows and chunks, in a cache too small to keep the keys that they have left behind.

The engine runs a step ahead, as a GPU's does. It is compared with one that keeps every key.
"""

import random
from dataclasses import replace
from unittest import mock

import pytest

import samebits as sb
from samebits.checkpoint import load
from samebits.engine import layout
from samebits.engine.draft_policy import COPY, MODEL, DraftShape
from samebits.models import cache
from samebits.models.reach import Reach
from tests.support.checkpoints import save_tiny
from tests.support.engines import VOCABULARY, always, assert_idle, assert_rescoring_agrees
from tests.support.moe_checkpoints import save_mixture

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("windowed models")]

PROMPT = random.Random(0).choices(range(4), k=200)
PARAMS = sb.SamplingParams(max_tokens=45, temperature=0.7, top_k=3, seed=3, ignore_eos=True)
# By family: a cache that holds fewer tokens than the prompt has, and its type.
CACHES = {"mistral": (160, "fp8"), "gpt_oss": (192, None), "llama4_text": (192, None)}


class Models:
    def __init__(self, folder, family, device):
        if family == "mistral":
            save_tiny(folder, family, sliding_window=40)
        else:
            save_mixture(folder, family)
        self.folder, self.device, (self.tokens, self.kv_dtype) = folder, device, CACHES[family]
        self.checkpoint = load(folder, device)
        with mock.patch.object(cache, "_kept", return_value=Reach()):
            self.roomy = sb.LLM(
                self.checkpoint, kv_dtype=self.kv_dtype, max_batch=3, prefix_cache=False, speculate=False
            )
        assert not self.roomy.engine.scheduler.pool.windowed

    def tight(self, more=0, **options):
        """Its windows are promised room for two pages of prefill, so that short sequences outgrow it."""
        options |= {"kv_dtype": self.kv_dtype, "max_batch": 3, "cache_tokens": self.tokens + more}
        with mock.patch.object(layout, "LEAST_CHUNK", 64):
            llm = sb.LLM(self.checkpoint, **{"speculate": False} | options)
        llm.engine.loop.lookahead = 1
        return llm

    def agree(self, llm, prompts, params):
        got = llm.generate(prompts, params)
        assert got == self.roomy.generate(prompts, params)
        assert_idle(llm)
        return got


@pytest.fixture(scope="module", params=CACHES)
def models(request, tmp_path_factory, device):
    return Models(tmp_path_factory.mktemp(request.param), request.param, device)


def test_a_sequence_longer_than_the_cache_and_its_next_turn(models):
    llm = models.tight()
    (first,) = models.agree(llm, [PROMPT], replace(PARAMS, prompt_logprobs=True))
    assert len(first.token_ids) == PARAMS.max_tokens
    (second,) = models.agree(llm, [PROMPT + first.token_ids + [1, 2]], replace(PARAMS, max_tokens=4))
    assert second.cached_tokens == 224
    assert_rescoring_agrees(llm, [first, second])


def test_samples_and_a_hit_whose_window_has_been_evicted(models):
    llm, params = models.tight(), replace(PARAMS, max_tokens=3)
    samples = models.agree(llm, [PROMPT + PROMPT[:40]], replace(params, n=3))
    assert [done.cached_tokens for done in samples] == [0, 224, 224]
    hits = [models.agree(llm, [PROMPT[:length]], params)[0].cached_tokens for length in (40, 100)]
    assert hits == [0, 32]


def test_after_preemption(models):
    llm = models.tight()
    params = replace(PARAMS, max_tokens=100)
    models.agree(llm, [PROMPT[:20], PROMPT[1:31], PROMPT[2:27]], params)
    assert llm.stats().preemptions > 0


@pytest.mark.parametrize("form", [DraftShape(7), DraftShape(6, True, COPY)], ids=["chain", "tree"])
def test_with_drafts(models, form):
    llm = models.tight(more=32, speculate=form.source)
    always(llm, form)
    models.agree(llm, [PROMPT], PARAMS)
    assert llm.stats().accepted_tokens > 0


@pytest.mark.parametrize("window", [None, 8, 100])
def test_with_a_draft_model_of_another_window(models, tmp_path, window):
    if window and models.device.type == "cuda":
        pytest.skip("each window compiles its own kernels")
    draft = load(save_tiny(tmp_path, "mistral", sliding_window=window), models.device)
    llm = models.tight(more=64, speculate=draft)
    always(llm, DraftShape(1, source=MODEL))
    models.agree(llm, [PROMPT], replace(PARAMS, max_tokens=24))
    assert llm.stats().drafted_tokens > 0


def test_a_model_that_drafts_for_itself_is_always_right(models):
    """Wrong drafts change no result, so only this shows that the draft model's own tables are right."""
    llm = sb.LLM(models.checkpoint, speculate=models.checkpoint, max_batch=3, cache_tokens=320)
    always(llm, DraftShape(3, source=MODEL))
    llm.generate([PROMPT], PARAMS)
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens == 33


def test_beams(models):
    llm, prompt = models.tight(more=32), PROMPT[:185]
    beams = llm.beam_search(prompt, 2, 10, ignore_eos=True)
    assert beams == models.roomy.beam_search(prompt, 2, 10, ignore_eos=True)
    assert [s[-10:] for s in llm.score([prompt + b.token_ids for b in beams])] == [b.logprobs for b in beams]
    assert_idle(llm)


def test_the_lookup_copies_from_far_behind_the_window(tmp_path):
    """The model's answer to the prompt's ending also stands 8,000 tokens earlier in the prompt."""
    folder = save_tiny(tmp_path, "mistral", sliding_window=8, max_position_embeddings=16384)
    plain, llm = (sb.LLM(folder, "cpu", speculate=s, max_batch=1, cache_tokens=640) for s in (False, "auto"))
    rng = random.Random(0)
    start, ending, between = (rng.choices(range(VOCABULARY), k=count) for count in (500, 20, 8000))
    greedy = sb.SamplingParams(max_tokens=9, ignore_eos=True)
    # Two layers with a window of 8 see only the last 15 tokens.
    answer = plain.generate([start + [0] * 9 + ending + between + ending], greedy)[0].token_ids
    always(llm, DraftShape(3))
    (done,) = llm.generate([start + ending + answer + between + ending], greedy)
    assert done.token_ids == answer and llm.stats().accepted_tokens == 6
