"""The suite of odd batch sizes and lengths, on a tiny model."""

import pytest

from samebits.bench import sizes, vllm
from samebits.bench.turns import Case
from tests.support.checkpoints import tiny_config


@pytest.mark.large
def test_each_case_has_its_figures_beside_those_of_vllm(monkeypatch):
    asked = {}

    def time_modes(model, given, free_bytes, prepare, modes):
        calls = []
        prepare(lambda prompts, tokens: calls.append((len(prompts), len(prompts[0]), tokens)), 50)()
        asked.update(vllm.keywords(model, modes[0], given), calls=set(calls))
        return {mode: [1.0, 2.0, 3.0, 4.0] for mode in modes}

    monkeypatch.setattr(sizes, "find_spec", lambda name: True)
    monkeypatch.setattr(sizes, "CACHE_TOKENS", 1024)
    monkeypatch.setattr(vllm, "time_modes", time_modes)
    options = {"compilation_config": {"mode": 0}}
    rows = list(sizes.measure("sizes", "tiny", tiny_config(), options, [Case(5, 7, 3), Case(3, 20, 4)]))
    assert [(row.case.split(", ", 1)[1], row.peers["vLLM"]) for row in rows] == [
        ("5 x 7, a step", 1),
        ("5 x 7, first token", 2),
        ("3 x 20, a step", 3),
        ("3 x 20, first token", 4),
    ]
    assert rows[1].time > 0 and rows[3].time > 0
    assert asked["calls"] >= {(5, 7, 1), (5, 7, 4), (3, 20, 1), (3, 20, 5)}
    assert (asked["max_num_seqs"], asked["max_model_len"]) == (5, 25)
    graphs = asked["compilation_config"]
    assert (graphs["decode_cudagraph_capture_request_sizes"], graphs["mode"]) == ([3, 5], 0)
