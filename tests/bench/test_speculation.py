"""The speculation benchmark counts and times what it says."""

import re
from itertools import groupby

import pytest

from samebits.bench import acceptance, default_settings, speculation, steps, trained_drafters
from samebits.checkpoint import load
from samebits.engine.draft_policy import DraftShape
from samebits.engine.request import SamplingParams
from samebits.engine.runner import Runner
from tests.support.checkpoints import CPU, tiny_config
from tests.support.engines import save_model
from tests.support.prompts import MODEL
from tests.support.talker import save_talker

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


@pytest.fixture
def on_cpu(monkeypatch):
    for module in (acceptance, default_settings, trained_drafters):
        monkeypatch.setattr(module, "pick_device", lambda device: CPU)


def test_a_model_that_drafts_for_itself_has_an_acceptance_of_one(tmp_path, monkeypatch, on_cpu):
    monkeypatch.setattr(acceptance, "OPEN_PROMPTS", {"chat": ["Hello"]})
    folder = str(save_talker(tmp_path))
    greedy, auto, sampled, _ = (row.case for row in acceptance.measure("acceptance", folder, folder, 12))
    assert "chat at 0, model, 3 deep, acceptance 1.000" in greedy and "chat at 0, auto" in auto
    assert "chat at 1, model, 3 deep, acceptance 1.000" in sampled


def test_default_settings_are_timed_at_the_acceptance_asked_for(monkeypatch, on_cpu):
    for module, name, value in (
        (steps, "PROMPT_TOKENS", 8),
        (steps, "STEPS", 64),
        (steps, "REPEATS", 1),
        (default_settings, "TOKENS", 24),
    ):
        monkeypatch.setattr(module, name, value)
    rows = list(default_settings.measure("default-settings", "tiny", tiny_config(), 0.9, [1, 2]))
    found = [re.search(r"acceptance (\S+), a token at batch (\d)", row.case) for row in rows]
    assert [match[2] for match in found] == ["1", "2"] and float(found[0][1]) == pytest.approx(0.9, abs=0.05)


def test_rounds_are_timed_with_each_trained_drafter(on_cpu):
    rows = trained_drafters.measure("trained-drafters", "tiny", tiny_config(num_hidden_layers=4), 8, 3)
    assert [row.case.split(", ")[1] for row in rows] == ["EAGLE-3", "DFlash"]
