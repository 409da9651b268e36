"""The tiny model of the engine's tests. One geometry and one `max_batch`, so that a GPU compiles once."""

import contextlib
import threading
from unittest import mock

import samebits as sb
from samebits.bench.policies import force
from samebits.engine.draft_policy import LOOKUP, DraftPolicy, estimate
from samebits.engine.drafters.base import chains
from samebits.ops.linear import packing_rule
from tests.support.checkpoints import TINY, save_tiny
from tests.support.prompts import mixed_params, random_prompts

VOCABULARY = TINY["vocab_size"]


def save_model(folder, family="qwen3", **overrides):
    return save_tiny(folder, family, eos_token_id=None, **overrides)


def tiny_llm(folder, device, speculate=False, **options):
    """Without drafts unless they are asked for, since a GPU would compile their kernels too."""
    return sb.LLM(folder, device, speculate=speculate, max_batch=32, **options)


def running_ahead(folder, device, speculate, **options):
    """A tiny LLM that runs a step ahead as a GPU's does, and that drafts even though drafts seldom pay."""
    llm = tiny_llm(folder, device, speculate=speculate, **options)
    llm.engine.loop.lookahead = 1
    if speculate:
        llm.engine.scheduler.policy = llm.engine.scheduler.policy.free()
    return llm


def packing_everything():
    """Inside, every BF16 matrix that loads is packed, however small and on any device."""
    return mock.patch.object(packing_rule, "worth_packing", return_value=True)


def always(llm, form, size=1):
    """Have every step of up to `size` sequences take that form."""
    force(llm, form, size)
    return llm


def paced(context):
    """A choice of lookups from estimated costs."""
    costs = {
        size: {form: estimate(size, form, 0.003, 0) for form in chains(LOOKUP, (0, 1, 3, 7, 15), size)}
        for size in (1, 2, 4, 8, 16, 32)
    }
    return DraftPolicy(context, costs)


@contextlib.contextmanager
def paused(llm):
    """Inside, every job submitted before has ended, and later ones wait."""
    held, released = threading.Event(), threading.Event()
    thread = threading.Thread(target=llm.engine.call, args=[lambda: (held.set(), released.wait())])
    thread.start()
    try:
        held.wait()
        yield
    finally:
        released.set()
        thread.join()


def is_idle(llm):
    stats, states = llm.stats(), llm.engine.scheduler.pool.states
    if states and states.allocator.free < states.allocator.pages:
        return False
    return (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.pages)


def assert_idle(llm):
    assert is_idle(llm), llm.stats()


def assert_rescoring_agrees(llm, completions):
    scores = llm.score([done.prompt_token_ids + done.token_ids for done in completions])
    for index, (score, done) in enumerate(zip(scores, completions, strict=True)):
        assert score[-len(done.logprobs) :] == done.logprobs, f"completion {index} differs when rescored"


def assert_alone_batched_and_rescored_agree(folder, device, **options):
    llm = sb.LLM(folder, device, **options, max_batch=3, cache_tokens=256, speculate=False)
    # The first sequence decodes across the end of a page and of Llama4's chunk.
    prompts = [list(range(28)), *random_prompts(3, VOCABULARY, 50)]
    params = mixed_params(len(prompts), 8)
    together = llm.generate(prompts, params)
    assert together == [llm.generate([prompt], p)[0] for prompt, p in zip(prompts, params, strict=True)]
    llm.engine.scheduler.chunk_tokens = 23
    assert_rescoring_agrees(llm, together)
