"""Real models that call tools and that reason. `pytest -m slow` downloads them, which takes 9 GB."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

import samebits as sb

pytestmark = [pytest.mark.large, pytest.mark.slow, pytest.mark.xdist_group("real mixture")]

GRANITE = os.environ.get("SAMEBITS_TEST_MIXTURE", "ibm-granite/granite-3.1-1b-a400m-instruct")
SHORT = sb.SamplingParams(max_tokens=48)


def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The city's name
    """
    return json.dumps({"city": city, "degrees": 17})


def test_granite_calls_a_tool_and_reads_its_result(device):
    asked = [{"role": "user", "content": "What is the current weather in Boston?"}]
    with sb.LLM(GRANITE, device, max_batch=1, cache_tokens=512, speculate=False) as llm:
        for choice in ("required", "auto"):
            (done,) = llm.chat(asked, SHORT, tools=[get_weather], tool_choice=choice)
            (call,) = done.tool_calls
            assert (call.name, call.arguments, done.text) == ("get_weather", {"city": "Boston"}, "")
        result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**call.arguments)}
        (answer,) = llm.chat([*asked, done.message, result], SHORT, tools=[get_weather])
        assert "17" in answer.text and not answer.tool_calls


def test_smollm3_reasons_before_its_structured_answer(device):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 6 x 7?"}]
    schema = {
        "properties": {"answer": {"type": "integer"}},
        "required": ["answer"],
        "additionalProperties": False,
    }
    params = replace(SHORT, max_tokens=16, json_schema=schema | {"type": "object"})
    with sb.LLM("HuggingFaceTB/SmolLM3-3B", device, max_batch=1, cache_tokens=512, speculate=False) as llm:
        (begun,) = llm.chat(asked, params)
        assert begun.reasoning.startswith("Okay") and (begun.text, begun.finish_reason) == ("", "length")
        # A prefill and a bias spare the test the rest of its reasoning.
        ending = {"role": "assistant", "content": "<think>\nSix sevens are 42, so that is the answer."}
        params = replace(params, logit_bias={llm.tokenizer.convert_tokens_to_ids("</think>"): 30})
        (done,) = llm.chat([*asked, ending], params, continue_final_message=True)
    assert json.loads(done.text) == {"answer": 42} and done.finish_reason == "stop"


def test_the_manuals_example_of_tools():
    """Its block is marked `py`, since the blocks that every test run checks use a model with no tools."""
    (code,) = re.findall(
        r"```py\n(.*?)```", (Path(__file__).parents[2] / "docs/agents.md").read_text(), re.DOTALL
    )
    assert "assert" in code
    exec(compile(code, "docs/agents.md", "exec"), {})
