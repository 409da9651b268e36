"""What the server takes from its checkpoint: the template's options, sampling defaults and the revision."""

import json
import shutil
from unittest import mock

import pytest
import torch

import samebits as sb
from tests.support.checkpoints import edited_json, edited_tensors
from tests.support.serving import CHAT, COMPLETIONS, serving

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

USER = {"role": "user", "content": "hi"}
DEFAULTS = {"temperature": 0.5, "top_k": 3, "top_p": 0.9}
TEMPLATE = (
    "{% if reasoning_effort %}think {{ reasoning_effort }}<end>{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def tuned(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("tuned") / "model")
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    with edited_json(copy / "generation_config.json") as config:
        config.update(DEFAULTS, do_sample=True)
    llm = sb.LLM(copy, "cpu", cache_tokens=1024)
    with serving(llm) as server:
        yield llm, server


def test_the_model_card_has_the_revision_of_the_present_weights(server):
    for revision in ("0123456789" * 4, None):
        with mock.patch.object(sb.LLM, "revision", revision):
            assert server.call("/v1/models").json["data"][0]["revision"] == revision


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"temperature": None}, DEFAULTS),
        ({"temperature": 1}, DEFAULTS | {"temperature": 1}),
        ({"top_k": -1, "top_p": 1}, {"temperature": 0.5}),
        ({"top_k": 0}, DEFAULTS | {"top_k": 0}),
    ],
)
def test_fields_left_out_take_the_checkpoints_defaults(tuned, fields, settings):
    llm, server = tuned
    shared = {"max_tokens": 24, "seed": 4, "ignore_eos": True}
    prompt = llm.chat_prompt([USER])
    (want,) = llm.generate([prompt], sb.SamplingParams(**shared, **settings))
    for path, asked in ((COMPLETIONS, {"prompt": prompt}), (CHAT, {"messages": [USER]})):
        (got,) = server.call(path, asked | shared | fields | {"return_token_ids": True}).json["choices"]
        assert got["token_ids"] == want.token_ids


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "user: hi<end>assistant: the<end>assistant:"),
        ({"add_generation_prompt": False}, "user: hi<end>assistant: the<end>"),
        ({"continue_final_message": True}, "user: hi<end>assistant: the"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "user: hi<end>assistant: the"),
        ({"reasoning_effort": "low"}, "think low<end>user: hi<end>assistant: the<end>assistant:"),
    ],
)
def test_prefill_and_reasoning_effort_reach_the_template(tuned, fields, text):
    llm, server = tuned
    asked = {
        "messages": [USER, {"role": "assistant", "content": "the"}],
        "max_tokens": 1,
        "return_token_ids": True,
    }
    (got,) = server.call(CHAT, asked | fields).json["choices"]
    assert llm.tokenizer.decode(got["prompt_token_ids"]) == text


def test_echo_on_a_model_that_overflows_gives_the_error_of_generation(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    with edited_tensors(copy) as tensors:
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"] *= 1e4
    with serving(sb.LLM(copy, "cpu", torch.float16, cache_tokens=1024)) as server:
        generated = server.call(COMPLETIONS, {"prompt": "the lazy dog"})
        assert generated.status == 500 and "not finite" in generated.json["error"]["message"]
        for max_tokens in (0, 1):
            asked = {"prompt": "the lazy dog", "echo": True, "logprobs": 1, "max_tokens": max_tokens}
            echoed = server.call(COMPLETIONS, asked)
            assert (echoed.status, echoed.json) == (500, generated.json)
            streamed = server.call(COMPLETIONS, asked | {"stream": True})
            assert list(map(json.loads, streamed.events)) == [generated.json]
