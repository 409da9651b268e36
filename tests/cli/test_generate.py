"""`samebits generate`."""

import csv
import io
import json
import os
import sys
from dataclasses import replace

import pytest

import samebits as sb
from samebits.cli import batch
from tests.support.commands import PARAMS, SEEDED, read_results, user
from tests.support.prompts import MODEL

pytestmark = pytest.mark.large


@pytest.mark.real_model
def test_a_prompt_is_answered_through_the_chat_template(samebits):
    status, printed = samebits(
        "generate", "--model", MODEL, "What is the capital of France?", "--max-tokens", 12
    )
    assert status == 0 and "Paris" in printed.out


@pytest.mark.real_model
def test_a_drawn_seed_is_shown_and_repeats_the_text(samebits):
    words = ("generate", "--model", MODEL, "--raw", "Once", "--max-tokens", 4, "--temperature", 1)
    status, first = samebits(*words)
    assert status == 0 and first.err.split()[-2] == "seed"
    assert samebits(*words, "--seed", first.err.split()[-1])[1].out == first.out


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_a_bom_crlf_and_blank_lines_change_nothing(tiny, llm, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(batch, "WINDOW", 2)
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
        (b'{"prompt": "a", "x": %s}' % (b"[" * 100_000), "nested too deeply"),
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

    monkeypatch.setattr(batch, "WINDOW", 1)
    monkeypatch.setattr(sb.LLM, "submit", look_and_submit)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, printed = tiny("generate", "a", "b", "c", "--output", output, *SEEDED)
    assert (status, written) == (0, [0, 1, 2]) and "3/3" in printed.err


def test_every_format_gives_the_same_results(tiny, llm, tmp_path, monkeypatch):
    rows = [
        {"prompt": 'the "fox", again', "text": "mine", "n": 2},
        {"prompt": "two\nlines", "text": "", "n": 1},
    ]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "lines.txt").write_text(lines)
    (tmp_path / "array.json").write_text(json.dumps(rows, indent=2))
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write(lines)
    want = llm.chat([[user(row["prompt"])] for row in rows], [replace(PARAMS, n=2), PARAMS])
    with open(reading):
        for source in (*tmp_path.iterdir(), "-", f"/dev/fd/{reading}"):
            status, printed = tiny("generate", "--input", source, *SEEDED)
            got = read_results(printed.out)
            assert status == 0 and '"extra": text' in printed.err
            assert [(row["text"], row["logprobs"]) for row in got] == [(w.text, w.logprobs) for w in want]
            assert [row["extra"] for row in got] == [{"text": "mine"}, {"text": "mine"}, {"text": ""}]


def test_openai_batch_lines_run_as_their_endpoint_would(tiny, llm, tmp_path):
    bodies = {"chat/completions": {"messages": [user("the fox")]}, "completions": {"prompt": "the fox"}}
    lines = [
        json.dumps({"custom_id": url, "method": "POST", "url": f"/v1/{url}", "body": {"model": "m", **body}})
        for url, body in bodies.items()
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    got = read_results(tiny("generate", "--input", source, *SEEDED)[1].out)
    want = llm.chat([user("the fox")], PARAMS) + llm.generate("the fox", PARAMS)
    assert [row["custom_id"] for row in got] == list(bodies)
    assert [row["logprobs"] for row in got] == [done.logprobs for done in want]


def test_a_result_says_what_made_it(tiny, llm, tmp_path, monkeypatch):
    monkeypatch.setattr(sb.LLM, "revision", "c0ffee")
    assert tiny("generate", "a", "--output", tmp_path / "out", *SEEDED)[0] == 0
    (row,) = read_results((tmp_path / "out").read_text())
    assert (row["fingerprint"], row["revision"], row["format_version"]) == (llm.fingerprint, "c0ffee", 2)
    assert row["settings"] == {"max_tokens": 5, "temperature": 1, "seed": 2}
