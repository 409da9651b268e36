import inspect
import io
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits import cli
from samebits.cli import generate
from samebits.cli.options import EngineOptions
from tests.support.prompts import MODEL
from tests.support.talker import save_talker

pytestmark = pytest.mark.large
SEEDED = ("--max-tokens", 5, "--temperature", 1, "--seed", 2)
PARAMS = sb.SamplingParams(max_tokens=5, temperature=1, seed=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def llm(folder):
    return sb.LLM(folder, "cpu")


@pytest.fixture
def tiny(samebits, folder):
    """Runs a command on the tiny model."""
    return lambda command, *words: samebits(command, "--model", folder, "--device", "cpu", *words)


def user(text):
    return {"role": "user", "content": text}


def read_results(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda row: (row["index"], row["sample"]))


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
        (["generate", "--model", "x"], "either prompts or --input"),
        (["generate", "--model", "x", "--input", "no-such.txt"], "no-such.txt"),
        (["generate", "--model", "x", "hi", "--output", "no/such/out.jsonl"], "a folder that exists"),
        (["chat", "--model", "x", "--max-batch", 0], "max_batch is 0"),
        (["verify", "--model", "./no/such/folder"], "no/such/folder"),
        (["bench", "lunar"], "suite is 'lunar'"),
        (["tune", "out.json", "--format", "int3"], "int3"),
    ],
)
def test_a_mistake_gets_one_line(samebits, words, message):
    status, _ = samebits(*words)
    assert status.startswith("samebits: ") and message in status and "\n" not in status


def test_every_argument_of_the_engine_is_an_option():
    assert inspect.signature(EngineOptions).parameters.keys() == inspect.signature(sb.LLM).parameters.keys()


def test_the_options_reach_the_engine(tiny, folder):
    words = ("--dtype", "float16", "--kv-dtype", "int8", "--speculate", "auto", "--no-prefix-cache")
    with mock.patch("samebits.cli.options.LLM", wraps=sb.LLM) as made:
        status, printed = tiny("generate", "the", "fox", "--raw", *words, *SEEDED)
    want = sb.LLM(folder, "cpu", torch.float16, "int8").generate(["the", "fox"], PARAMS)
    assert (status, printed.out) == (0, f"{want[0].text}\n\n{want[1].text}\n")
    assert (made.call_args.kwargs["speculate"], made.call_args.kwargs["prefix_cache"]) == ("auto", False)


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_a_bom_crlf_and_blank_lines_change_nothing(tiny, llm, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(generate, "WINDOW", 2)
    prompts = ["the fox", " naïve\u2028dog ", "home"]
    lines = (
        [json.dumps({"prompt": p}, ensure_ascii=False) for p in prompts] if suffix == ".jsonl" else prompts
    )
    want = llm.chat([[user(prompt)] for prompt in prompts], PARAMS)
    results = []
    for name, text in {
        "clean": "\n".join(lines),
        "messy": "\ufeff" + "\r\n\r\n \r\n".join([*lines, ""]),
    }.items():
        source, output = tmp_path / f"{name}{suffix}", tmp_path / f"{name}.out"
        source.write_bytes(text.encode())
        assert tiny("generate", "--input", source, "--output", output, *SEEDED)[0] == 0
        results.append(read_results(output.read_text()))
    assert results[0] == results[1]
    assert [(row["text"], row["logprobs"]) for row in results[0]] == [(w.text, w.logprobs) for w in want]


def test_json_lines_carry_ids_and_settings(tiny, llm, tmp_path):
    rows = [{"id": "a", "prompt": [4, 5], "n": 2, "max_tokens": 9}, {"id": 7, "messages": [user("hi")]}]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    got = read_results(tiny("generate", "--input", source, *SEEDED)[1].out)
    want = llm.generate([[4, 5]], replace(PARAMS, n=2, max_tokens=9)) + llm.chat([user("hi")], PARAMS)
    assert [(row["index"], row["sample"], row["id"]) for row in got] == [(0, 0, "a"), (0, 1, "a"), (1, 0, 7)]
    assert [row["token_ids"] for row in got] == [done.token_ids for done in want]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not JSON"),
        (b'"hi"', "must be an object"),
        (b'{"prompt": "a", "messages": []}', "either"),
        (b'{"prompt": "a", "temprature": 1}', "'temprature' is not a field"),
        (b'{"prompt": "a", "top_p": 2}', "top_p is 2"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": null}', "prompt must be a string"),
        (b'{"prompt": [9999]}', "token id 9999"),
        (b'{"prompt": "%s"}' % (b"0" * 600), "context 512"),
        (b'{"messages": [{"role": "system", "content": "a"}]}', "cannot speak last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_anything_runs(tiny, tmp_path, line, message):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b'{"prompt": "fine"}\n\n' + line)
    output.write_text("earlier")
    status, _ = tiny("generate", "--input", source, "--output", output, "--overwrite")
    assert status.startswith(f"samebits: {source}, line 3: ") and message in status
    assert output.read_text() == "earlier"


def test_a_file_is_replaced_only_when_asked_and_never_the_input(tiny, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("the fox")
    output.write_text("earlier")
    words = ("generate", *SEEDED, "--input", source, "--output")
    assert "--overwrite" in tiny(*words, output)[0] and output.read_text() == "earlier"
    assert "is the input" in tiny(*words, source, "--overwrite")[0] and source.read_text() == "the fox"
    assert tiny(*words, output, "--overwrite")[0] == 0 and len(read_results(output.read_text())) == 1


def test_each_result_is_on_disk_before_the_next_starts(tiny, tmp_path, monkeypatch):
    output, written, submit = tmp_path / "out.jsonl", [], sb.LLM.submit

    def look_and_submit(*arguments):
        written.append(len(read_results(output.read_text())))
        return submit(*arguments)

    monkeypatch.setattr(generate, "WINDOW", 1)
    monkeypatch.setattr(sb.LLM, "submit", look_and_submit)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, printed = tiny("generate", "a", "b", "c", "--output", output, *SEEDED)
    assert (status, written) == (0, [0, 1, 2]) and "3/3" in printed.err


def test_chat_keeps_its_history_until_cleared(tiny, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("the fox\n\nand then\n/clear\nthe fox\n"))
    status, printed = tiny("chat", "--system", "Be brief.", *SEEDED)
    opening = [{"role": "system", "content": "Be brief."}, user("the fox")]
    (first,) = llm.chat(opening, PARAMS)
    (second,) = llm.chat([*opening, {"role": "assistant", "content": first.text}, user("and then")], PARAMS)
    assert (status, printed.out) == (0, f"{first.text}\n{second.text}\n{first.text}\n")


def test_chat_on_a_terminal_survives_a_turn_that_is_too_long(tiny, llm, monkeypatch):
    typed = io.StringIO(f"{'0' * 600}\nthe fox\n")
    monkeypatch.setattr(typed, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", typed)
    status, printed = tiny("chat", *SEEDED)
    assert status == 0 and "That turn is dropped" in printed.err
    assert printed.out == f"> > {llm.chat([user('the fox')], PARAMS)[0].text}\n> "


def verdicts(table):
    return dict(re.findall(r"│ (\S.*?) +│ (pass|fail|skip) ", table))


def test_verify_passes(samebits, folder, device):
    status, printed = samebits(
        "verify", "--model", folder, "--device", device, "--requests", 6, "--speculate", folder
    )
    results = verdicts(printed.out)
    assert results.pop("Without CUDA graphs") == ("pass" if device.type == "cuda" else "skip")
    assert status == 0 and len(results) >= 10 and set(results.values()) == {"pass"}, printed.out


def test_verify_fails_on_one_changed_bit(tiny, monkeypatch):
    score = sb.LLM.score

    def off_by_a_bit(*arguments):
        scores = score(*arguments)
        scores[2][-1] = math.nextafter(scores[2][-1], 0)
        return scores

    monkeypatch.setattr(sb.LLM, "score", off_by_a_bit)
    status, printed = tiny("verify", "--requests", 4, "--speculate", "off")
    assert status.startswith("samebits: 2 of ") and "request 2, token 47" in printed.out
    failed = [name for name, result in verdicts(printed.out).items() if result == "fail"]
    assert failed == ["Rescoring", "Beam search"]


def test_serve_answers_on_loopback_and_stops_when_interrupted(folder, llm):
    from tests.support.serving import COMPLETIONS, Address

    command = [sys.executable, "-m", "samebits", "serve", "--model", folder, "--device", "cpu", "--port", "0"]
    environment = os.environ | {"SAMEBITS_API_KEY": "secret"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            server = Address(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", ready)[1]))
            asked = {"model": str(folder), "prompt": "the", "max_tokens": 5, "seed": 2}
            assert server.call(COMPLETIONS, asked).status == 401
            answer = server.call(COMPLETIONS, asked, {"Authorization": "Bearer secret"}).json
            assert answer["choices"][0]["text"] == llm.generate(["the"], PARAMS)[0].text
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()


def test_serve_finds_mistakes_before_it_loads_a_model(samebits):
    pytest.importorskip("tests.support.serving")
    words = ("serve", "--model", "./no/such/folder")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in samebits(*words, "--port", taken.getsockname()[1])[0]
    assert "not empty" in samebits(*words, "--api-key", "")[0]
    assert "max_queue is 0" in samebits(*words, "--max-queue", 0)[0]


def test_only_serve_needs_the_extra():
    code = "import sys; sys.modules.update(fastapi=None, uvicorn=None, prometheus_client=None)\n"
    code += "import samebits; assert 'samebits.server' not in sys.modules\n"
    code += "from samebits.cli import main; main()"
    ended = subprocess.run(
        [sys.executable, "-c", code, "serve", "--model", "x"], capture_output=True, text=True
    )
    assert ended.stderr == "samebits: serve needs fastapi, which pip install 'samebits[server]' adds\n"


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
