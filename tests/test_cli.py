import json
import sys

import pytest
import torch

from samebits import cli
from tests.support.prompts import MODEL

pytestmark = pytest.mark.large


@pytest.fixture
def samebits(monkeypatch, capsys):
    """Runs the command, and returns its exit status or message, and what it printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["samebits", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, capsys.readouterr()

    return run


@pytest.mark.real_model
def test_generate(samebits):
    status, printed = samebits(
        "generate", "--model", MODEL, "What is the capital of France?", "--max-tokens", 12
    )
    assert status == 0 and "Paris" in printed.out


@pytest.mark.real_model
def test_a_drawn_seed_is_shown_and_repeats_the_text(samebits):
    words = ("generate", "--model", MODEL, "--raw", "Once", "--max-tokens", 4, "--temperature", 1)
    _, first = samebits(*words)
    assert samebits(*words, "--seed", first.err.split()[-1])[1].out == first.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "--model", "./no/such/folder", "hi"], "no/such/folder"),
        (["generate", "--model", "x", "hi", "--top-p", 2], "top_p is 2.0"),
        (["generate", "--model", "x", "hi", "--device", "cuda:99"], "cuda:99"),
        (["bench", "lunar"], "suite is 'lunar'"),
        (["tune", "out.json", "--format", "int3"], "int3"),
    ],
)
def test_a_mistake_gets_one_line(samebits, words, message):
    status, _ = samebits(*words)
    assert status.startswith("samebits: ") and message in status and "\n" not in status


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_bench_says_that_it_needs_a_gpu(samebits):
    assert "no GPU" in samebits("bench")[0]


@pytest.mark.gpu
def test_bench_prints_a_table_and_writes_json(samebits, tmp_path, monkeypatch):
    from samebits.bench import attention

    monkeypatch.setattr(attention, "DECODES", [(1, 1024)])
    monkeypatch.setattr(attention, "find_spec", lambda name: None)
    status, printed = samebits("bench", "attention", "--json", tmp_path / "out.json")
    row, *_ = json.loads((tmp_path / "out.json").read_text())["measurements"]
    assert status == 0 and "decode 1 x 1024" in printed.out and "absent" in printed.out
    assert row["peers"]["XQA"] == "absent" and row["ratio"] == row["peers"]["cuDNN"] / row["time"]
