"""The scheduler, against a stand-in for the device whose results arrive a step late."""

import math

from hypothesis import given
from hypothesis import strategies as st

from samebits.engine.pages import PagePool
from samebits.engine.request import Request, SamplingParams
from samebits.engine.scheduler import Result, Scheduler

PAGES, PAGE_SIZE = 12, 4


def admitted(budget, stops=()):
    request = Request([1, 2, 3], SamplingParams(), budget, stops=frozenset(stops))
    scheduler = Scheduler(PagePool(PAGES, PAGE_SIZE), 2, 8)
    scheduler.add(request)
    scheduler.next_prefill()
    return scheduler, request


@given(
    st.lists(st.tuples(st.integers(2, 24), st.integers(0, 24), st.integers(0, 30)), max_size=20),
    st.integers(1, 5),
    st.integers(1, 16),
)
def test_every_request_finishes_on_pages_of_its_own(shapes, max_batch, chunk):
    """The stand-in's token is its count so far, so a request stops after a known number."""
    requests = [
        Request([0] * n, SamplingParams(), budget, stops=frozenset([stop])) for n, budget, stop in shapes
    ]
    scheduler = Scheduler(PagePool(PAGES, PAGE_SIZE), max_batch, chunk)
    for request in requests:
        scheduler.add(request)
    late = []
    while True:
        chunks = scheduler.next_prefill()
        assert sum(end - start for _, start, end in chunks) <= chunk
        batch = [] if chunks else scheduler.next_decode()
        step = [c.request for c in chunks] + batch
        pages = [page for request in step for page in request.pages]
        assert len(step) <= max_batch and len(set(pages)) == len(pages)
        assert all(len(r.pages) * PAGE_SIZE >= r.prefilled + r.issued - 1 for r in step)
        if not step and not late:
            break
        results = [Result(r, [], [-1.0] * (end - start)) for r, start, end in chunks if not r.budget]
        results += [Result(r, [r.issued], [-1.0]) for r in step if r.issued]
        for result in late:
            scheduler.accept(result)
        late = results

    assert scheduler.pool.free == PAGES
    for request, (n, budget, stop) in zip(requests, shapes, strict=True):
        stops = 0 < stop <= budget
        assert request.tokens == list(range(1, 1 + (stop if stops else budget)))
        assert len(request.logprobs) == (len(request.tokens) if budget else n - 1)
        assert request.finish_reason == ("stop" if stops else "length")


def test_a_step_of_several_tokens_is_cut_at_a_stop_or_at_the_budget():
    for (scheduler, request), tokens in ((admitted(9, [6]), [5, 6]), (admitted(3), [5, 6, 7])):
        scheduler.accept(Result(request, [5, 6, 7, 8], [-1.0] * 4))
        assert request.tokens == tokens and len(request.logprobs) == len(tokens)
        assert scheduler.next_decode() == []


def test_logits_that_are_not_finite_end_the_request():
    scheduler, request = admitted(9)
    scheduler.accept(Result(request, [5, 6], [-1.0, math.nan]))
    assert (request.tokens, request.finish_reason, scheduler.pool.free) == ([5], "error", PAGES)
