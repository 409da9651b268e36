"""Capturing CUDA graphs."""

import gc
from unittest import mock

import pytest
import torch

from samebits.engine import graphs


def test_no_garbage_is_collected_during_a_capture(device, monkeypatch):
    """The garbage holds an old graph, and the step makes enough objects to set off the collector."""
    if device.type == "cpu":
        monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    count, collections = torch.zeros(1, device=device), []
    count.add_(0)
    old = [graphs.capture({"old": lambda: count.add_(1)}, device)]

    def step():
        cycle = [old.pop()]
        cycle.append(cycle)
        del cycle
        before = gc.get_stats()
        kept = [[] for _ in range(10 * gc.get_threshold()[0])]
        collections.append(gc.get_stats() != before)
        count.add_(len(kept))

    graphs.capture({"new": step}, device)
    assert collections == [False] and gc.isenabled()


def test_a_capture_that_fails_leaves_the_collector_running(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    with pytest.raises(ZeroDivisionError):
        graphs.capture({"step": lambda: 1 / 0}, torch.device("cpu"))
    assert gc.isenabled()
