"""The serving suite: its workload, its clock and figures, and its rows beside a stand-in for vLLM."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from samebits.bench import ops, report, serving, traffic, vllm
from samebits.bench.traffic import Arrival, Load, Workload
from samebits.llm import LLM
from tests.support.checkpoints import tiny_config

TINY = Workload([Load(1000, 2)], [Load(50, 3), Load(200, 4)], (2, 24), (8, 16))


def test_the_workload_is_seeded_mixed_and_fits_every_engine():
    workload = serving.WORKLOAD
    context = vllm.keywords(vllm.Model({}, None, 1000, 0, 0), "vLLM", {})["max_model_len"]
    assert workload.prompt_tokens[1] + workload.answer_tokens[1] <= context
    for load in workload.timed:
        arrivals = workload.arrivals(load, 1000)
        assert arrivals == workload.arrivals(load, 1000)
        assert len(arrivals) / arrivals[-1].at == pytest.approx(load.rate, rel=0.05)
        for lengths, (least, most) in (
            ([len(arrival.prompt) for arrival in arrivals], workload.prompt_tokens),
            ([arrival.tokens for arrival in arrivals], workload.answer_tokens),
        ):
            assert least <= min(lengths) < 2 * least and most / 2 < max(lengths) <= most
    # No request finds another's pages in a prefix cache.
    loads = (*workload.warm_up, *workload.timed)
    starts = [tuple(arrival.prompt[:16]) for load in loads for arrival in workload.arrivals(load, 1000)]
    assert len(set(starts)) == len(starts)


def test_a_request_that_is_sent_late_is_timed_from_its_planned_arrival():
    async def stream(prompt, tokens):
        if prompt == [0]:
            time.sleep(0.1)
        yield tokens

    _, late = asyncio.run(traffic.replay(stream, [Arrival(0, [0], 2), Arrival(0.02, [1], 2)]))
    assert late[0] >= 0.08


def test_a_request_does_not_wait_for_earlier_answers():
    second_sent = asyncio.Event()

    async def stream(prompt, tokens):
        if prompt == [1]:
            second_sent.set()
        await asyncio.wait_for(second_sent.wait(), 10)
        yield tokens

    first, _ = asyncio.run(traffic.replay(stream, [Arrival(0, [0], 2), Arrival(0.02, [1], 2)]))
    assert first[0] >= 0.019


def test_a_short_answer_is_an_error():
    async def stream(prompt, tokens):
        yield tokens - 1

    with pytest.raises(RuntimeError, match="for 3 tokens got 2"):
        asyncio.run(traffic.replay(stream, [Arrival(0, [0], 3)]))


def test_tokens_that_come_together_share_one_gap():
    figures = traffic.figures([[1, 2, 3], [3, 9, 9, 9], [5, 9]])
    assert dict(zip(traffic.FIGURES, (figure / 1e6 for figure in figures), strict=True)) == pytest.approx(
        {
            "first token, median": 3,
            "first token, p99": 4.96,
            "per token, median": 2,
            "per token, p99": 3.96,
            "gap between tokens, median": 2.5,
            "gap between tokens, p99": 5.94,
        }
    )


def test_vllm_gets_our_sizes_its_own_graphs_and_the_users_options(monkeypatch):
    monkeypatch.setattr(serving, "measure", lambda suite, name, config, options: options)
    given = vllm.serving_options(64, ops.run("serving", {"compilation_config": {"mode": 0}}))
    keywords = vllm.keywords(vllm.Model({}, None, 100, 0, 8, 1000), "vLLM", given)
    assert (keywords["max_num_seqs"], keywords["kv_cache_memory_bytes"]) == (64, 8000)
    assert keywords["compilation_config"] == {
        "mode": 0,
        "decode_cudagraph_capture_request_sizes": None,
        "prefill_cudagraph_capture_token_sizes": None,
    }


def start_noting(model, mode, given, folder):
    async def stream(prompt, tokens):
        with Path(given["log"]).open("a") as log:
            print(json.dumps([prompt, tokens]), file=log)
        for _ in range(tokens):
            await asyncio.sleep(0.001)
            yield 1

    return stream


@pytest.mark.large
@pytest.mark.parametrize("installed", [False, True])
def test_a_tiny_model_and_its_peer_get_the_same_requests(installed, monkeypatch, tmp_path):
    # A spawned process finds the function by this name, which is not the one that pytest gives the module.
    from tests.bench.test_serving import start_noting

    ours, astream, log = [], LLM.astream, tmp_path / "log"

    def noted(llm, prompt, params):
        ours.append(json.dumps([prompt, params.max_tokens]))
        return astream(llm, prompt, params)

    monkeypatch.setattr(LLM, "astream", noted)
    monkeypatch.setattr(serving, "find_spec", lambda name: installed)
    monkeypatch.setattr(serving, "PEERS", ("vLLM",))
    monkeypatch.setattr(serving, "MAX_BATCH", 4)
    monkeypatch.setattr(vllm, "start_streaming", start_noting)
    rows = list(serving.measure("serving", "tiny", tiny_config(), {"log": str(log)}, TINY, 1024))
    assert [row.case for row in rows] == [
        f"tiny (random weights, no speculation), {rate} requests/s, {figure}"
        for rate in (50, 200)
        for figure in traffic.FIGURES
    ]
    assert len(ours) == 9 and all(row.time > 0 for row in rows)
    saved = json.loads(json.dumps(report.as_json(rows, None)))["measurements"]
    if installed:
        assert sorted(log.read_text().splitlines()) == sorted(ours)
        assert all(row["ratio"] == row["peers"]["vLLM"] / row["time"] for row in saved)
    else:
        assert all(row["peers"] == {"vLLM": report.ABSENT} for row in saved)
