"""Which drafts a step gets."""

import pytest

from samebits.engine import pacing
from samebits.engine.pacing import PLAIN, Form
from samebits.engine.request import Request, SamplingParams
from tests.support.engines import paced


def test_drafts_follow_acceptance_and_load():
    pace, request = paced(10**6), Request([1], SamplingParams(), 1000)
    for _ in range(10):
        pacing.record(request, Form(7), 7)
    chosen = [pace.choose([request] * load).drafts for load in (1, 2, 3, 8, 9, 16, 17, 32, 33)]
    assert chosen == [31, 31, 15, 7, 3, 3, 1, 1, 0]
    for step in range(100):
        pacing.record(request, Form(31, True), step % 2)
    assert pace.choose([request]).tree
    for _ in range(100):
        pacing.record(request, Form(31, True), 0)
    assert pace.choose([request]) == PLAIN


@pytest.mark.parametrize("cost", [1.05, 1.2, 1.5, 2.0])
def test_drafts_that_are_never_right_cost_little_but_get_another_try(cost):
    pace = pacing.Pacing(10**6, {1: {PLAIN: 1.0, Form(1): min(cost, 1.35), Form(15, True): cost}})
    request, forms = Request([1], SamplingParams(), 10**4), []
    for _ in range(1000):
        forms.append(pace.choose([request]))
        pacing.record(request, forms[-1], 0)
    assert sum(pace.costs[1][form] for form in forms) < 1030 and set(forms[-200:]) != {PLAIN}
