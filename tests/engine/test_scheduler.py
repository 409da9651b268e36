"""The scheduler and its pages, against a stand-in for the device whose results arrive a step late."""

import math
import random
from collections import deque
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.engine.groups import RELEASED, CacheGroup, PagePool
from samebits.engine.pages import PageAllocator
from samebits.engine.request import Request, SamplingParams
from samebits.engine.scheduler import PREFILL_DIVISOR, Decode, Prefill, Result, Scheduler
from samebits.models.reach import Reach
from tests.support.engines import paced

PAGES, PAGE_SIZE = 12, 4
CONTEXT = PAGES * PAGE_SIZE
FULL = Reach()


def following(tokens):
    return hash(tuple(tokens)) % 23


def new_request(prompt, budget, stops=(), scored=False, **more):
    params = SamplingParams(prompt_logprobs=scored or not budget)
    return Request(prompt, params, min(budget, CONTEXT - len(prompt)), stops=frozenset(stops), **more)


def new_pool(*stores, pages=PAGES, ahead=1):
    """Each store is a list of reaches, whose groups share an allocator."""
    groups = []
    for reaches in stores or [[FULL]]:
        allocator = PageAllocator(pages * len(reaches))
        groups += [CacheGroup(allocator, reach, PAGE_SIZE) for reach in reaches]
    return PagePool(groups, pages, PAGE_SIZE, ahead)


class Device:
    """A slot of its cache holds the group that wrote it, and all the tokens that its key depends on.

    So a query fails if a page that it can see was released, was reused, or is another prefix's.
    """

    def __init__(self, pool):
        self.groups, self.cache, self.rows, self.rng = pool.groups, {}, {}, random.Random(0)

    def slot(self, request, index, position):
        page = request.tables[index][position // PAGE_SIZE]
        assert page != RELEASED
        return self.groups[index].allocator, page, position % PAGE_SIZE

    def write(self, request, position, known):
        assert position < CONTEXT
        for index in range(len(self.groups)):
            self.cache[self.slot(request, index, position)] = index, known[: position + 1]

    def pick(self, request, known):
        """The token after `known`, whose last query reads every key that it sees."""
        last = len(known) - 1
        for index, group in enumerate(self.groups):
            window, chunk = group.reach.window or CONTEXT, group.reach.chunk or CONTEXT
            for key in range(max(last - window + 1, last // chunk * chunk), last + 1):
                assert self.cache[self.slot(request, index, key)] == (index, known[: key + 1])
        return following(known)

    def prefill(self, chunks):
        """Chunks run in any order, so each must find its keys both before and after the others write."""
        for request, start, *_ in chunks:
            self.write(request, start, request.span(0, start + 1))
            self.pick(request, request.span(0, start + 1))
        for request, start, end, *_ in chunks:
            for position in range(start, end):
                self.write(request, position, request.span(0, end))
        results = []
        for request, start, end, scored, samples, _ in chunks:
            picks = {i: self.pick(request, request.span(0, i + 1)) for i in range(start, end)}
            if scored:
                results.append(Result(request, [], [picks[i] for i in scored]))
            if samples:
                self.rows[request] = [*request.span(0, end), picks[end - 1]]
                results.append(Result(request, [picks[end - 1]], [-1.0]))
        return results

    def decode(self, requests, form):
        """Like the runner, it keeps only the rows of the latest step."""
        drafts = form.drafts
        self.rows, results = {request: self.rows[request] for request in requests}, []
        for request, known in self.rows.items():
            for offset in range(drafts + 1):
                self.write(request, len(known) - 1 + offset, ["a wrong draft"])
        for request, known in self.rows.items():
            count = self.rng.choice([1, drafts + 1, self.rng.randint(1, drafts + 1)])
            for _ in range(count):
                self.write(request, len(known) - 1, known)
                known.append(self.pick(request, known))
            results.append(Result(request, known[-count:], [-1.0] * count, form=form))
        return results


def steps(scheduler, lookahead=1):
    """Run to the end, yielding each step once it is sent."""
    device, in_flight = Device(scheduler.pool), deque()
    while (step := scheduler.next_step()) or in_flight:
        if step:
            in_flight.append(device.prefill(*step) if isinstance(step, Prefill) else device.decode(*step))
            yield step
        if not step or len(in_flight) > lookahead:
            for result in in_flight.popleft():
                scheduler.accept(result)


def scheduling(requests, max_batch=4, chunk=8, pace=None, pool=None):
    scheduler = Scheduler(pool or new_pool(), max_batch, chunk, pace)
    for request in requests:
        scheduler.add(request)
    return scheduler


SHAPES = st.tuples(
    st.integers(0, 2), st.integers(1, 40), st.integers(0, 47), st.integers(0, 60), st.booleans()
)


REACHES = st.one_of(
    st.just(FULL), st.builds(Reach, window=st.integers(1, 14)), st.builds(Reach, chunk=st.integers(1, 14))
)
STORES = st.lists(st.lists(REACHES, min_size=1, max_size=3), min_size=1, max_size=2)
POOLS = st.one_of(
    st.builds(new_pool),
    *[
        st.builds(
            lambda s, p, a: new_pool(*s, pages=p, ahead=a), STORES, st.integers(2, 12), st.integers(1, 3)
        )
    ]
    * 2,
    st.builds(lambda r, p: new_pool([r], pages=p), REACHES, st.integers(2, 12)),
)


@settings(max_examples=500)
@given(
    st.lists(SHAPES, max_size=16),
    POOLS,
    st.integers(1, 5),
    st.integers(1, 24),
    st.booleans(),
    st.integers(0, 9),
    st.integers(0, 1),
)
def test_every_request_reads_its_own_tokens(
    shapes, pool, max_batch, chunk, drafting, cancel_every, lookahead
):
    """Prompts of one kind share their start, pages are scarce, and some requests are cancelled."""
    context = pool.longest(CONTEXT)
    assert context >= pool.pages * PAGE_SIZE
    requests = []
    for kind, length, budget, stop, scored in shapes:
        prompt = [i // 6 * kind for i in range(min(length, context - 1))]
        requests.append(new_request(prompt, min(budget, context - len(prompt)), [stop], scored, caller=kind))
    scheduler = scheduling(requests, max_batch, chunk, paced(context).free() if drafting else None, pool)
    for count, step in enumerate(steps(scheduler, lookahead), 1):
        assert len(scheduler.running) <= max_batch
        if isinstance(step, Prefill):
            assert sum(c.end - c.start for c in step.chunks) <= chunk
        if cancel_every and count % (5 * cancel_every) == 0:
            scheduler.finish(scheduler.running[0], "cancelled")

    assert pool.free == pool.pages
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


def test_equal_pages_after_unequal_ones_do_not_match():
    """A window of one page needs only the last of a prefix, whose key still stands for all of it."""
    prompts = [[1] * 4 + [7] * 5, [2] * 4 + [7] * 5, [7] * 5, [1] * 4 + [7] * 5]
    requests = [new_request(prompt, 1) for prompt in prompts]
    list(steps(scheduling(requests, max_batch=1, pool=new_pool([Reach(window=4)]))))
    assert [request.cached for request in requests] == [0, 0, 0, 8]


def test_a_window_holds_only_its_own_pages():
    request, pool = new_request([1] * 30, 18), new_pool([FULL, Reach(window=5)])
    held = [
        [sum(page != RELEASED for page in table) for table in request.tables]
        for step in steps(scheduling([request], pool=pool))
        if isinstance(step, Decode)
    ]
    assert [max(counts) for counts in zip(*held, strict=True)] == [12, 3]


def test_a_hit_ends_where_every_group_still_has_its_pages():
    """The window's pages of the long prompt's start are evicted, but the full group's are not."""
    full, window = (
        CacheGroup(PageAllocator(PAGES), FULL, PAGE_SIZE),
        CacheGroup(PageAllocator(4), Reach(window=5), PAGE_SIZE),
    )
    prompt, pool = list(range(41)), PagePool([full, window], PAGES, PAGE_SIZE, 1)
    requests = [new_request(prompt[:length], 1) for length in (41, 41, 37, 13, 23)]
    list(steps(scheduling(requests, max_batch=1, pool=pool)))
    assert [request.cached for request in requests] == [0, 40, 36, 0, 12]


def test_a_group_resumes_only_where_all_that_it_can_see_is_cached():
    prefixes, found = "abcdefg", {}
    for reach in (FULL, Reach(window=9), Reach(chunk=12)):
        (group,) = new_pool([reach]).groups
        for prefix in "abdef":
            group.commit(prefix, *group.allocator.take(1))
        found[reach] = sorted(group.match(prefixes))
    assert list(found.values()) == [[0, 1, 2], [0, 1, 2, 5, 6], [0, 1, 2, 4, 5, 6]]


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
