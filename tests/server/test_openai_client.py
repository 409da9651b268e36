"""The real `openai` client against a real server, beside what `LLM` gives directly."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import samebits as sb
from tests.support.prompts import mixed_params, random_prompts
from tests.support.serving import NAME

openai = pytest.importorskip("openai")
pytestmark = [
    pytest.mark.large,
    pytest.mark.xdist_group("server"),
    # The client warns of every call to /v1/completions.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

SEEDED = {"max_tokens": 24, "temperature": 0.9, "seed": 5}
PARAMS = sb.SamplingParams(**SEEDED)
WITH_IDS = {"extra_body": {"return_token_ids": True}}
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the lazy dog"}]


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0, http_client=direct) as client:
        yield client


def test_the_one_model_is_listed_and_retrieved(client, llm):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len) == (NAME, llm.context)
    assert (card.system_fingerprint, card.revision) == (llm.fingerprint, None)
    assert client.models.retrieve(NAME) == card
    with pytest.raises(openai.NotFoundError, match="only 'tiny/talker'"):
        client.models.retrieve("other")


def test_concurrent_requests_have_the_bits_of_generate(client, llm):
    prompts, params = random_prompts(24, llm.spec.vocabulary, 90), mixed_params(24, 20)

    def ask(prompt, p):
        own = {name: getattr(p, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
        extra = {"top_k": p.top_k, "min_p": p.min_p, "return_token_ids": True}
        return client.completions.create(model=NAME, prompt=prompt, logprobs=0, **own, extra_body=extra)

    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(ask, prompts, params))
    for answer, want in zip(answers, llm.generate(prompts, params), strict=True):
        (got,) = answer.choices
        assert (got.token_ids, got.text, got.finish_reason) == (want.token_ids, want.text, want.finish_reason)
        assert list(map(float.hex, got.logprobs.token_logprobs)) == list(map(float.hex, want.logprobs))
        assert answer.system_fingerprint == llm.fingerprint


def test_batched_prompts_with_several_samples(client, llm):
    prompts = ["the quick", "brown fox jumps"]
    answer = client.completions.create(model=NAME, prompt=prompts, n=3, **SEEDED, **WITH_IDS)
    want = llm.generate(prompts, replace(PARAMS, n=3))
    assert [(c.index, c.token_ids) for c in answer.choices] == list(enumerate(w.token_ids for w in want))
    assert answer.usage.prompt_tokens == sum(len(llm.tokenizer.encode(prompt)) for prompt in prompts)
    assert answer.usage.completion_tokens == sum(len(w.token_ids) for w in want)
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_a_drawn_seed_is_returned_and_repeats_the_answer(client):
    (first,) = client.completions.create(model=NAME, prompt="the").choices
    assert client.completions.create(model=NAME, prompt="the", seed=first.seed).choices == [first]


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_the_prompt(client, llm, max_tokens):
    prompt = "the naïve fox went home"
    ids = llm.tokenizer.encode(prompt)
    asked = {"model": NAME, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    (got,) = client.completions.create(prompt=prompt, **asked).choices
    assert client.completions.create(prompt=ids, **asked, seed=got.seed).choices == [got]
    shown = got.logprobs
    assert got.text.startswith(prompt) and len(shown.tokens) == len(ids) + max_tokens
    assert shown.token_logprobs[: len(ids)] == [None, *llm.score([ids])[0]] and shown.top_logprobs[0] is None
    for token, logprob, top in list(zip(shown.tokens, shown.token_logprobs, shown.top_logprobs, strict=True))[
        1:
    ]:
        assert top[token] == logprob and len(top) in (2, 3)
    # The two bytes of the accented letter are not text by themselves.
    assert sum(token.startswith("token_id:") for token in shown.tokens[: len(ids)]) == 2
    for token, offset in zip(shown.tokens[: len(ids)], shown.text_offset, strict=False):
        assert got.text.startswith("ï" if token.startswith("token_id:") else token, offset)
    assert shown.text_offset[len(ids) :][:1] == [len(prompt)][:max_tokens]


def test_a_stop_string_ends_the_text_before_it(client, llm):
    (whole,) = llm.generate(["the"], PARAMS)
    stop = next(letter for letter in whole.text[3:] if letter.isalpha())
    (got,) = client.completions.create(model=NAME, prompt="the", stop=stop, **SEEDED).choices
    assert (got.text, got.finish_reason) == (whole.text.partition(stop)[0], "stop")


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}, {"echo": True}, {"echo": True, "logprobs": 1}])
def test_a_completion_stream_adds_up_to_the_whole(client, options):
    asked = {"model": NAME, "prompt": ["the quick", "fox"], "n": 2, **SEEDED, **options}
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for want in whole.choices:
        parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == want.index]
        assert "".join(part.text for part in parts) == want.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [want.finish_reason]
        for name, values in want.logprobs or ():
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_chat_has_the_text_and_bits_of_the_library(client, llm):
    answer = client.chat.completions.create(
        model=NAME, messages=MESSAGES, logprobs=True, top_logprobs=3, **SEEDED
    )
    (got,), (want,) = answer.choices, llm.chat(MESSAGES, replace(PARAMS, top_logprobs=3))
    assert (got.message.role, got.message.content) == ("assistant", want.text)
    assert [entry.logprob for entry in got.logprobs.content] == want.logprobs
    for entry, top in zip(got.logprobs.content, want.top_logprobs, strict=True):
        assert [other.logprob for other in entry.top_logprobs] == [value for _, value in top]
        assert entry.token.startswith("token_id:") or entry.bytes == list(entry.token.encode())


def test_a_chat_stream_adds_up_to_the_whole(client):
    asked = {"model": NAME, "messages": MESSAGES, "n": 2, "logprobs": True, **SEEDED}
    whole = client.chat.completions.create(**asked)
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    for want in whole.choices:
        parts = [part for part in chunks if part.index == want.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content for part in parts) == want.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == want.logprobs.content
        assert parts[-1].finish_reason == want.finish_reason


def test_a_reply_can_be_sent_back_and_its_history_is_cached(client):
    opening = [{"role": "user", "content": "0123456789" * 7}]
    (first,) = client.chat.completions.create(model=NAME, messages=opening, **SEEDED).choices
    history = [*opening, first.message.model_dump(), {"role": "user", "content": "and then?"}]
    answer = client.chat.completions.create(model=NAME, messages=history, max_completion_tokens=1)
    assert answer.usage.prompt_tokens_details.cached_tokens >= 64 and answer.usage.completion_tokens == 1


def test_text_parts_a_developer_and_template_options(client, llm):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "the lazy dog"}]},
    ]
    extra = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": True}}
    (got,) = client.chat.completions.create(model=NAME, messages=messages, **SEEDED, extra_body=extra).choices
    assert (
        got.prompt_token_ids == llm.chat_prompt(MESSAGES, enable_thinking=True) != llm.chat_prompt(MESSAGES)
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_reads_the_field_of_an_error(client, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model=NAME, prompt=[[1], [10**6]], stream=stream)
    assert (caught.value.param, caught.value.type) == ("prompt[1]", "invalid_request_error")
