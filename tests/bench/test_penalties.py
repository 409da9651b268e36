"""The suite that times a step with penalties."""

from unittest import mock

import pytest

from samebits.bench.penalties import step_times
from samebits.bench.steps import REPEATS
from samebits.bench.turns import Case
from samebits.ops import penalties
from tests.support.engines import save_model, tiny_llm

pytestmark = pytest.mark.large


def test_only_one_side_has_its_logits_processed(tmp_path):
    llm = tiny_llm(save_model(tmp_path), "cpu")
    with mock.patch.object(penalties, "process", wraps=penalties.process) as process:
        times = step_times(llm, Case(batch=2, prompt_tokens=4, steps=3))
    # Each repeat has a run of one token, and a run of one token and then the steps.
    assert len(times) == 2 and process.call_count == REPEATS * (1 + 1 + 3)
