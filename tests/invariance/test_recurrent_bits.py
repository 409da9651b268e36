"""A model with recurrent layers keeps its bits however its states are advanced, saved and resumed."""

from dataclasses import replace

import pytest
import torch

import samebits as sb
from samebits import checkpoint
from samebits.bench.shapes import SHAPES
from samebits.engine.layout import LEAST_SLOTS, CachePlan
from samebits.models.cache import PAGE_SIZE, store_spec
from samebits.verify import Verifier
from tests.support.agents import save_agent
from tests.support.checkpoints import save_tiny
from tests.support.engines import (
    VOCABULARY,
    assert_idle,
    assert_rescoring_agrees,
    running_ahead,
    save_model,
    tiny_llm,
)
from tests.support.prompts import mixed_params, random_prompts

pytestmark = pytest.mark.large
SAMPLED = sb.SamplingParams(max_tokens=6, temperature=1.0, seed=1)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", eos_token_id=None)


@pytest.fixture(scope="module")
def uncached(hybrid, device):
    with tiny_llm(hybrid, device, prefix_cache=False, cache_tokens=4096) as llm:
        yield llm


@pytest.fixture
def llm(hybrid, device):
    with running_ahead(hybrid, device, False, cache_tokens=4096) as llm:
        yield llm
        assert_idle(llm)


def tokens(count, seed):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.mark.parametrize("speculate", ["lookup", "self"])
def test_every_check_of_verify_passes(hybrid, device, speculate):
    checks = Verifier(str(hybrid), str(device), speculate=speculate, requests=32, cache_tokens=8192).checks()
    drafted = f"Speculation: {speculate}"
    needed = {drafted} if speculate == "self" else {drafted, "Preemption", "Prefix cache", "Beam search"}
    for name in needed if speculate == "self" else checks:
        outcome = checks[name]()
        assert outcome.result == "pass" or (outcome.result == "skip" and name not in needed), (name, outcome)


def test_a_chats_next_turn_resumes_though_it_drops_the_end_of_the_last_prompt(llm, uncached):
    first = tokens(3 * PAGE_SIZE + 2, 0)
    (answer,) = llm.generate([first], SAMPLED)
    second = first[:-4] + answer.token_ids + tokens(70, 1)
    (done,) = llm.generate([second], SAMPLED)
    assert done.cached_tokens == 2 * PAGE_SIZE
    assert [done] == uncached.generate([second], SAMPLED)
    assert llm.generate([second + done.token_ids], SAMPLED)[0].cached_tokens == 5 * PAGE_SIZE


def test_prompts_share_a_snapshot_where_they_part(llm, uncached):
    prompts = [tokens(2 * PAGE_SIZE + 5, 0) + tokens(80, seed) for seed in range(1, 6)]
    got = llm.generate(prompts, SAMPLED)
    assert [done.cached_tokens for done in got] == [0, 0] + [2 * PAGE_SIZE] * 3
    assert got == uncached.generate(prompts, SAMPLED)


def test_samples_share_their_prompts_snapshot(llm):
    got = llm.generate([tokens(110, 0)], replace(SAMPLED, n=4))
    assert [done.cached_tokens for done in got] == [0] + [3 * PAGE_SIZE] * 3
    assert_rescoring_agrees(llm, got)


def test_more_requests_than_slots_take_turns_and_evict_snapshots(hybrid, device, uncached):
    prompts = [tokens(45, seed % 20) + tokens(seed, seed) for seed in range(40)]
    params = mixed_params(len(prompts), 6)
    with running_ahead(hybrid, device, False, cache_tokens=2048) as llm:
        assert llm.engine.scheduler.pool.states.allocator.pages == LEAST_SLOTS
        llm.engine.scheduler.chunk_tokens = 333
        for _ in range(2):
            assert llm.generate(prompts, params) == uncached.generate(prompts, params)
        with pytest.raises(ValueError, match="width 9 needs 18 slots of recurrent state; the cache has 16"):
            llm.beam_search([1, 2], 9, 2)
        assert_idle(llm)


def test_new_weights_leave_no_snapshot(llm, hybrid):
    prompt = tokens(80, 0)
    (before,) = llm.generate([prompt], SAMPLED)
    llm.update_weights({"model.layers.0.linear_attn.conv1d.weight": torch.randn(256, 1, 4)})
    assert not llm.engine.scheduler.pool.states.allocator.cached
    (after,) = llm.generate([prompt], SAMPLED)
    assert after.logprobs != before.logprobs
    assert_rescoring_agrees(llm, [after])


@pytest.mark.parametrize("model_is_hybrid", [True, False])
def test_a_hybrid_draft_model_keeps_its_states_in_step(hybrid, tmp_path, device, model_is_hybrid):
    folder = hybrid if model_is_hybrid else save_model(tmp_path)
    prompts, params = random_prompts(3, VOCABULARY, 70), replace(SAMPLED, max_tokens=25)
    with tiny_llm(folder, device, cache_tokens=1024) as plain:
        want = plain.generate(prompts, params)
    with running_ahead(folder, device, hybrid, cache_tokens=1024) as llm:
        assert llm.generate(prompts, params) == llm.generate(prompts, params) == want
        stats = llm.stats()
        # A model always agrees with itself, so only drafts past a request's end are lost.
        assert stats.drafted_tokens and (stats.accepted_tokens >= 2 * 3 * 21 or not model_is_hybrid)


def test_the_states_count_in_the_caches_size(uncached):
    decoder = uncached.engine.runner.decoder
    held = [*decoder.cache.stores, *(x for state in decoder.states.layers.values() for x in state)]
    assert uncached.engine.cache_bytes == sum(x.nbytes for x in held)
    plan = CachePlan(store_spec(uncached.spec, torch.bfloat16), None, 1 << 20, 32, 8)
    for budget in (1 << 20, 5 << 20, 100 << 20):
        assert 0.9 * budget < plan.lay_out(plan.units_in(budget)).nbytes <= budget


def test_a_request_that_waits_for_its_grammar_resumes_with_the_same_bits(tmp_path):
    pytest.importorskip("llguidance")
    folder = save_agent(tmp_path, family="qwen3_5_text")
    params = replace(SAMPLED, max_tokens=40, regex="(the |[a-z]{3},){12}")
    want = tiny_llm(folder, "cpu").generate([tokens(50, 0)], params)
    llm = running_ahead(folder, "cpu", "self")
    scheduler, accept = llm.engine.scheduler, llm.engine.scheduler.accept

    def interrupted(result):
        accept(result)
        if len(result.request.tokens) > 5 and result.request.decoding and not llm.stats().preemptions:
            scheduler.set_aside(result.request)

    scheduler.accept = interrupted
    assert llm.generate([tokens(50, 0)], params) == want
    assert llm.stats().preemptions and llm.stats().accepted_tokens


@pytest.mark.gpu
@pytest.mark.slow
def test_verify_passes_at_the_size_of_qwen3_5_9b(monkeypatch):
    def load(name, device, dtype, quantize, revision, pack):
        return checkpoint.random_checkpoint(SHAPES[name], device, dtype, quantize, pack)

    monkeypatch.setattr(checkpoint, "load", load)
    # The default cache would take most of the card from any tests that share it.
    for name, check in Verifier("qwen3.5-9b", "cuda", requests=32, cache_tokens=1 << 17).checks().items():
        outcome = check()
        print(name, outcome)
        assert outcome.result != "fail", (name, outcome)
