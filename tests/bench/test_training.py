"""The `training` suite runs, on a tiny shape."""

import pytest

from samebits.bench import training
from tests.support.checkpoints import tiny_config


@pytest.mark.large
def test_each_model_is_timed_beside_transformers(monkeypatch):
    for name, family in zip(training.MODELS, ("llama", "qwen3"), strict=True):
        monkeypatch.setitem(training.SHAPES, name, tiny_config(family))
    for name, value in {"WARMUPS": 0, "REPEATS": 1, "BATCH": 2, "TOKENS": 32}.items():
        monkeypatch.setattr(training, name, value)
    measured = list(training.training_suite("training", "cpu"))
    assert [m.case.split()[0] for m in measured] == list(training.MODELS)
    assert all(m.ratio > 0 and len(m.memory) == 2 for m in measured)
