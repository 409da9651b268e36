"""The speculation benchmark counts and times what it says."""

import pytest

from samebits.bench import speculation
from samebits.checkpoint import load
from samebits.engine.request import SamplingParams
from samebits.engine.runner import Runner
from tests.support.checkpoints import CPU
from tests.support.prompts import MODEL

pytestmark = pytest.mark.large


@pytest.mark.real_model
@pytest.mark.xdist_group("real model")
def test_a_repetitive_answer_takes_fewer_steps_than_tokens(monkeypatch):
    monkeypatch.setattr(
        speculation, "PROMPTS", {"echo": ["Fix the spelling: The quick brown fox jumps over the lazy dgo."]}
    )
    (outcome,) = speculation.measure(MODEL, "auto", SamplingParams(max_tokens=16, seed=0, ignore_eos=True))
    assert outcome.task == "echo" and 2 <= outcome.steps < outcome.tokens == 16


def test_step_times_force_the_longest_drafts(folder, monkeypatch):
    sizes, decode = set(), Runner.decode
    monkeypatch.setattr(Runner, "decode", lambda *step: (sizes.add(step[-1]), decode(*step))[1])
    assert min(speculation.step_times(load(folder, CPU), 8, 24)) > 0
    assert sizes == {0, 7}
