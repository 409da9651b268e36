"""Submitting, streaming and cancelling, and what a fault leaves behind."""

import gc
import threading
import weakref
from dataclasses import replace
from unittest import mock

import pytest

import samebits as sb
from tests.support.engines import assert_idle, paused, tiny_llm

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]
SHORT = sb.SamplingParams(max_tokens=6, temperature=1.0, seed=1, n=2, top_logprobs=2)
LONG = sb.SamplingParams(max_tokens=500)


def test_a_stream_adds_up_to_the_completions(llm):
    updates = list(llm.stream([1, 2], SHORT))
    for want in llm.generate([[1, 2]], SHORT):
        own = [update for update in updates if update.index == want.index]
        assert [update.completion for update in own] == [None] * 5 + [want]
        for field in ("token_ids", "logprobs", "top_logprobs"):
            assert [x for update in own for x in getattr(update, field)] == getattr(want, field)


def test_closing_a_stream_frees_its_pages(llm):
    before, stream = llm.stats().generated_tokens, llm.stream([1], LONG)
    next(stream)
    stream.close()
    with paused(llm):
        assert_idle(llm)
    assert llm.stats().generated_tokens - before < 400


def test_cancelling_ends_running_and_waiting_samples(llm):
    updates, begun = [], threading.Event()
    job = llm.submit([1], replace(LONG, n=40), lambda update: (updates.append(update), begun.set()))
    begun.wait()
    assert llm.stats()[:2] == (32, 8)
    job.cancel()
    job.cancel()
    assert [done.finish_reason for done in job.result()] == ["cancelled"] * 40
    assert [update.completion for update in updates if update.completion] == job.result()
    assert_idle(llm)


def test_jobs_wait_out_a_pause(llm):
    with paused(llm):
        kept, dropped = llm.submit([1, 2], SHORT), llm.submit([1, 2], SHORT)
        dropped.cancel()
        assert not kept.wait(0.05) and llm.stats().waiting == 2
    assert kept.result() == llm.generate([[1, 2]], SHORT)
    assert [done.finish_reason for done in dropped.result()] == ["cancelled"] * 2


@pytest.mark.parametrize("call", [lambda llm: llm.generate([[1]]), lambda llm: llm.release_cache()])
def test_a_failing_callback_ends_only_its_own_job(llm, call):
    other, faulty = llm.submit([1, 2], SHORT), llm.submit([1], LONG, lambda update: call(llm))
    with pytest.raises(RuntimeError, match="on_update cannot wait"):
        faulty.result()
    assert other.result() == llm.generate([[1, 2]], SHORT)
    assert_idle(llm)


def test_a_failed_step_is_reported_and_leaves_no_prefix(llm):
    prompt, updates = [*range(100)], []
    with mock.patch.object(llm.engine.runner, "prefill", side_effect=MemoryError):
        assert llm.submit(prompt, SHORT, updates.append).wait(10)
        with pytest.raises(MemoryError):
            list(llm.stream(prompt))
    assert [update.completion.finish_reason for update in updates] == ["error"] * 2
    assert llm.generate([prompt], SHORT)[0].cached_tokens == 0
    assert_idle(llm)


def test_bad_submissions_are_named(llm):
    for arguments, message in (
        (([],), "prompt has 0 tokens"),
        (([1], {}), "params is"),
        (([1], None, 3), "on_update"),
        (([1], sb.SamplingParams(stop=["a"])), "no tokenizer"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            llm.submit(*arguments)


@pytest.mark.parametrize("fails", [False, True])
def test_an_idle_llm_is_freed_without_the_cycle_collector_though_its_job_is_kept(folder, device, fails):
    llm = tiny_llm(folder, device)
    gc.collect()
    gc.disable()
    try:
        job = llm.submit([1], SHORT, lambda update, llm=llm: 1 / (not fails))
        assert job.wait() and (job.error is not None) == fails
        freed, thread = threading.Event(), llm.engine.loop.worker._thread
        weakref.finalize(llm.engine.runner, freed.set)
        del llm
        assert freed.wait(60)
        thread.join(60)
        assert not thread.is_alive()
    finally:
        gc.enable()
