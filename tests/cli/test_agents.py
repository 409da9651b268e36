"""Structured output, tools and reasoning in the commands."""

import csv
import io
import json
import re
import sys

import pytest

import samebits as sb
from tests.support.agents import PLACE, TOOLS, save_agent
from tests.support.commands import PARAMS, SEEDED, read_results, user

pytestmark = pytest.mark.large

CALL = {"tools": TOOLS, "tool_choice": TOOLS[0], "enable_thinking": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def llm(folder):
    return sb.LLM(folder, "cpu")


def test_the_options(tiny):
    status, printed = tiny("generate", "--raw", "a", "--json-schema", json.dumps(PLACE))
    assert status == 0 and list(json.loads(printed.out)) == PLACE["required"]
    assert re.fullmatch(r"\d{3}\n", tiny("generate", "--raw", "a", "--regex", r"\d{3}")[1].out)
    assert "prompt 1: regex cannot be made into a grammar" in tiny("generate", "a", "--regex", "(")[0]


def test_result_lines_have_calls_and_resume_only_under_the_same_choice(tiny, llm, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"messages": [user("a")], "response_format": {"type": "json_object"}, "max_tokens": 3}
    lines = [{"prompt": "a", **CALL}, {"url": "/v1/chat/completions", "body": body}]
    source.write_text("\n".join(map(json.dumps, lines)))
    run = ("generate", "--input", source, "--output", output, "--resume")
    assert tiny(*run)[0] == tiny(*run)[0] == 0
    called, structured = read_results(output.read_text())
    assert called["tool_calls"] == list(map(vars, llm.chat([user("a")], **CALL)[0].tool_calls)) != []
    assert structured["settings"]["json_schema"] == {"type": "object"} and "tool_calls" not in structured
    source.write_text("\n".join(map(json.dumps, [lines[0] | {"tool_choice": "required"}, lines[1]])))
    assert "its tool_choice is" in tiny(*run)[0]


def test_a_table_has_a_pattern_as_text_and_tools_as_json(tiny, tmp_path):
    with open(source := tmp_path / "in.csv", "w", newline="") as file:
        header = ["prompt", "regex", "tools", "tool_choice", "enable_thinking"]
        rows = [["a", "[1]", "", "", "false"], ["a", "", json.dumps(TOOLS), json.dumps(TOOLS[1]), "false"]]
        csv.writer(file).writerows([header, *rows])
    matched, called = read_results(tiny("generate", "--input", source)[1].out)
    assert (matched["text"], called["tool_calls"][0]["name"]) == ("1", "wait")


def test_chat_shows_reasoning_apart(tiny, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("the fox\n"))
    status, printed = tiny("chat", "--think", *SEEDED)
    (want,) = llm.chat([user("the fox")], PARAMS, enable_thinking=True)
    assert (status, printed.out) == (0, "\n") and want.reasoning and f"{want.reasoning}\n\n" in printed.err


def test_a_result_of_version_1_resumes_though_its_calls_are_now_fitted(tiny, llm, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    call = {"id": "1", "function": {"name": "find", "arguments": '{"days": 1}'}}
    messages = [user("the fox"), {"role": "assistant", "content": "", "tool_calls": [call]}, user("and")]
    ids = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids != llm.chat_prompt(messages)
    result = {"index": 0, "sample": 0, "text": "", "token_ids": [4], "logprobs": [-1.0]}
    line = json.dumps(result | {"finish_reason": "length", "seed": 0, "prompt_token_ids": ids}) + "\n"
    output.write_text(line)
    run = ("generate", "--input", source, "--output", output, "--resume")
    source.write_text(json.dumps({"messages": messages}))
    assert tiny(*run)[0] == 0 and output.read_text() == line
    source.write_text(json.dumps({"messages": [user("the dog"), *messages[1:]]}))
    assert "another input" in tiny(*run)[0]
