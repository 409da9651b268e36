"""The speculation benchmark counts and times what it says."""

from itertools import groupby

import pytest

from samebits.bench import speculation
from samebits.checkpoint import load
from samebits.engine.draft_policy import DraftShape
from samebits.engine.request import SamplingParams
from samebits.engine.runner import Runner
from tests.support.checkpoints import CPU
from tests.support.engines import save_model
from tests.support.prompts import MODEL

pytestmark = pytest.mark.large


@pytest.mark.real_model
@pytest.mark.xdist_group("real model")
def test_a_repetitive_answer_takes_fewer_steps_than_tokens(monkeypatch):
    monkeypatch.setattr(
        speculation, "PROMPTS", {"echo": ["Fix the spelling: The quick brown fox jumps over the lazy dgo."]}
    )
    (outcome,) = speculation.measure(
        MODEL, "auto", SamplingParams(max_tokens=16, seed=0, ignore_eos=True), DraftShape(3)
    )
    assert outcome.task == "echo" and 2 <= outcome.steps < outcome.tokens == 16


def test_step_times_force_each_form(tmp_path, monkeypatch):
    forms, decode = [], Runner.decode
    monkeypatch.setattr(Runner, "decode", lambda *step: (forms.append(step[-1]), decode(*step))[1])
    times, plain = speculation.step_times(
        load(save_model(tmp_path), CPU), [DraftShape(7), DraftShape(15)], 8, 12
    )
    assert min(*times, plain) > 0
    assert [form for form, _ in groupby(forms)] == [DraftShape(7), DraftShape(15), DraftShape(0)]


def test_futile_drafts_are_timed_at_each_batch_size(tmp_path):
    rows = list(speculation.futile_times(load(save_model(tmp_path), CPU), 3))
    assert [row[0] for row in rows] == [1, 8, 32] and min(map(min, rows)) > 0
