"""Penalties, `logit_bias`, `min_tokens` and `skip_special_tokens` over HTTP."""

from dataclasses import replace

import pytest

import samebits as sb
from tests.support.serving import CHAT, COMPLETIONS

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

SEEDED = {"max_tokens": 12, "temperature": 0.3, "seed": 1}


def choice(server, path, **body):
    reply = server.call(path, body)
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]


def test_the_settings_reach_the_engine(server, llm):
    settings = {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.2}
    settings |= {"logit_bias": {"40": 12, "41": 11.5}, **SEEDED}
    params = sb.SamplingParams(**settings)
    got = choice(server, COMPLETIONS, prompt="the", return_token_ids=True, **settings)["token_ids"]
    want, without = llm.generate(["the"] * 2, [params, replace(params, frequency_penalty=0)])
    assert got == want.token_ids != without.token_ids


def test_min_tokens_holds_back_the_end_token_and_stop_strings(server, llm):
    end, (letter,) = llm.tokenizer.eos_token_id, llm.tokenizer.encode("z")
    asked = {"prompt": "the", "return_token_ids": True, "logit_bias": {end: 100, letter: 50}, **SEEDED}
    assert choice(server, COMPLETIONS, **asked)["token_ids"] == [end]
    assert choice(server, COMPLETIONS, **asked, min_tokens=3)["token_ids"] == [letter] * 3 + [end]
    asked |= {"logit_bias": {letter: 100}, "stop": "zz"}
    assert choice(server, COMPLETIONS, **asked)["text"] == ""
    held = choice(server, COMPLETIONS, **asked, min_tokens=3)
    assert (held["text"], held["token_ids"], held["finish_reason"]) == ("zz", [letter] * 4, "stop")


def test_a_chat_whose_context_ends_before_min_tokens_is_cut_short(server, llm):
    messages = [{"role": "user", "content": "0" * (llm.context - 30)}]
    assert choice(server, CHAT, messages=messages, min_tokens=100)["finish_reason"] == "length"


def test_special_tokens_can_be_kept(server, llm):
    asked = {"prompt": "the", "max_tokens": 2, "ignore_eos": True, "logprobs": 0}
    asked["logit_bias"] = {llm.tokenizer.eos_token_id: 100}
    skipped, kept = (choice(server, COMPLETIONS, **asked, skip_special_tokens=s) for s in (True, False))
    assert (skipped["text"], skipped["logprobs"]["text_offset"]) == ("", [0, 0])
    assert (kept["text"], kept["logprobs"]["text_offset"]) == ("<end><end>", [0, 5])
