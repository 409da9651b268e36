"""`agenerate`, `achat` and `astream`."""

import asyncio
import contextlib
import threading
from dataclasses import replace
from unittest import mock

import pytest

import samebits as sb
from samebits.engine.runner import Runner
from samebits.grammar import GrammarCompiler
from tests.support.agents import PLACE, USER, save_agent
from tests.support.engines import assert_idle, paused, tiny_llm

pytestmark = pytest.mark.large

PARAMS = sb.SamplingParams(max_tokens=12, temperature=1, seed=1, n=2, ignore_eos=True)
ENDLESS = replace(PARAMS, max_tokens=500)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tiny_llm(save_agent(tmp_path_factory.mktemp("agent")), "cpu")


def test_they_give_what_the_blocking_calls_do(llm):
    async def streamed():
        return [update async for update in llm.astream("a", PARAMS)]

    async def main():
        chat = llm.achat([USER], PARAMS, enable_thinking=True)
        return await asyncio.gather(llm.agenerate(["a", "b"], PARAMS), chat, streamed(), llm.agenerate([]))

    whole, chat, updates, nothing = asyncio.run(main())
    assert whole == llm.generate(["a", "b"], PARAMS) and nothing == []
    assert chat == llm.chat([USER], PARAMS, enable_thinking=True) and chat[0].reasoning
    for done in whole[:2]:
        own = [update for update in updates if update.index == done.index]
        assert "".join(update.text for update in own) == done.text and own[-1].completion == done


def test_cancelling_the_task_or_closing_the_stream_ends_the_samples(llm):
    async def main():
        with paused(llm), pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.agenerate("a", ENDLESS), 0.05)
        async with contextlib.aclosing(llm.astream("a", ENDLESS)) as updates:
            await anext(updates)

    before = llm.stats().generated_tokens
    asyncio.run(main())
    llm.engine.call(lambda: None)
    assert llm.stats().generated_tokens - before < 2 * ENDLESS.max_tokens
    assert_idle(llm)


def test_errors_reach_the_task(llm):
    with pytest.raises(ValueError, match=r"prompts\[1\] holds token id"):
        asyncio.run(llm.agenerate([[1], [9999]]))
    with (
        mock.patch.object(Runner, "prefill", side_effect=OSError("lost")),
        pytest.raises(OSError, match="lost"),
    ):
        asyncio.run(llm.agenerate("a"))


def test_compiling_a_grammar_holds_up_neither_the_event_loop_nor_the_engine(llm):
    released, compile_now = threading.Event(), GrammarCompiler._compile

    def slow(*arguments):
        assert released.wait(120)
        return compile_now(*arguments)

    async def main():
        waiting = asyncio.create_task(llm.agenerate("a", sb.SamplingParams(json_schema=PLACE)))
        assert len(await llm.agenerate("a", PARAMS)) == 2 and not waiting.done()
        released.set()
        return await waiting

    with mock.patch.object(GrammarCompiler, "_compile", slow):
        assert asyncio.run(main())[0].text.startswith('{"city"')
