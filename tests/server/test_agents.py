"""Tools, structured output, reasoning and the Responses API, through the openai package."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from unittest import mock

import pytest

import samebits as sb
from samebits import json_schema
from samebits.engine.runner import Runner
from samebits.grammar import GrammarCompiler
from samebits.server import compiling, json_text, logprobs, samples, tokens
from samebits.server.clients import REPLY_SIZE
from samebits.server.response_bodies import ResponsesBody
from tests.support.agents import PLACE, TOOLS, USER, save_agent, tool
from tests.support.engines import tiny_llm
from tests.support.serving import CHAT, COMPLETIONS, NAME, PATIENCE, serving, wait_until

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

RESPONSES = "/v1/responses"
FLAT = [{"type": "function", **each["function"], "strict": True} for each in TOOLS]


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tiny_llm(save_agent(tmp_path_factory.mktemp("agent")), "cpu", speculate="lookup")


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm) as address:
        yield address


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def thinking(llm):
    """Settings under which the model reasons for a few tokens."""
    bias = {llm.tokenizer.convert_tokens_to_ids("</think>"): 4}
    return {"seed": 0, "logit_bias": bias, "chat_template_kwargs": {"enable_thinking": True}}


def test_parse_gives_the_librarys_answer_after_its_reasoning(client, llm, thinking):
    got = client.chat.completions.parse(
        model=NAME, messages=[USER], response_format=Verdict, extra_body=thinking
    )
    message = got.choices[0].message
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    params = sb.SamplingParams(temperature=1, seed=0, logit_bias=thinking["logit_bias"], json_schema=schema)
    (want,) = llm.chat([USER], params, enable_thinking=True)
    assert message.parsed == Verdict.model_validate_json(want.text)
    assert message.reasoning_content == message.reasoning == want.reasoning != ""
    assert got.usage.completion_tokens_details.reasoning_tokens == want.reasoning_tokens > 0


def test_json_object_and_regex(server):
    asked = {
        "max_tokens": 6,
        "seed": 0,
        "reasoning_effort": "none",
        "response_format": {"type": "json_object"},
    }
    assert server.call(CHAT, {"messages": [USER], **asked}).json["choices"][0]["message"]["content"][0] == "{"
    choices = server.call(COMPLETIONS, {"prompt": "a", "regex": "yes|no", "n": 8, "seed": 0}).json["choices"]
    assert {(choice["text"], choice["finish_reason"]) for choice in choices} == {
        ("yes", "stop"),
        ("no", "stop"),
    }


def agent_run(client, streamed=False):
    """Three turns of calls, each of which goes back into the chat with its result."""
    messages = [USER]
    asked = {
        "model": NAME,
        "tools": TOOLS,
        "seed": 5,
        "reasoning_effort": "none",
        "parallel_tool_calls": False,
    }
    for choice in (TOOLS[0], "required", TOOLS[1]):
        asked |= {"messages": messages, "tool_choice": choice}
        if streamed:
            with client.chat.completions.stream(**asked) as stream:
                (got,) = stream.get_final_completion().choices
        else:
            (got,) = client.chat.completions.create(**asked).choices
        (call,) = got.message.tool_calls
        assert got.finish_reason == "tool_calls" and not got.message.content
        messages = [
            *messages,
            got.message,
            {"role": "tool", "tool_call_id": call.id, "content": call.id[-4:]},
        ]
    calls = [message.tool_calls[0] for message in messages[1::2]]
    return [(call.id, call.function.name, call.function.arguments) for call in calls]


def test_a_seeded_agent_run_is_the_same_alone_streamed_and_under_load(client, server):
    alone = agent_run(client)
    assert alone[0][1] == "find" and list(json.loads(alone[0][2])) == PLACE["required"]
    assert alone[2][1:] == ("wait", "{}") and len({each[0] for each in alone}) == 3
    load = [{"prompt": "a" * i, "max_tokens": 80, "n": 2, "ignore_eos": True} for i in (1, 40)]
    load.append({"prompt": "b", "regex": "[a-z ]{90}", "max_tokens": 90})
    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(server.call, COMPLETIONS, body) for body in load]
        runs = [pool.submit(agent_run, client, streamed) for streamed in (False, True)]
        assert [run.result() for run in runs] == [alone] * 2
        assert [other.result().status for other in others] == [200] * 3


def test_parallel_calls_have_their_places_in_a_stream(server, llm):
    # The model would rather make another call than end, until it runs out of tokens.
    end = llm.tokenizer.convert_tokens_to_ids("<|im_end|>")
    asked = {"messages": [USER], "tools": TOOLS[1:], "tool_choice": "required", "reasoning_effort": "none"}
    asked |= {"max_tokens": 90, "seed": 0, "logit_bias": {end: -100}}
    (whole,) = server.call(CHAT, asked).json["choices"]
    events = server.call(CHAT, asked | {"stream": True}).events[:-1]
    sent = [
        call for event in events for call in json.loads(event)["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert sent == [{"index": i, **call} for i, call in enumerate(whole["message"]["tool_calls"])]
    assert len(sent) > 1 and whole["finish_reason"] == "length"


def test_responses_are_the_chats_answers_whole_and_streamed(client, thinking):
    asked = {
        "model": NAME,
        "instructions": "Be",
        "input": "hi",
        "text_format": Verdict,
        "extra_body": thinking,
    }
    whole = client.responses.parse(**asked, include=["message.output_text.logprobs"])
    chat = client.chat.completions.parse(
        model=NAME,
        messages=[{"role": "system", "content": "Be"}, USER],
        response_format=Verdict,
        logprobs=True,
        extra_body=thinking,
    )
    reasoning, message = whole.output
    assert (whole.status, whole.output_parsed) == ("completed", chat.choices[0].message.parsed)
    assert reasoning.content[0].text == chat.choices[0].message.reasoning
    assert [e.logprob for e in message.content[0].logprobs] == [
        e.logprob for e in chat.choices[0].logprobs.content
    ]
    assert whole.usage.total_tokens == chat.usage.total_tokens
    with client.responses.stream(**asked) as stream:
        events = list(stream)
        assert stream.get_final_response().output_parsed == whole.output_parsed
    for kind, want in (("output_text", whole.output_text), ("reasoning_text", reasoning.content[0].text)):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == want


def test_every_event_has_the_fields_that_openai_declares(server, thinking):
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for more, last in (
        ({"tools": FLAT, "tool_choice": {"type": "function", "name": "find"}}, "completed"),
        ({"max_output_tokens": 40, "ignore_eos": True}, "incomplete"),
    ):
        text = server.call(RESPONSES, {"input": "hi", "stream": True, **thinking, **more}).text
        lines = [event.split("\n") for event in text.split("\n\n")[:-1]]
        events = [adapter.validate_json(data.removeprefix("data: ")) for _, data in lines]
        assert [f"event: {event.type}" for event in events] == [name for name, _ in lines]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert events[-1].type == f"response.{last}" and events[-1].response.output == done and len(done) == 2


def test_a_responses_output_goes_back_as_input(client, llm, thinking):
    asked = {"model": NAME, "tools": FLAT, "extra_body": thinking}
    first = client.responses.create(**asked, input=[USER], tool_choice={"type": "function", "name": "find"})
    reasoning, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    with mock.patch.object(llm, "submit", wraps=llm.submit) as submit:
        client.responses.create(**asked, input=[USER, *first.output, result], max_output_tokens=1)
    calls = [sb.ToolCall(call.call_id, "find", json.loads(call.arguments))]
    answer = {"role": "assistant", "reasoning": reasoning.content[0].text, "tool_calls": calls}
    messages = [USER, answer, {"role": "tool", "content": "sun"}]
    assert submit.call_args.args[0] == llm.chat_prompt(messages, tools=TOOLS, enable_thinking=True)


def test_tokenize_and_detokenize(server, llm):
    text = "the 猫<|im_end|>"
    got = server.call("/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert got["tokens"] == llm.tokenizer.encode(text) and got["token_strs"][-1] == "<|im_end|>"
    assert (got["count"], got["max_model_len"]) == (len(got["tokens"]), llm.context)
    bare = server.call("/tokenize", {"prompt": text, "add_special_tokens": False}).json["tokens"]
    assert server.call("/detokenize", {"model": NAME, "tokens": bare}).json == {"prompt": text}
    assert server.call("/detokenize", {"tokens": []}).json == {"prompt": ""}
    chat = server.call("/tokenize", {"messages": [USER], "tools": TOOLS}).json
    assert chat["tokens"] == llm.chat_prompt([USER], tools=TOOLS)
    assert server.call("/tokenize", {"prompt": "0" * 600}).json["count"] == 601


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


HUGE_CALL = {"id": "1", "function": {"name": "f", "arguments": json.dumps([[]] * 300_000)}}


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        (CHAT, {"response_format": schema_format({"type": "thing"})}, "response_format", "Invalid type"),
        (CHAT, {"response_format": schema_format({"const": "a" * 300_000})}, "response_format", "too large"),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": {}}, "json_schema", "only one"),
        (CHAT, {"regex": "(", "stream": True}, "regex", "unclosed"),
        (CHAT, {"regex": "a", "ignore_eos": True}, "ignore_eos", "cannot go with regex"),
        (CHAT, {"tools": [tool("f", {"not": {}}, strict=True)]}, "tools", "not"),
        (CHAT, {"tools": [tool("a b", {})]}, "tools[0].function.name", "pattern"),
        (CHAT, {"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "must be"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0]", "tool_call_id"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [HUGE_CALL]}]},
            "messages",
            "at most 200000",
        ),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "stores nothing"),
        (
            RESPONSES,
            {"input": [{**USER, "content": [{"type": "input_image"}]}]},
            "input[0].content",
            "only text",
        ),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0]", "must have call_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools", "only functions"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format",
            "grammar",
        ),
        (
            RESPONSES,
            {"tools": [FLAT[0] | {"parameters": {"maximum": 1e999}}]},
            "tools[0].parameters",
            "finite",
        ),
        (RESPONSES, {"tools": FLAT, "tool_choice": FLAT[0] | {"x": 1e999}}, "tool_choice", "finite"),
        (RESPONSES, {"input": "0" * 600}, "input", "tokens"),
        ("/tokenize", {}, None, "either prompt or messages"),
        ("/detokenize", {"tokens": [1, 9999]}, "tokens", "token id 9999"),
    ],
)
def test_refusals(server, path, body, field, words):
    usual = {CHAT: {"messages": [USER]}, RESPONSES: {"input": "hi"}}.get(path, {})
    got = server.call(path, usual | body)
    assert (got.status, got.json["error"]["param"]) == (400, field) and words in got.json["error"]["message"]


def test_slow_grammars_leave_threads_for_other_requests(server):
    released, compile_now = threading.Event(), GrammarCompiler._compile

    def slow(*arguments):
        assert released.wait(PATIENCE)
        return compile_now(*arguments)

    with mock.patch.object(GrammarCompiler, "_compile", slow), ThreadPoolExecutor(45) as pool:
        try:
            waiting = [
                pool.submit(server.call, COMPLETIONS, {"prompt": "a", "regex": "b"}) for _ in range(45)
            ]
            wait_until(lambda: len(server.app.state.clients.exchanges) == 45)
            assert server.call(COMPLETIONS, {"prompt": "a", "n": 8, "max_tokens": 1}).status == 200
        finally:
            released.set()
        assert {each.result().json["choices"][0]["text"] for each in waiting} == {"b"}


@contextlib.contextmanager
def regexes_held():
    """Inside, no pattern finishes compiling. It yields the sources of those that have begun."""
    released, compile_now, begun = threading.Event(), GrammarCompiler._compile, []

    def held(compiler, source, field, answer):
        if field == "regex":
            begun.append(source)
            released.wait()
        return compile_now(compiler, source, field, answer)

    with mock.patch.object(GrammarCompiler, "_compile", held):
        try:
            yield begun
        finally:
            released.set()


def test_quick_and_invalid_grammars_do_not_wait_for_slow_ones(server):
    with ThreadPoolExecutor(12) as pool, regexes_held() as begun:
        waiting = [pool.submit(server.call, COMPLETIONS, {"prompt": "a", "regex": "b"}) for _ in range(12)]
        wait_until(lambda: len(begun) == 12)
        for schema, status in (({"const": 1}, 200), ({"type": "thing"}, 400)):
            assert server.call(COMPLETIONS, {"prompt": "a", "json_schema": schema}).status == status
    assert {each.result().json["choices"][0]["text"] for each in waiting} == {"b"}


def test_no_more_is_compiled_for_a_client_that_left(server):
    cancel = mock.patch.object(samples.Samples, "cancel", autospec=True, side_effect=samples.Samples.cancel)
    with cancel as cancelled, regexes_held() as begun:
        with server.send(COMPLETIONS, {"prompt": ["a"] * 20, "regex": "b"}):
            wait_until(lambda: begun)
        wait_until(lambda: cancelled.called)
    wait_until(lambda: not server.app.state.clients.exchanges)
    assert len(begun) == 1


def test_requests_with_many_prompts_take_turns_to_compile(llm):
    released, compile_now, fields = threading.Event(), GrammarCompiler._compile, []

    def noted(compiler, source, field, answer):
        fields.append(field)
        assert released.wait(PATIENCE)
        return compile_now(compiler, source, field, answer)

    with (
        mock.patch.object(compiling, "MAX_COMPILING", 1),
        mock.patch.object(GrammarCompiler, "_compile", noted),
        serving(llm) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        try:
            many = pool.submit(server.call, COMPLETIONS, {"prompt": ["a"] * 20, "regex": "b"})
            wait_until(lambda: fields)
            one = pool.submit(server.call, COMPLETIONS, {"prompt": "a", "json_schema": {"const": 1}})
            wait_until(lambda: len(server.app.state.clients.exchanges) == 2)
        finally:
            released.set()
        assert [choice["text"] for choice in many.result().json["choices"]] == ["b"] * 20
        assert one.result().status == 200 and fields[-1] == "regex"


@pytest.mark.parametrize(("path", "body"), [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})])
def test_slow_conversions_leave_threads_and_count_as_replies(server, path, body):
    released, respond, exchanges = threading.Event(), tokens._response, server.app.state.clients.exchanges

    def slow(answer):
        assert released.wait(PATIENCE)
        return respond(answer)

    with mock.patch.object(tokens, "_response", slow), ThreadPoolExecutor(45) as pool:
        try:
            waiting = [pool.submit(server.call, path, body) for _ in range(45)]
            wait_until(lambda: len(exchanges) == 45)
            scopes = [exchange._scope for exchange in list(exchanges)]
            assert server.call(COMPLETIONS, {"prompt": "a", "n": 8, "max_tokens": 1}).status == 200
        finally:
            released.set()
        assert {each.result().status for each in waiting} == {200}
    assert all(scope[REPLY_SIZE] > 0 for scope in scopes)


def test_a_large_schema_is_checked_off_the_event_loop(server):
    threads, check = [], json_schema._check_size

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        check(*arguments)

    with mock.patch.object(json_schema, "_check_size", noted):
        got = server.call(CHAT, {"messages": [USER], "json_schema": {"enum": [0] * 200_000}})
    assert got.status == 400 and threads == ["AnyIO worker thread"]


def test_leading_instructions_make_one_system_message():
    items = [{"role": role, "content": role[0]} for role in ("system", "developer", "user", "developer")]
    body = ResponsesBody.parse(json.dumps({"instructions": "i", "input": items}).encode())
    got = [(message["role"], message["content"]) for message in body.conversation()]
    assert got == [("system", "i\n\ns\n\nd"), ("user", "u"), ("system", "d")]


def test_a_chats_log_probabilities_are_built_a_slice_at_a_time(server):
    asked = {"messages": [USER], "max_tokens": 60, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with (
        mock.patch.object(json_text, "SLICE", 16),
        mock.patch.object(logprobs, "_scored", wraps=logprobs._scored) as built,
    ):
        assert len(server.call(CHAT, asked).json["choices"][0]["logprobs"]["content"]) == 60
    assert [len(call.args[0]) for call in built.call_args_list] == [16, 16, 16, 12]


def test_a_failed_response_ends_its_stream_with_an_error(client):
    with (
        mock.patch.object(Runner, "prefill", side_effect=OSError),
        pytest.raises(openai.APIError, match="failed"),
    ):
        list(client.responses.create(model=NAME, input="hi", stream=True))
