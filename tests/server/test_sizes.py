"""The limits on what a body may hold, and on the size of a reply."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.serving import CHAT, COMPLETIONS, serving

from samebits.server import json_text  # isort: skip
from samebits.server.bodies import Whole  # isort: skip

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

USER = {"role": "user", "content": "hi"}
TEXTS = st.text('"\\[{a\u2028', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.just("choices"), inner),
    max_leaves=12,
)


def items(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(items, value.values()))
    return 1 + sum(map(items, value)) if isinstance(value, list) else int(isinstance(value, str))


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_items_are_counted_exactly_and_pieces_add_up_to_the_whole(value):
    text, count = json.dumps(value).encode(), items(value)
    assert json_text.has_more_items(text, count - 1) and not json_text.has_more_items(text, count)
    with mock.patch.object(json_text, "SLICE", 2):
        assert b"".join(json_text.dump_long({"choices": [value]})) == json_text.dump({"choices": [value]})


def test_no_call_encodes_more_than_a_slice():
    answer = {"choices": [{"logprobs": {"tokens": ["a"] * 10_000}}] * 10}
    with mock.patch.object(json_text, "_encode", wraps=json_text._encode) as encode:
        assert json.loads(b"".join(json_text.dump_long(answer))) == answer
    assert max(len(call.args[0]) for call in encode.call_args_list) == json_text.SLICE


@pytest.mark.parametrize(
    ("path", "make"),
    [
        (COMPLETIONS, lambda: b'{"prompt":[%b[]]}' % (b"[]," * 2_790_000)),
        (COMPLETIONS, lambda: b'{"prompt":[%b""]}' % (b'"",' * 2_790_000)),
        (COMPLETIONS, lambda: b'{%b"prompt":"a"}' % b"".join(b'"%x":0,' % i for i in range(800_000))),
        (CHAT, lambda: b'{"messages":[%b{}]}' % (b'{"role":"user","content":""},' * 289_000)),
    ],
)
def test_a_body_of_too_many_items_is_refused_unparsed(server, path, make):
    with mock.patch.object(Whole, "model_validate_json") as parse:
        got = server.call(path, make())
    assert got.status == 400 and "at most 200000 strings" in got.json["error"]["message"] and not parse.called


def test_brackets_and_quotes_in_text_are_not_items(server):
    assert server.call(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "user": '[{"\\' * 300_000}).status == 200


def test_an_error_does_not_quote_a_long_name_whole(server):
    got = server.call(COMPLETIONS, {"prompt": "a", "x" * 100_000: 1})
    assert got.status == 400 and len(got.text) < 3000


def test_the_default_limit_refuses_a_huge_reply_before_any_work(server, llm):
    with mock.patch.object(llm, "submit") as submit:
        got = server.call(COMPLETIONS, {"prompt": [1] * 500, "n": 256, "echo": True, "logprobs": 20})
    assert (got.status, got.json["error"]["code"]) == (400, "reply_too_large") and not submit.called


@pytest.fixture(scope="module")
def small(llm):
    with serving(llm, max_reply_tokens=100, max_reply_logprobs=60) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "largest", "field"),
    [
        (COMPLETIONS, {"prompt": [[1] * 20] * 2, "n": 2, "max_tokens": 5}, "max_tokens"),
        (COMPLETIONS, {"prompt": [1] * 20, "n": 2, "logprobs": 5, "max_tokens": 5}, "logprobs"),
        (COMPLETIONS, {"prompt": [[1] * 15] * 2, "echo": True, "logprobs": 1, "max_tokens": 0}, "logprobs"),
        (
            CHAT,
            {"messages": [USER], "n": 2, "logprobs": True, "top_logprobs": 5, "max_tokens": 5},
            "top_logprobs",
        ),
    ],
)
def test_the_largest_reply_is_given_and_one_token_more_is_refused(small, path, largest, field):
    assert small.call(path, largest).status == 200
    error = small.call(path, largest | {"max_tokens": largest["max_tokens"] + 1}).json["error"]
    assert (error["code"], error["param"]) == ("reply_too_large", field)


def test_an_echo_of_long_tokens_counts_by_its_characters(small, llm, monkeypatch):
    monkeypatch.setattr("samebits.server.orders.ECHO_CHARACTERS", 1)
    asked = {"prompt": llm.tokenizer.encode(" the" * 30), "max_tokens": 1}
    assert [small.call(COMPLETIONS, asked | {"echo": echo}).status for echo in (False, True)] == [200, 400]


def test_a_chat_with_no_max_tokens_ends_where_its_reply_is_full(small, llm):
    asked = {"messages": [USER], "n": 2, "ignore_eos": True}
    plain, scored = (
        small.call(CHAT, asked | more).json for more in ({}, {"logprobs": True, "top_logprobs": 5})
    )
    assert plain["usage"]["completion_tokens"] == 100 - 2 * len(llm.chat_prompt([USER]))
    assert scored["usage"]["completion_tokens"] == 10
    assert {choice["finish_reason"] for choice in plain["choices"] + scored["choices"]} == {"length"}
