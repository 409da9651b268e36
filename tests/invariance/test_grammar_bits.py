"""Grammars in the engine: the right pick, the same bits every way, and no request held up by another's."""

import json
import re
import threading
from dataclasses import replace
from unittest import mock

import llguidance
import pytest
import torch

import samebits as sb
from samebits.checkpoint import load
from samebits.engine import masks
from samebits.engine.draft_policy import COPY, LOOKUP, MODEL, DraftShape
from samebits.grammar import Matcher
from samebits.ops import penalties
from tests.support.agents import PLACE, TOOLS, USER, save_agent
from tests.support.checkpoints import our_logits
from tests.support.drafters import given_drafter
from tests.support.engines import (
    VOCABULARY,
    always,
    assert_idle,
    assert_rescoring_agrees,
    paused,
    running_ahead,
)
from tests.support.prompts import mixed_params, random_prompts

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]

# Only a hang takes this long.
PATIENCE = 120
PROMPT = list(range(70))
# Most tokens fit in a string, so drafts are often right. Between strings few do.
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 4, "maxItems": 4}
PARAMS = sb.SamplingParams(
    max_tokens=200,
    temperature=1,
    top_p=0.9,
    seed=3,
    top_logprobs=2,
    frequency_penalty=0.1,
    json_schema=SCHEMA,
)
UNPENALISED = replace(PARAMS, frequency_penalty=0, json_schema=None, regex="(the |[a-z]{3},){12}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def alone(plain):
    return [plain.generate([PROMPT], params)[0] for params in (PARAMS, UNPENALISED)]


@pytest.fixture(scope="module")
def ahead(folder, device):
    return running_ahead(folder, device, "lookup", cache_tokens=288)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine, a late mask would preempt a request where a test counts on none."""
    monkeypatch.setattr(masks, "PATIENCE_SECONDS", PATIENCE)


def both(llm):
    return llm.generate([PROMPT] * 2, [PARAMS, UNPENALISED])


def test_answers_fit_and_have_the_raw_models_log_probabilities(plain, alone):
    listed, matched = alone
    assert [done.finish_reason for done in alone] == ["stop"] * 2
    assert [len(text) <= 12 for text in json.loads(listed.text)] == [True] * 4
    assert re.fullmatch(UNPENALISED.regex, matched.text)
    assert_rescoring_agrees(plain, alone)


def test_a_greedy_pick_is_the_likeliest_token_that_fits(plain, folder, device):
    (done,) = plain.generate([PROMPT], sb.SamplingParams(max_tokens=20, regex="[a-z]{99}"))
    logits = our_logits(load(folder, device), torch.tensor(PROMPT + done.token_ids))[len(PROMPT) - 1 : -1]
    fits = [bool(re.fullmatch("[a-z]+", plain.tokenizer.decode([token]))) for token in range(VOCABULARY)]
    assert done.token_ids == logits.masked_fill(~torch.tensor(fits), -torch.inf).argmax(1).tolist()
    assert done.token_ids != logits.argmax(1).tolist() and done.finish_reason == "length"


def test_in_a_crowd_with_preemption_and_prefix_hits(plain, ahead, alone):
    others, params = random_prompts(6, VOCABULARY, 60), mixed_params(6, 30)
    params[0] = replace(params[0], presence_penalty=1)
    want = plain.generate(others, params)
    prompts, crowd = [*others, PROMPT, PROMPT, PROMPT], [*params, PARAMS, UNPENALISED, replace(PARAMS, n=3)]
    got = ahead.generate(prompts, crowd)
    assert got[:9] == [*want, *alone, alone[0]] and len({done.text for done in got[8:]}) == 3
    assert ahead.stats().preemptions and ahead.stats().cached_tokens
    # No mask is left behind for a batch that has only penalties.
    assert ahead.generate(others, params) == want
    assert_idle(ahead)


@pytest.mark.parametrize("drafter", ["lookup", "self", "model", "eagle3", "dflash"])
def test_under_every_drafter(folder, device, tmp_path, alone, drafter):
    forms = {"lookup": DraftShape(3, source=LOOKUP), "self": DraftShape(6, True, COPY)}
    speculate = given_drafter(drafter, load(folder, device), tmp_path)
    form = forms.get(drafter, DraftShape(3, source=MODEL))
    with always(running_ahead(folder, device, speculate), form, size=2) as llm:
        assert both(llm) == alone
        stats = llm.stats()
    # The others have random weights, or no text to match.
    assert stats.drafted_tokens > stats.accepted_tokens >= (10 if drafter in ("self", "model") else 0)


def test_a_batch_with_no_grammar_has_no_stage_for_one(plain):
    with mock.patch.object(penalties, "process") as process, mock.patch.object(Matcher, "start") as start:
        plain.generate([PROMPT], sb.SamplingParams(max_tokens=4))
        plain.chat([USER], sb.SamplingParams(max_tokens=4), tools=TOOLS)
    assert not process.called and not start.called


def test_with_every_mask_late(ahead, alone, monkeypatch):
    monkeypatch.setattr(masks.futures, "wait", lambda *arguments: (set(), set()))
    before = ahead.stats().preemptions
    assert both(ahead) == alone and ahead.stats().preemptions - before > 40
    assert_idle(ahead)


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_slow_mask_holds_up_nobody_else(ahead, plain, alone, monkeypatch, cancelled):
    monkeypatch.setattr(masks, "PATIENCE_SECONDS", 0.01)
    released, compute, short = threading.Event(), Matcher._compute, sb.SamplingParams(max_tokens=20)

    def slow(matcher, *arguments):
        if len(matcher._tokens) > 5:
            assert released.wait(PATIENCE)
        return compute(matcher, *arguments)

    with mock.patch.object(Matcher, "_compute", slow):
        try:
            with paused(ahead):
                stuck, beside = ahead.submit(PROMPT, PARAMS), ahead.submit(PROMPT, short)
            want = plain.generate([PROMPT], short)[0].token_ids
            assert beside.result()[0].token_ids == ahead.generate([PROMPT], short)[0].token_ids == want
            assert not stuck.done and ahead.stats().waiting == 1
            if cancelled:
                stuck.cancel()
                assert stuck.result()[0].finish_reason == "cancelled"
        finally:
            released.set()
        assert cancelled or stuck.result() == alone[:1]
    assert_idle(ahead)


def test_a_limit_that_only_drafts_pass_changes_nothing(ahead, alone):
    visit = Matcher._visit

    def breaking(matcher, node, drafts, *others):
        visit(matcher, node, drafts, *others)
        if len(drafts) > 1:
            matcher._state.consume_token(VOCABULARY - 1)

    before = ahead.stats().preemptions
    with mock.patch.object(Matcher, "_visit", breaking):
        assert both(ahead) == alone and ahead.stats().preemptions > before


def test_a_grammar_that_grows_too_complex_ends_only_its_own_request(plain, alone):
    tight = llguidance.LLParserLimits(max_lexer_states=40, verbose_errors=False)
    with mock.patch.object(llguidance, "LLParserLimits", return_value=tight), paused(plain):
        failing = plain.submit(PROMPT, sb.SamplingParams(max_tokens=200, regex="[0-9]{150}"))
    assert plain.generate([PROMPT], PARAMS) == alone[:1]
    (done,) = failing.result()
    assert done.finish_reason == "error" and "too complex" in done.grammar_error and done.text.isdigit()
    assert_idle(plain)


def test_a_chat_reasons_and_then_calls_a_tool(plain):
    close = plain.tokenizer.convert_tokens_to_ids("</think>")
    params = sb.SamplingParams(max_tokens=300, temperature=1, seed=0, logit_bias={close: 3})
    asked = {"tools": TOOLS, "tool_choice": TOOLS[0], "enable_thinking": True}
    (done,) = plain.chat([USER], params, **asked)
    (call,) = done.tool_calls
    assert (done.text, call.name, list(call.arguments)) == ("", "find", PLACE["required"])
    assert done.reasoning and done.reasoning_tokens <= done.token_ids.index(close)
    updates = list(plain.stream(plain.chat_prompt([USER], **asked), params))
    assert "".join(update.reasoning for update in updates) == done.reasoning
    assert [call for update in updates for call in update.tool_calls] == [call]
    result = {"role": "tool", "tool_call_id": call.id, "content": "sun"}
    shown = plain.tokenizer.decode(plain.chat_prompt([USER, done.message, result], tools=TOOLS))
    assert done.reasoning in shown and json.dumps(call.arguments, ensure_ascii=False) in shown
