"""Ctrl-C at any point of any call, the interpreter's exit, and a fork."""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.checkpoint import load
from samebits.engine.latch import FORKED
from samebits.engine.worker import Task
from tests.support.checkpoints import read_tensors
from tests.support.engines import assert_idle, paused, tiny_llm

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]
PROMPT, PARAMS = [*range(40)], sb.SamplingParams(max_tokens=4, temperature=1.0, seed=3)
SOURCE = str(Path(sb.__file__).parent)
POINTS = 24


def interrupted(call, at):
    """Raise KeyboardInterrupt at instruction `at` of our code, or of the standard library's under it.

    Returns how many instructions ran. A finalizer is spared, since Python would swallow the error there.
    """
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if event == "call":
            frame.f_trace_opcodes = True
            path = frame.f_code.co_filename
            ours = path.startswith(SOURCE) or (frame.f_back.f_trace and "site-packages" not in path)
            return (
                trace
                if ours
                and not path.endswith(("weakref.py", "_weakrefset.py"))
                and frame.f_code.co_name != "_stop"
                else None
            )
        count += event == "opcode"
        if count == at:
            raise KeyboardInterrupt
        return trace

    # Python 3.12 reports instructions only if some frame has asked for them before the trace is set.
    sys._getframe().f_trace_opcodes = True
    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(None)
    return count


def points(call):
    """Seeded, and denser near the end, where a call posts its task and waits."""
    total, rng = interrupted(call, None), random.Random(0)
    return rng.choices(range(1, total), k=POINTS // 3) + rng.choices(range(total)[-300:], k=POINTS)


CALLS = {
    "generate": lambda llm: llm.generate([PROMPT, [5]], PARAMS),
    "score": lambda llm: llm.score([PROMPT]),
    "stream": lambda llm: list(llm.stream(PROMPT, PARAMS)),
    "submit": lambda llm: llm.submit(PROMPT, PARAMS).result(),
    "cancel": lambda llm: llm.submit(PROMPT, PARAMS, lambda update: None).cancel(),
    "beam_search": lambda llm: llm.beam_search(PROMPT, 2, 2),
    "stats": lambda llm: llm.stats(),
    "release_cache": lambda llm: llm.release_cache(),
    "retake_cache": lambda llm: llm.retake_cache(),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_any_point_changes_no_later_result(llm, name):
    def call():
        CALLS[name](llm)

    want, threads = llm.generate([PROMPT], PARAMS), set(threading.enumerate())
    # On a GPU, each new cache has its graphs captured again.
    for at in points(call)[:: 8 if name == "release_cache" and llm.device.type == "cuda" else 1]:
        llm.retake_cache()
        earlier = llm.submit(PROMPT, PARAMS)
        interrupted(call, at)
        llm.retake_cache()
        assert earlier.result() == llm.generate([PROMPT], PARAMS) == want, at
    llm.retake_cache()
    assert_idle(llm)
    assert set(threading.enumerate()) <= threads


def test_an_interrupted_update_changes_all_the_weights_or_none(folder, device):
    llm, old = tiny_llm(folder, device), read_tensors(folder)
    sets, results = [old, {name: tensor.flip(0) for name, tensor in old.items()}], []
    for tensors in sets:
        llm.update_weights(tensors)
        results.append(llm.generate([PROMPT], PARAMS))
    seen, now = set(), 1
    for at in points(lambda: llm.update_weights(sets[1])):
        earlier = llm.submit(PROMPT, PARAMS)
        interrupted(lambda other=sets[1 - now]: llm.update_weights(other), at)
        assert earlier.result() == results[now]
        before, now = now, results.index(llm.generate([PROMPT], PARAMS))
        seen.add(now == before)
    assert seen == {False, True}


def test_an_interrupted_close_can_be_finished(folder):
    model = load(folder, torch.device("cpu"))
    for at in points(sb.LLM(model).close)[::3]:
        llm = sb.LLM(model)
        interrupted(llm.close, at)
        llm.close()
        with pytest.raises(RuntimeError, match="closed"):
            llm.generate([PROMPT])


def test_an_interrupted_start_leaves_the_checkpoint_usable(folder):
    model = load(folder, torch.device("cpu"))
    want = sb.LLM(model).generate([PROMPT], PARAMS)
    for at in points(lambda: sb.LLM(model)):
        interrupted(lambda: sb.LLM(model), at)
    assert sb.LLM(model).generate([PROMPT], PARAMS) == want


@pytest.mark.parametrize("name", ["beam_search", "release_cache"])
def test_a_call_that_was_interrupted_while_it_waited_waits_again(llm, name):
    long = sb.SamplingParams(max_tokens=60, temperature=1.0, seed=1)
    want = llm.generate([PROMPT], long)
    with paused(llm):
        job = llm.submit(PROMPT, long)
        with mock.patch.object(Task, "wait", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            CALLS[name](llm)
    CALLS[name](llm)
    assert job.wait(0) and job.result() == want
    llm.retake_cache()


def test_after_an_update_fails_halfway_requests_are_refused_until_it_is_made_again(folder, device):
    llm, tensors = tiny_llm(folder, device), read_tensors(folder)
    want, update = llm.generate([PROMPT], PARAMS), sys.modules["samebits.checkpoint.update"]
    leaves, calls = update._leaves, itertools.count()

    def failing(value):
        if llm._state.unwritten and next(calls) == 5:
            raise MemoryError
        return leaves(value)

    with mock.patch.object(update, "_leaves", failing), pytest.raises(MemoryError):
        llm.update_weights({name: -tensor for name, tensor in tensors.items()})
    for partial in ({}, {"model.norm.weight": tensors["model.norm.weight"]}):
        llm.update_weights(partial)
        with pytest.raises(RuntimeError, match="update_weights failed partway"):
            llm.generate([PROMPT])
    llm.update_weights(tensors)
    assert llm.generate([PROMPT], PARAMS) == want


def test_closing_cancels_jobs_frees_the_weights_and_refuses_calls(folder, device):
    with tiny_llm(folder, device) as llm:
        embedding = weakref.ref(llm._checkpoint.weights.embedding)
        job = llm.submit([1], sb.SamplingParams(max_tokens=500, n=40))
    assert job.result()[-1].finish_reason == "cancelled" and embedding() is None
    for name in CALLS.keys() - {"stats"}:
        with pytest.raises(RuntimeError, match="closed"):
            CALLS[name](llm)


PROGRAM = """
import os, sys, threading, warnings
import samebits as sb

warnings.simplefilter("ignore")
llm, params = sb.LLM(sys.argv[1], "cpu", max_batch=1), sb.SamplingParams(max_tokens=3)


def in_child(function):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    try:
        print(function(), flush=True)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)


want = llm.generate([[1]], params)[0].logprobs
in_child(lambda: llm.generate([[1]], params)[0].logprobs == want)

forked = threading.Event()
job = llm.submit([1], params, lambda update: forked.wait())
in_child(lambda: llm.generate([[1]], params))
in_child(job.result)
forked.set()

def hear(update):
    if update.completion and update.index == samples - 1:
        print(update.completion.finish_reason)

# The many samples would take hours.
samples = 2 if sys.argv[2] == "normal" else 40_000
llm.submit([1], sb.SamplingParams(max_tokens=100, n=samples), hear)
llm.submit([1], sb.SamplingParams(max_tokens=500, n=40_000))
assert sys.argv[2] == "normal"
"""


@pytest.mark.parametrize(("ending", "status", "reason"), [("normal", 0, "length"), ("crash", 1, "cancelled")])
def test_forks_and_exits(folder, ending, status, reason):
    """A normal exit waits only for jobs that have a listener, and an uncaught exception for none."""
    command = [sys.executable, "-c", PROGRAM, folder, ending]
    ran = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert (ran.returncode, ran.stdout.splitlines()) == (status, ["True", FORKED, FORKED, reason]), ran.stderr
