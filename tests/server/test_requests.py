"""Bad requests, limits, dropped clients and metrics, over plain HTTP."""

import contextlib
import itertools
import json
from types import SimpleNamespace
from unittest import mock

import pytest

import samebits as sb
from tests.support.checkpoints import save_tiny
from tests.support.engines import is_idle
from tests.support.serving import CHAT, COMPLETIONS, serving, stalled, wait_until

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

USER = {"role": "user", "content": "hi"}
GOOD = {
    COMPLETIONS: {"prompt": "the", "max_tokens": 3, "seed": 1},
    CHAT: {"messages": [USER], "max_tokens": 3, "seed": 1},
}
LONG = {"prompt": "the", "max_tokens": 500, "ignore_eos": True}
CACHE_MARKS = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {"mode": "explicit"}}
HARMLESS = {
    "top_k": -1,
    "repetition_penalty": 1,
    "length_penalty": 1.0,
    "min_tokens": 0,
    "use_beam_search": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "priority": 0,
    "request_id": "a",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"ttl": "30m"},
    "include_obfuscation": True,
    "stream_options": {"include_obfuscation": True, "continuous_usage_stats": True},
}


@pytest.mark.parametrize(
    ("path", "change", "field"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [True]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
        (COMPLETIONS, {"prompt": [1] * 512}, "prompt"),
        (COMPLETIONS, {"prompt": ["the", "0" * 100_000]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [[1]] * 1025}, "prompt"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": "3"}, "max_tokens"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
        (COMPLETIONS, {"top_p": -0.1}, "top_p"),
        (COMPLETIONS, {"top_k": -2, "top_p": 0}, "top_k"),
        (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty"),
        (COMPLETIONS, {"min_tokens": 4}, "min_tokens"),
        (COMPLETIONS, {"cache_salt": "a" * 1025}, "cache_salt"),
        (COMPLETIONS, {"seed": 2**63}, "seed"),
        (COMPLETIONS, {"n": 0}, "n"),
        (COMPLETIONS, {"n": 10**30}, "n"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"logprobs": True}, "logprobs"),
        (COMPLETIONS, {"stop": ["a", ""]}, "stop[1]"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "stop"),
        (COMPLETIONS, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"logit_bias": {"1": 101}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"the": 5}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"1": "5"}}, "logit_bias.1"),
        (COMPLETIONS, {"logit_bias": {"99999": 5}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        (COMPLETIONS, {"temprature": 1}, "temprature"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [USER, "hi"]}, "messages[1]"),
        (CHAT, {"messages": [{"role": "king", "content": "hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{**USER, "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        (CHAT, {"messages": [{**USER, "content": "0" * 600}]}, "messages"),
        (CHAT, {"messages": [{**USER, "role": "system"}]}, "messages"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"reasoning_effort": "{{ 1 }}"}, "reasoning_effort"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        (CHAT, {"messages": [USER] * 8193}, "messages"),
        (
            CHAT,
            {"messages": [{**USER, "content": [{"type": "text", "text": ""}] * 1025}]},
            "messages[0].content",
        ),
        (CHAT, {"messages": [dict.fromkeys(map(str, range(129)))]}, "messages[0]"),
        (CHAT, {"presence_penalty": 2.5}, "presence_penalty"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
    ],
)
def test_a_bad_field_is_named(server, path, change, field):
    got = server.call(path, GOOD[path] | change)
    error = got.json["error"]
    assert (got.status, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert error["message"].startswith(field)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000])
def test_a_body_that_is_not_a_json_object(server, body):
    got = server.call(COMPLETIONS, body)
    assert got.status == 400 and got.json["error"]["message"].startswith("the body: ")


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ((COMPLETIONS, {"prompt": "a", "model": "other"}), 404, "model is 'other'"),
        (("/v1/embeddings", {}), 404, "POST /v1/embeddings"),
        ((COMPLETIONS,), 405, "GET /v1/completions"),
        ((COMPLETIONS, {"prompt": "a"}, {"Content-Type": "text/plain"}), 415, "Content-Type"),
    ],
)
def test_other_mistakes_have_the_same_form(server, call, status, message):
    got = server.call(*call)
    assert got.status == status and message in got.json["error"]["message"]


@pytest.mark.parametrize(
    ("path", "neutral"),
    [
        (
            COMPLETIONS,
            {"best_of": 1, "suffix": None, "frequency_penalty": 0.0, "logit_bias": {}, "user": "x"},
        ),
        (CHAT, {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "n": None}),
        (COMPLETIONS, HARMLESS | {"add_special_tokens": True}),
        (CHAT, HARMLESS | {"add_special_tokens": False, "add_generation_prompt": True, "echo": False}),
        (CHAT, {"reasoning_effort": "minimal", "verbosity": "medium", "prediction": {"content": "a"}}),
        (CHAT, {"messages": [{**USER, "content": [{"type": "text", "text": "hi", **CACHE_MARKS}]}]}),
    ],
)
def test_neutral_values_change_nothing(server, path, neutral):
    plain, got = (server.call(path, GOOD[path] | more).json["choices"] for more in ({}, neutral))
    assert got == plain


def test_a_top_p_of_0_is_greedy(server, llm):
    (got,) = server.call(COMPLETIONS, {"prompt": "the", "top_p": 0, "return_token_ids": True}).json["choices"]
    assert got["token_ids"] == llm.generate(["the"], sb.SamplingParams(max_tokens=16))[0].token_ids


def test_continuous_usage_counts_the_tokens_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    asked = LONG | {"max_tokens": 40, "n": 2, "return_token_ids": True, "stream_options": options}
    *chunks, last = map(json.loads, server.call(COMPLETIONS, asked | {"stream": True}).events[:-1])
    counts = itertools.accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(counts)
    assert chunks[-1]["usage"].items() < last["usage"].items()


def test_an_answer_ends_with_the_context(server, llm):
    answer = server.call(COMPLETIONS, LONG | {"prompt": [1] * (llm.context - 2), "max_tokens": 10**30}).json
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", llm.context)


def test_a_model_without_a_tokenizer_takes_token_ids(tmp_path):
    with serving(sb.LLM(save_tiny(tmp_path), "cpu")) as server:
        asked = {"prompt": [5, 6], "max_tokens": 1, "echo": True, "logprobs": 0}
        (choice,) = server.call(COMPLETIONS, asked).json["choices"]
        assert choice["logprobs"]["tokens"][:2] == ["token_id:5", "token_id:6"]
        assert server.call(COMPLETIONS, asked | {"stop": "a"}).json["error"]["param"] == "stop"
        assert "no chat template" in server.call(CHAT, GOOD[CHAT]).json["error"]["message"]


def test_the_key_guards_all_but_health(llm):
    with serving(llm, "secret") as server:
        assert server.call("/health").status == 200
        for path in ("/v1/models", "/metrics", COMPLETIONS, CHAT):
            assert server.call(path, GOOD.get(path)).json["error"]["code"] == "invalid_api_key"
            for given, status in {"Bearer secret": 200, "Bearer sécret": 401, "Basic secret": 401}.items():
                assert server.call(path, GOOD.get(path), {"Authorization": given}).status == status


def test_the_body_limit_holds_with_or_without_a_length(llm):
    body = json.dumps(GOOD[COMPLETIONS]).encode()
    with serving(llm, max_body_bytes=len(body)) as server:
        assert server.call(COMPLETIONS, body).status == 200
        assert server.call(COMPLETIONS, body + b" ").status == 413
        assert server.call(COMPLETIONS, iter([body, b" "])).status == 413


def test_a_full_queue_turns_requests_away_until_it_drains(llm):
    asked = GOOD[COMPLETIONS]
    with serving(llm, max_queue=2) as server, contextlib.ExitStack() as connections:
        with stalled(llm):
            first = connections.enter_context(server.send(COMPLETIONS, asked | {"n": 2}))
            wait_until(lambda: llm.stats().waiting == 2)
            refused = server.call(COMPLETIONS, asked)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert len(json.load(first.getresponse())["choices"]) == 2
        assert server.call(COMPLETIONS, asked | {"n": 2}).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_frees_its_pages(server, llm, stream):
    submit, jobs = llm.submit, []

    def submit_and_hold(prompt, params, on_update, **options):
        """The engine waits after the first token, until the job is cancelled."""

        def hold(update):
            on_update(update)
            wait_until(lambda: jobs and jobs[0].cancelled)

        jobs.append(submit(prompt, params, hold, **options))
        return jobs[0]

    before = llm.stats().generated_tokens
    with (
        mock.patch.object(llm, "submit", submit_and_hold),
        server.send(COMPLETIONS, LONG | {"stream": stream}),
    ):
        wait_until(lambda: llm.stats().generated_tokens > before)
        assert llm.stats().free_pages < llm.stats().pages
    assert jobs[0].result()[0].finish_reason == "cancelled" and is_idle(llm)


def test_a_bad_prompt_cancels_the_rest_of_its_batch(server, llm):
    before = llm.stats().generated_tokens
    with stalled(llm):
        assert server.call(COMPLETIONS, LONG | {"prompt": [[1], [-1]]}).status == 400
    wait_until(lambda: is_idle(llm))
    assert llm.stats().generated_tokens - before < LONG["max_tokens"] / 10


def test_a_failed_step_is_a_server_error_and_the_server_goes_on(server, llm):
    asked = GOOD[COMPLETIONS]
    with mock.patch.object(llm.engine.runner, "prefill", side_effect=RuntimeError("broken")):
        whole, stream = (server.call(COMPLETIONS, asked | {"stream": flag}) for flag in (False, True))
    assert (whole.status, whole.json["error"]["type"]) == (500, "server_error")
    assert list(map(json.loads, stream.events)) == [whole.json]
    assert server.call(COMPLETIONS, asked | {"stream": True}).events[-1] == "[DONE]"


def test_an_answer_that_the_engine_cancels_is_an_error(server, llm):
    submit = llm.submit

    def submit_and_cancel(*arguments, **options):
        with stalled(SimpleNamespace(submit=submit)):
            job = submit(*arguments, **options)
            job.cancel()
        return job

    with mock.patch.object(llm, "submit", submit_and_cancel):
        assert server.call(COMPLETIONS, LONG).status == 503


def test_metrics_report_the_engines_stats_and_each_response(llm):
    from prometheus_client.parser import text_string_to_metric_families

    with serving(llm) as server:
        for call in ((COMPLETIONS, GOOD[COMPLETIONS]), (COMPLETIONS, {}), ("/nowhere",)):
            server.call(*call)
        families = text_string_to_metric_families(server.call("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    for name, value in llm.stats()._asdict().items():
        assert values.get((f"samebits_{name}",), values.get((f"samebits_{name}_total",))) == value
    for labels in ((COMPLETIONS, "200"), (COMPLETIONS, "400"), ("unknown", "404")):
        assert values["samebits_responses_total", *labels] == 1
    assert values["samebits_first_token_seconds_count",] == values["samebits_request_seconds_count",] == 1
