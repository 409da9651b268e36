"""Text through `LLM` and the server's answers, on a tiny model with a SentencePiece tokenizer."""

import dataclasses
import json
import math

import pytest

import samebits as sb
from samebits.server.answers import ChatAnswer, CompletionAnswer, Served
from samebits.server.bodies import CompletionBody
from samebits.server.chats import ChatBody
from samebits.server.errors import ApiError
from samebits.server.logprobs import Speller
from tests.support.checkpoints import save_tiny
from tests.support.tokenizers import CHATML, byte_ids, plain_ids, sentencepiece

MESSAGES = [{"role": "user", "content": "hi"}]
ONE = sb.SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def llm(tmp_path_factory, device):
    folder, tokenizer = tmp_path_factory.mktemp("model"), sentencepiece("{{ strftime_now('%F') }}" + CHATML)
    tokenizer.save_pretrained(folder)
    model = save_tiny(folder, eos_token_id=tokenizer.eos_token_id)
    return sb.LLM(model, device, max_batch=16, cache_tokens=1024, date="2031-03-04", speculate=False)


def params_that_give(llm, prompt, piece):
    """Settings under which the model, whose weights are random, continues `prompt` with that token."""
    token, many = llm.tokenizer.convert_tokens_to_ids(piece), dataclasses.replace(ONE, temperature=2.0, n=16)
    for seed in range(400):
        for done in llm.generate([prompt], dataclasses.replace(many, seed=seed)):
            if done.token_ids == [token]:
                return dataclasses.replace(many, seed=seed, n=done.index + 1)
    raise AssertionError(f"no seed gives {piece}")


def test_a_chat_answer_has_no_leading_space_by_any_route(llm):
    prompt = llm.chat_prompt(MESSAGES)
    params = params_that_give(llm, prompt, "▁the")
    assert llm.chat(MESSAGES, params)[-1].text == llm.submit(prompt, params).result()[-1].text == "the"
    assert "".join(u.text for u in llm.stream(prompt, params) if u.index == params.n - 1) == "the"
    assert llm.generate(list(prompt), params)[-1].text == " the"


def test_a_special_token_can_be_shown_and_can_stop(llm):
    params = params_that_give(llm, "a", "<|im_end|>")
    changes = ({}, {"skip_special_tokens": False}, {"stop": ["<|im_end|>"]})
    ends = [llm.generate("a", dataclasses.replace(params, **change))[-1] for change in changes]
    got = [(done.text, done.finish_reason) for done in ends]
    assert got == [("", "length"), ("<|im_end|>", "length"), ("", "stop")]


def test_the_forms_of_a_chat(llm):
    (want,) = llm.chat(MESSAGES, ONE)
    assert llm.tokenizer.decode(want.prompt_token_ids).startswith("2031-03-04<s>")
    assert llm.chat(MESSAGES[0], ONE)[0].prompt_token_ids == want.prompt_token_ids
    (prefilled,) = llm.chat(
        [*MESSAGES, {"role": "assistant", "content": "a"}], ONE, continue_final_message=True
    )
    assert prefilled.prompt_token_ids == [*want.prompt_token_ids, llm.tokenizer.convert_tokens_to_ids("a")]
    with pytest.raises(TypeError, match=r"max_tokens .*SamplingParams"):
        llm.chat(MESSAGES, max_tokens=3)
    with pytest.raises(TypeError, match="conversations is a str"):
        llm.chat("hi")
    with pytest.raises(ValueError, match=r'conversations\[0\] must list messages with a "role"'):
        llm.chat({"messages": MESSAGES})


def test_each_completion_has_lists_of_its_own(llm):
    prompt = [1, 2, 3]
    job = llm.submit(prompt, sb.SamplingParams(max_tokens=2, n=2, top_logprobs=1, prompt_logprobs=True))
    first, second = job.result()
    before = repr(job.result())
    for values in (*vars(first).values(), first.top_logprobs[0], first.prompt_top_logprobs[0]):
        if isinstance(values, list):
            values.append(0)
    assert second.prompt_token_ids == prompt == [1, 2, 3] and repr(job.result()) == before


def completion(llm, prompt, tokens, text, logprob=-1.0):
    ids = llm.generate([prompt], ONE)[0].prompt_token_ids
    scores = [logprob] * (len(ids) - 1)
    return sb.Completion(text, tokens, [-1.0] * len(tokens), "length", 0, ids, prompt_logprobs=scores)


def echoed(llm, prompt, done):
    body = CompletionBody.parse(json.dumps({"prompt": prompt, "echo": True, "logprobs": 0}).encode())
    return CompletionAnswer(Served("tiny", llm, Speller(llm)), body).whole([done])


@pytest.mark.parametrize("as_ids", [False, True])
def test_echoed_offsets_point_at_their_tokens(llm, as_ids):
    text = "<s><|im_start|>the 猫 a<|im_end|> the"
    prompt, tokens = plain_ids(llm.tokenizer, text) if as_ids else text, plain_ids(llm.tokenizer, " a the")
    answer = echoed(llm, prompt, completion(llm, prompt, tokens, " a the"))
    (choice,) = answer["choices"]
    assert choice["text"] == f"{text} a the" and answer["revision"] is None
    names = ["猫" if name.startswith("token_id:") else name for name in choice["logprobs"]["tokens"]]
    offsets = choice["logprobs"]["text_offset"]
    assert offsets == sorted(offsets) and names.count("猫") == 3 and "<|im_end|>" in names
    assert [choice["text"][at : at + len(name)] for name, at in zip(names, offsets, strict=True)] == names


def test_an_added_bos_is_at_the_start_of_the_echo(llm):
    (choice,) = echoed(llm, "the a", completion(llm, "the a", [], ""))["choices"]
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (
        ["<s>", " the", " a"],
        [0, 0, 3],
    )


def test_only_minus_infinity_is_shown_as_impossible(llm):
    (choice,) = echoed(llm, "a", completion(llm, "a", [], "", -math.inf))["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None, -9999]
    with pytest.raises(ApiError, match="not finite"):
        echoed(llm, "a", completion(llm, "a", [], "", math.nan))


def test_the_bytes_of_tokens_add_up_to_characters(llm):
    tokens = plain_ids(llm.tokenizer, " the") + byte_ids(llm.tokenizer, "🦊".encode())
    body = ChatBody.parse(json.dumps({"messages": MESSAGES, "logprobs": True}).encode())
    answer = ChatAnswer(Served("tiny", llm, Speller(llm)), body).whole([completion(llm, "a", tokens, "")])
    entries = answer["choices"][0]["logprobs"]["content"][:]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == " the🦊".encode()
