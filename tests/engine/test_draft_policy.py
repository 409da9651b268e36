"""Which drafts a step gets, and what they can cost a request when they fail."""

import random

import pytest

from samebits.engine.draft_policy import COPY, PLAIN, DraftPolicy, DraftShape
from samebits.engine.request import Request, SamplingParams
from tests.support.engines import paced

TREES = {depth: DraftShape(2 * depth, True, COPY) for depth in (1, 3, 5)}
# A large dense model's costs in milliseconds, roughly.
COSTS = {PLAIN: 3.1, DraftShape(7): 3.3, DraftShape(15): 3.5, TREES[1]: 4.8, TREES[3]: 7.9, TREES[5]: 11.1}


def request_of(prompt, budget=1000):
    return Request(list(prompt), SamplingParams(), budget)


def slowdowns(policy, batch, accepted, text):
    """Each request's time over plain decoding's, with the policy a step ahead of the results."""
    (costs,), clock, ends, sent = policy.costs.values(), 0, {}, []
    while len(ends) < len(batch):
        if going := [request for request in batch if request.wanted > 0]:
            sent.append((going, policy.choose(going)))
            for request in going:
                request.pending += 1
        if len(sent) > 1 or not going:
            requests, form = sent.pop(0)
            clock += costs[form]
            for request in (request for request in requests if request not in ends):
                right = min(accepted(request), form.depth, request.budget - len(request.tokens) - 1)
                request.tokens += [text(request) for _ in range(1 + right)]
                request.pending -= 1
                policy.record(request, form, right, False)
                if len(request.tokens) == request.budget:
                    ends[request] = clock
    return [ends[request] / request.budget / costs[PLAIN] for request in batch]


def novel(request):
    novel.last = getattr(novel, "last", 1000) + 1
    return novel.last


def test_lookups_follow_the_match_and_the_load():
    policy, echo = paced(10**6), request_of([*range(40), *range(20)])
    chosen = [policy.choose([echo] * load).drafts for load in (1, 4, 5, 8, 9, 16, 17, 32, 33)]
    assert chosen == [15, 15, 7, 7, 3, 3, 1, 1, 0]
    assert policy.choose([request_of(range(40))]) == PLAIN


def test_the_copy_drafts_new_text_and_a_strong_match_takes_over():
    policy, request = DraftPolicy(10**6, {1: COSTS}), request_of(range(40))
    assert policy.choose([request]) == TREES[3]
    request.tokens += range(10)
    assert policy.choose([request]) == DraftShape(15)


def test_the_copy_stops_where_reading_a_long_cache_again_costs_more_than_it_saves():
    key_costs = {form: 3e-5 * (1 + 0.03 * form.drafts + form.depth * form.tree) for form in COSTS}
    policy, request = DraftPolicy(10**7, {1: COSTS}, key_costs), request_of(range(40))
    assert policy.choose([request]).source == COPY
    request.sent = 10**6
    assert policy.choose([request]) == PLAIN


@pytest.mark.parametrize("budget", [128, 300, 2000])
@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("text", [novel, lambda request: 5], ids=["new", "matching"])
@pytest.mark.parametrize("steeper", [1, 2, 4])
def test_drafts_that_are_never_right_cost_under_two_percent(budget, size, text, steeper):
    costs = {form: COSTS[PLAIN] + (cost - COSTS[PLAIN]) * steeper for form, cost in COSTS.items()}
    batch = [request_of([1], budget) for _ in range(size)]
    assert max(slowdowns(DraftPolicy(10**6, {8: costs}), batch, lambda request: 0, text)) < 1.02


def test_a_request_does_not_go_on_paying_for_its_neighbours_matches():
    policy = DraftPolicy(10**6, {8: {PLAIN: 1.0, DraftShape(3): 1.3}})
    loner, *echoes = batch = [request_of([1], 256) for _ in range(8)]
    times = slowdowns(policy, batch, lambda r: 3 * (r in echoes), lambda r: novel(r) if r is loner else 5)
    assert times[0] < 1.02 and max(times[1:]) < 1


@pytest.mark.parametrize(("size", "most"), [(1, 0.85), (8, 0.87)])
def test_the_allowance_leaves_a_good_copy_its_gain(size, most):
    """No runner-up is ever right here, so the best that any form can do is 0.78."""
    rng = random.Random(0)

    def accepted(request):
        return next(count for count in range(99) if rng.random() > 0.87)

    policy = DraftPolicy(10**6, {8: COSTS})
    batches = [[request_of([1], 128) for _ in range(size)] for _ in range(20)]
    times = [time for batch in batches for time in slowdowns(policy, batch, accepted, novel)]
    assert sum(times) / len(times) < most
