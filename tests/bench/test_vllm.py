"""The processes that time vLLM's modes, around engines that only note what they are asked."""

import os
import time
from itertools import groupby
from pathlib import Path

import pytest

from samebits.bench import vllm
from samebits.bench.steps import BATCHES
from samebits.integrations.vllm import WORKER

pytestmark = pytest.mark.large
MODEL = vllm.Model({}, None, 100, 10 << 30, 1024)
DEFAULT, INVARIANT, PLUGIN = vllm.MODES


def start_noting(model, mode, given, folder):
    def note(event):
        with Path(given["log"]).open("a") as log:
            log.write(f"{mode}: {event}\n")

    def generate(prompts, tokens):
        if tokens == 1:
            note("timed")
            if mode == given.get("dies"):
                os._exit(1)
        time.sleep(tokens * 1e-4)

    if mode == given.get("raises"):
        raise RuntimeError("no memory")
    note("started")
    return generate


def time_noting(tmp_path, free_bytes, **given):
    """The figures, and the events with repeats dropped."""
    # A spawned process finds the function by this name, which is not the one that pytest gives the module.
    from tests.bench.test_vllm import start_noting

    results = vllm.time_modes(MODEL, {"log": str(tmp_path / "log"), **given}, free_bytes, start_noting)
    return results, [event for event, _ in groupby((tmp_path / "log").read_text().splitlines())]


@pytest.mark.slow
def test_those_that_fit_start_together_and_are_timed_in_turn(tmp_path):
    results, events = time_noting(tmp_path, 40 << 30)
    assert sorted(events[:2]) == sorted([f"{DEFAULT}: started", f"{INVARIANT}: started"])
    assert events[2:] == [
        f"{DEFAULT}: timed",
        f"{INVARIANT}: timed",
        f"{PLUGIN}: started",
        f"{PLUGIN}: timed",
    ]
    assert [len(times) for times in results.values()] == [len(BATCHES) + 1] * 3


def test_failures_lose_only_their_own_figures(tmp_path, capfd):
    results, _ = time_noting(tmp_path, 80 << 30, raises=DEFAULT, dies=INVARIANT)
    assert results[DEFAULT] == results[INVARIANT] == vllm.FAILED
    assert len(results[PLUGIN]) == len(BATCHES) + 1
    assert "RuntimeError: no memory" in capfd.readouterr().err


def test_given_keywords_add_to_ours():
    given = {"compilation_config": {"mode": 0}, "max_num_seqs": 64}
    keywords = vllm.keywords(MODEL, PLUGIN, given)
    assert keywords["compilation_config"]["mode"] == 0
    assert keywords["compilation_config"]["decode_cudagraph_capture_request_sizes"] == list(BATCHES)
    assert (keywords["max_num_seqs"], keywords["worker_cls"], keywords["load_format"]) == (
        64,
        WORKER,
        "dummy",
    )
    assert "worker_cls" not in vllm.keywords(MODEL, INVARIANT, given)
