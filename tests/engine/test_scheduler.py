"""The scheduler and its pages, against a stand-in for the device whose results arrive a step late."""

import math
import random
from collections import deque
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.engine.pages import PagePool
from samebits.engine.request import Request, SamplingParams
from samebits.engine.scheduler import PREFILL_DIVISOR, Decode, Prefill, Result, Scheduler
from tests.support.engines import paced

PAGES, PAGE_SIZE = 12, 4
CONTEXT = PAGES * PAGE_SIZE


def following(tokens):
    return hash(tuple(tokens)) % 23


def new_request(prompt, budget, stops=(), scored=False, **more):
    params = SamplingParams(prompt_logprobs=scored or not budget)
    return Request(prompt, params, min(budget, CONTEXT - len(prompt)), stops=frozenset(stops), **more)


class Device:
    """Its cache holds tokens, and its next token is a hash of all that a sequence's pages hold."""

    def __init__(self):
        self.cache, self.rows, self.rng = {}, {}, random.Random(0)

    def write(self, request, position, token):
        assert position < CONTEXT
        self.cache[request.pages[position // PAGE_SIZE], position % PAGE_SIZE] = token

    def pick(self, request, length):
        return following(self.cache[request.pages[i // PAGE_SIZE], i % PAGE_SIZE] for i in range(length))

    def prefill(self, chunks):
        """No chunk may read what another writes in the same step, so the last goes first."""
        results = []
        for request, start, end, scored, samples in reversed(chunks):
            for position, token in enumerate(request.span(start, end), start):
                self.write(request, position, token)
            if scored:
                results.append(Result(request, [], [self.pick(request, i + 1) for i in scored]))
            if samples:
                self.rows[request] = end, self.pick(request, end)
                results.append(Result(request, [self.rows[request][1]], [-1.0]))
        return results

    def decode(self, requests, form):
        """Like the runner, it keeps only the rows of the latest step."""
        drafts = form.drafts
        self.rows, results = {request: self.rows[request] for request in requests}, []
        for request, (length, token) in self.rows.items():
            for offset in range(drafts + 1):
                self.write(request, length + offset, "a wrong draft")
            tokens = []
            for _ in range(self.rng.choice([1, drafts + 1, self.rng.randint(1, drafts + 1)])):
                self.write(request, length, token)
                length += 1
                tokens.append(token := self.pick(request, length))
            self.rows[request] = length, token
            results.append(Result(request, tokens, [-1.0] * len(tokens), form=form))
        return results


def steps(scheduler):
    """Run to the end, yielding each step once it is sent."""
    device, in_flight = Device(), deque()
    while (step := scheduler.next_step()) or in_flight:
        if step:
            in_flight.append(device.prefill(*step) if isinstance(step, Prefill) else device.decode(*step))
            yield step
        if not step or len(in_flight) > 1:
            for result in in_flight.popleft():
                scheduler.accept(result)


def scheduling(requests, max_batch=4, chunk=8, pace=None):
    scheduler = Scheduler(PagePool(PAGES, PAGE_SIZE), max_batch, chunk, pace)
    for request in requests:
        scheduler.add(request)
    return scheduler


SHAPES = st.tuples(
    st.integers(0, 2), st.integers(1, 40), st.integers(0, 47), st.integers(0, 60), st.booleans()
)


@settings(max_examples=300)
@given(st.lists(SHAPES, max_size=16), st.integers(1, 5), st.integers(1, 16), st.booleans(), st.integers(0, 9))
def test_every_request_reads_its_own_tokens(shapes, max_batch, chunk, drafting, cancel_every):
    """Prompts of one kind share their start, pages are scarce, and some requests are cancelled."""
    requests = [
        new_request([i // 6 * kind for i in range(n)], budget, [stop], scored, caller=kind)
        for kind, n, budget, stop, scored in shapes
    ]
    scheduler = scheduling(requests, max_batch, chunk, paced(CONTEXT).free() if drafting else None)
    for count, step in enumerate(steps(scheduler), 1):
        assert len(scheduler.running) <= max_batch
        if isinstance(step, Prefill):
            assert sum(c.end - c.start for c in step.chunks) <= chunk
        if cancel_every and count % (5 * cancel_every) == 0:
            scheduler.finish(scheduler.running[0], "cancelled")

    assert scheduler.pool.free == PAGES
    for request in requests:
        want = list(request.prompt)
        for _ in range(request.budget):
            want.append(following(want))
            if want[-1] in request.stops:
                break
        scores = [
            following(want[:i]) for i in range(1, len(request.prompt)) if request.params.prompt_logprobs
        ]
        if request.finish_reason == "cancelled":
            want, scores = (
                want[: len(request.prompt + request.tokens)],
                scores[: len(request.prompt_logprobs)],
            )
        else:
            assert request.finish_reason == ("stop" if request.stops & set(request.tokens) else "length")
        assert (request.prompt + request.tokens, request.prompt_logprobs) == (want, scores)


def test_pages_are_taken_as_sequences_grow_and_the_latest_is_preempted():
    first, second = new_request([1] * 4, 40), new_request([2] * 4, 40)
    scheduler = scheduling([first, second])
    batches = [step.requests for step in steps(scheduler) if isinstance(step, Decode)]
    assert batches[0] == [first, second] and [first] in batches and batches[-1] == [second]
    assert scheduler.counts["preemptions"] == 1 and len(second.tokens) == 40


def test_cancelling_a_queue_compares_no_request_with_another():
    requests = [new_request([1], 1) for _ in range(2000)]
    scheduler = scheduling(requests)
    with (
        mock.patch.object(Request, "__eq__", side_effect=AssertionError),
        mock.patch.object(Request, "__hash__", object.__hash__),
    ):
        for request in reversed(requests):
            scheduler.finish(request, "cancelled")
    assert not scheduler.waiting


def test_a_long_prompt_does_not_starve_another_callers_sequence():
    scheduler = scheduling([new_request([1], 12, caller="chat")], chunk=4 * PREFILL_DIVISOR)
    running = steps(scheduler)
    next(running)
    scheduler.add(new_request([2] * 20, 1, caller="document"))
    assert [type(next(running)) for _ in range(10)] == [Prefill, Decode] * 5


def test_samples_of_one_prompt_share_its_pages_but_scopes_do_not():
    requests = [new_request([5] * 10, 2, scope=scope) for scope in (None, None, None, "apart")]
    list(steps(scheduling(requests, chunk=64)))
    assert [request.cached for request in requests] == [0, 8, 8, 0]


def test_the_prefix_unused_for_longest_is_evicted_from_its_end():
    prompts = [[1] * 17, [2] * 17, [1] * 17, [3] * 21, [1] * 17, [2] * 17]
    requests = [new_request(prompt, 1) for prompt in prompts]
    list(steps(scheduling(requests, max_batch=1)))
    assert [request.cached for request in requests] == [0, 0, 16, 0, 16, 8]


def test_equal_pages_after_unequal_ones_and_equal_hashes_do_not_match():
    pool = PagePool(4, 1)
    pages = pool.take(2)
    pool.publish(pool.publish(None, [-1], pages[0]), [7], pages[1])
    assert hash((-1,)) == hash((-2,))
    assert [len(pool.match(None, tokens)) for tokens in ([-1, 7], [-2, 7], [7])] == [2, 0, 0]


def test_a_step_of_several_tokens_is_cut_at_a_stop_the_budget_or_logits_that_are_not_finite():
    for budget, stops, last, reason in (
        (9, [6], -1, "stop"),
        (2, [], -1, "length"),
        (9, [], math.nan, "error"),
    ):
        scheduler = scheduling([request := new_request([1, 2, 3], budget, stops)])
        scheduler.next_step()
        scheduler.accept(Result(request, [5, 6, 7], [-1.0, -1.0, last]))
        assert (request.tokens, request.logprobs, request.finish_reason) == ([5, 6], [-1.0, -1.0], reason)
        assert scheduler.next_step() is None and scheduler.pool.free == PAGES
