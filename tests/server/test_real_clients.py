"""Agent frameworks, each with its default settings, against a small real model on loopback.

None of them is a dependency, so each test skips unless its package is installed.
"""

import json
import subprocess
import sys
from typing import Literal

import pytest

import samebits as sb
from tests.support.serving import NAME, serving

pydantic = pytest.importorskip("pydantic")
pytestmark = [pytest.mark.slow, pytest.mark.large]

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION, FACT = "What is the weather in Oslo?", "Ada is 36 years old. Give her name and age."


class Person(pydantic.BaseModel):
    name: Literal["Ada", "Bob"]
    age: int


ADA = Person(name="Ada", age=36)


def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name
    """
    return f"It is 17 degrees in {city}."


@pytest.fixture(scope="module")
def server():
    with sb.LLM(MODEL, max_batch=4, cache_tokens=4096) as llm:
        # The clients send no seed, so the server's default is made greedy.
        llm.sampling_defaults["temperature"] = 0.0
        with serving(llm) as address:
            yield address


@pytest.fixture(autouse=True)
def _only_this_server(server, monkeypatch):
    settings = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "unused", "NO_PROXY": "127.0.0.1"}
    quiet = {"LANGSMITH_TRACING": "false", "DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true"}
    for name, value in (settings | quiet).items():
        monkeypatch.setenv(name, value)


def test_openai():
    openai = pytest.importorskip("openai")

    class Weather(pydantic.BaseModel):
        """Get the weather in a city."""

        city: str

    with openai.OpenAI() as client:
        chat = client.chat.completions
        got = chat.parse(model=NAME, messages=[{"role": "user", "content": FACT}], response_format=Person)
        assert got.choices[0].message.parsed == ADA
        assert client.responses.parse(model=NAME, input=FACT, text_format=Person).output_parsed == ADA

        tools, asked = [openai.pydantic_function_tool(Weather)], [{"role": "user", "content": QUESTION}]
        message = chat.parse(model=NAME, messages=asked, tools=tools).choices[0].message
        (call,) = message.tool_calls
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": get_weather(call.function.parsed_arguments.city),
        }
        assert (
            "17"
            in chat.create(model=NAME, messages=[*asked, message, result], tools=tools)
            .choices[0]
            .message.content
        )

        first = client.responses.parse(model=NAME, input=asked, tools=tools)
        (call,) = first.output
        result = {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": get_weather(call.parsed_arguments.city),
        }
        assert (
            "17" in client.responses.parse(model=NAME, input=[*asked, call, result], tools=tools).output_text
        )


@pytest.mark.parametrize("responses", [None, True])
def test_langchain(responses):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(model=NAME, use_responses_api=responses)
    assert chat.with_structured_output(Person).invoke(FACT) == ADA
    agent = chat.bind_tools([get_weather])
    first, *rest = agent.stream(QUESTION)
    message = sum(rest, first)
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call["id"], "content": get_weather(**call["args"])}
    assert "17" in agent.invoke([QUESTION, message, result]).text


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_pydantic_ai(api):
    agent = pytest.importorskip("pydantic_ai").Agent
    assert agent(f"{api}:{NAME}", output_type=Person).run_sync(FACT).output == ADA
    assert "17" in agent(f"{api}:{NAME}", tools=[get_weather]).run_sync(QUESTION).output


@pytest.mark.parametrize("provider", ["openai", "openai-api/openai"])
def test_inspect_ai(provider, tmp_path, monkeypatch):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai import dataset, scorer, solver, tool

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    @tool.tool(name="get_weather")
    def weather():
        async def execute(city: str) -> str:
            return get_weather(city)

        execute.__doc__ = get_weather.__doc__
        return execute

    steps = [solver.use_tools(weather()), solver.generate()]
    task = inspect_ai.Task([dataset.Sample(QUESTION, target="17")], solver=steps, scorer=scorer.includes())
    (log,) = inspect_ai.eval(task, model=f"{provider}/{NAME}", log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1


def test_guidellm(server, tmp_path):
    pytest.importorskip("guidellm")
    options = {
        "backend": f"kind=openai_http,target=http://127.0.0.1:{server.port}",
        "profile": "kind=concurrent,streams=2",
        "constraint": "kind=max_requests,count=4",
        "tokenizer": f"kind=hf_auto,model={MODEL}",
        "data": "kind=synthetic_text,prompt_tokens=16,output_tokens=6",
    }
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    subprocess.run([sys.executable, "-m", "guidellm", "run", *words], cwd=tmp_path, check=True)
    metrics = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (4, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 6
