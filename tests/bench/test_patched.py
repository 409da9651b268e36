"""The `transformers` suite runs, on a tiny shape."""

import pytest

from samebits.bench import patched
from tests.support.checkpoints import tiny_config


@pytest.mark.large
def test_each_case_is_timed_beside_transformers(monkeypatch):
    monkeypatch.setitem(patched.SHAPES, patched.MODEL, tiny_config())
    monkeypatch.setattr(patched, "REPEATS", 1)
    monkeypatch.setattr(patched, "STEPS", 2)
    measured = list(patched.transformers_suite("transformers", "cpu"))
    assert [m.case.rpartition(" at ")[2] for m in measured] == list(patched.CASES)
    assert all(list(m.peers) == ["transformers"] for m in measured)
