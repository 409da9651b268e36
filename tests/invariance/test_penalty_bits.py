"""Penalties, biases and `min_tokens` in the engine: the right pick, and the same bits every way."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.checkpoint import load
from samebits.engine.draft_policy import COPY, MODEL, DraftShape
from samebits.ops import penalties
from tests.oracle.penalties import processed
from tests.support.checkpoints import our_logits
from tests.support.engines import (
    VOCABULARY,
    always,
    assert_idle,
    assert_rescoring_agrees,
    paused,
    running_ahead,
)
from tests.support.prompts import mixed_params, random_prompts

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]

PROMPT = random.Random(0).choices(range(4), k=70)
# The bias keeps the answer among a few tokens, so that drafts are often right and counts grow. The stop token
# is the favourite, so the answer ends just after `min_tokens`.
PARAMS = sb.SamplingParams(
    max_tokens=70,
    min_tokens=45,
    stop_token_ids=[9],
    temperature=0.2,
    top_p=0.95,
    seed=3,
    top_logprobs=2,
    presence_penalty=0.3,
    frequency_penalty=0.1,
    repetition_penalty=1.1,
    logit_bias={2: 14, 3: 14, 5: 13, 9: 50},
)


@pytest.fixture(scope="module")
def alone(plain):
    return plain.generate([PROMPT], PARAMS)[0]


@pytest.fixture
def make(folder, device):
    def make(drafter=None, **options):
        speculate = {None: False, "model": load(folder, device)}.get(drafter, drafter)
        return running_ahead(folder, device, speculate, **options)

    return make


@pytest.mark.parametrize(
    "params",
    [
        replace(PARAMS, temperature=0, min_tokens=15),
        sb.SamplingParams(max_tokens=16, repetition_penalty=1.3),
        sb.SamplingParams(max_tokens=16, frequency_penalty=0.5, presence_penalty=-0.5),
    ],
)
def test_greedy_picks_are_the_oracles(plain, folder, device, params):
    done, unpenalised = plain.generate([PROMPT] * 2, [params, sb.SamplingParams(max_tokens=16)])
    logits = our_logits(load(folder, device), torch.tensor(PROMPT + done.token_ids))[len(PROMPT) - 1 :]
    want = [
        int(processed(logits[i], params, PROMPT, done.token_ids[:i], params.stop_token_ids).argmax())
        for i in range(16)
    ]
    assert done.token_ids == want != unpenalised.token_ids


def test_log_probabilities_stay_the_raw_models(plain, alone):
    assert (len(alone.token_ids), alone.finish_reason) == (PARAMS.min_tokens + 1, "stop")
    assert_rescoring_agrees(plain, [alone])
    scoring = sb.SamplingParams(max_tokens=0, prompt_logprobs=True, top_logprobs=2)
    (scored,) = plain.generate([PROMPT + alone.token_ids], scoring)
    assert scored.prompt_top_logprobs[len(PROMPT) - 1 :] == alone.top_logprobs
    (tempered,) = plain.generate([PROMPT], replace(PARAMS, tempered=True))
    (scores,) = plain.score([PROMPT + alone.token_ids], temperature=PARAMS.temperature)
    assert (tempered.token_ids, tempered.logprobs) == (alone.token_ids, scores[len(PROMPT) - 1 :])


def test_neutral_requests_keep_their_bits_and_alone_are_not_processed(plain, alone):
    prompts = random_prompts(6, VOCABULARY, 20)
    params = [replace(p, tempered=i % 2 == 0) for i, p in enumerate(mixed_params(6, 12))]
    with mock.patch.object(penalties, "process") as process:
        want = plain.generate(prompts, params)
    assert not process.called
    assert plain.generate([*prompts, PROMPT], [*params, PARAMS]) == [*want, alone]


@pytest.mark.parametrize("graphs", [True, False])
def test_in_slots_that_others_used_and_on_a_prefix_hit(make, alone, graphs):
    llm = make(graphs=graphs)
    llm.engine.scheduler.chunk_tokens = 50
    others = [
        replace(p, frequency_penalty=i % 3, logit_bias={2: -i, 3: i}, stop_token_ids=[3])
        for i, p in enumerate(mixed_params(50, 5))
    ]
    with paused(llm):
        jobs = [llm.submit(prompt, p) for prompt, p in zip([PROMPT, *[[2, 5]] * 49], others, strict=True)]
        ours = llm.submit(PROMPT, PARAMS)
    for job in jobs[1::7]:
        job.cancel()
    assert ours.result() == [alone] and ours.result()[0].cached_tokens == 64
    for job in jobs:
        job.wait()
    assert_idle(llm)
    assert sorted(llm.engine.scheduler.free_slots) == [*range(32)]


def test_each_sample_counts_its_own_tokens(plain):
    params = replace(PARAMS, max_tokens=12, min_tokens=12, temperature=2.0, n=4)
    samples = plain.generate([PROMPT], params)
    assert len({tuple(done.token_ids) for done in samples}) == 4
    assert [plain.generate([PROMPT], replace(params, n=n)) for n in (1, 2)] == [samples[:1], samples[:2]]


@pytest.mark.parametrize("drafter", [None, "lookup", "self"])
def test_after_preemption(make, alone, drafter):
    """Each request needs a fourth page before either can end."""
    llm = make(drafter, cache_tokens=224)
    first = sb.SamplingParams(max_tokens=80, temperature=1.0, seed=1, presence_penalty=1)
    assert llm.generate([[1] * 90, PROMPT], [first, PARAMS])[1] == alone
    assert llm.stats().preemptions > 0


@pytest.mark.parametrize(
    "form",
    [DraftShape(7), DraftShape(6, True, COPY), DraftShape(3, source=MODEL)],
    ids=lambda form: form.source,
)
def test_with_drafts(make, plain, alone, form):
    """A draft model applies no penalties, so it is right only for the two requests with few or none."""
    llm = always(make(form.source), form, 4)
    neutral = sb.SamplingParams(max_tokens=12, temperature=1.0, seed=1)
    prompts, params = [[7], [8]], [neutral, replace(neutral, max_tokens=20, frequency_penalty=0.2)]
    assert llm.generate([PROMPT, *prompts], [PARAMS, *params]) == [alone, *plain.generate(prompts, params)]
    assert 10 <= llm.stats().accepted_tokens < llm.stats().drafted_tokens


def test_settings_that_do_not_fit_the_vocabulary_are_named(plain):
    with pytest.raises(ValueError, match=f"logit_bias has token {VOCABULARY};"):
        plain.generate([[1]], sb.SamplingParams(logit_bias={0: 1, VOCABULARY: 1}))
    with pytest.raises(ValueError, match="every token is a stop token"):
        plain.generate([[1]], sb.SamplingParams(min_tokens=1, stop_token_ids=range(VOCABULARY)))
    all_but_one = sb.SamplingParams(min_tokens=2, max_tokens=2, stop_token_ids=range(1, VOCABULARY + 5))
    assert plain.generate([[1]], all_but_one)[0].token_ids == [0, 0]
