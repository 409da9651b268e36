"""Which drafts a step gets."""

import pytest

from samebits.engine import draft_policy
from samebits.engine.draft_policy import PLAIN, DraftShape
from samebits.engine.request import Request, SamplingParams
from tests.support.engines import paced


def test_drafts_follow_acceptance_and_load():
    pace, request = paced(10**6), Request([1], SamplingParams(), 1000)
    for _ in range(10):
        draft_policy.record(request, DraftShape(7), 7)
    chosen = [pace.choose([request] * load).drafts for load in (1, 2, 3, 8, 9, 16, 17, 32, 33)]
    assert chosen == [31, 31, 15, 7, 3, 3, 1, 1, 0]
    for step in range(100):
        draft_policy.record(request, DraftShape(31, True), step % 2)
    assert pace.choose([request]).tree
    for _ in range(100):
        draft_policy.record(request, DraftShape(31, True), 0)
    assert pace.choose([request]) == PLAIN


@pytest.mark.parametrize("cost", [1.05, 1.2, 1.5, 2.0])
def test_drafts_that_are_never_right_cost_little_but_get_another_try(cost):
    pace = draft_policy.DraftPolicy(
        10**6, {1: {PLAIN: 1.0, DraftShape(1): min(cost, 1.35), DraftShape(15, True): cost}}
    )
    request, forms = Request([1], SamplingParams(), 10**4), []
    for _ in range(1000):
        forms.append(pace.choose([request]))
        draft_policy.record(request, forms[-1], 0)
    assert sum(pace.costs[1][form] for form in forms) < 1030 and set(forms[-200:]) != {PLAIN}
