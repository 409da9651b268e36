import pytest

import samebits as sb
from samebits import checkpoint
from samebits.bench.turns import Case
from tests.support.checkpoints import CPU, tiny_config


@pytest.mark.large
def test_each_kind_of_answer_is_timed_beside_generate():
    pytest.importorskip("fastapi")
    from samebits.bench import server

    llm = sb.LLM(server.with_words(checkpoint.random_checkpoint(tiny_config(), CPU)), cache_tokens=1024)
    assert llm.generate([[1]], sb.SamplingParams(max_tokens=1))[0].text.startswith(" w")
    rows = list(server.measure("server", "tiny", llm, [Case(2, 4, 3)]))
    assert [row.case.removeprefix("tiny, 2 at once, ") for row in rows] == [
        "whole, each later token",
        "streamed, each later token",
        "whole, first token",
        "streamed, first token",
    ]
    assert all(row.time > 0 and row.peers["LLM"] > 0 for row in rows[2:])
