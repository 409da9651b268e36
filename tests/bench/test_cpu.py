import itertools

import pytest

from samebits.bench import cpu


@pytest.mark.large
@pytest.mark.real_model
def test_each_case_times_a_step_and_a_prefill_of_both_engines():
    ticks = itertools.count()
    step, prefill = cpu.measure("cpu", cpu.SMALL, [cpu.Case(2, 3, 1)], lambda: next(ticks))
    assert step.case.endswith("step at batch 2 after 3 tokens")
    assert (step.time, step.peers) == (0, {"transformers": 0})
    assert prefill.case.endswith("prefill of 2 x 3")
    assert (prefill.time, prefill.ratio) == (1e6, 1)
