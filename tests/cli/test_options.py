"""What the commands share: the engine's options, and how a mistake is reported."""

import inspect
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.cli.options import EngineOptions
from tests.support.commands import PARAMS, SEEDED

pytestmark = pytest.mark.large


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "--model", "./no/such/folder", "hi"], "no/such/folder"),
        (["generate", "--model", "x", "hi", "--top-p", 2], "top_p is 2.0"),
        (["generate", "--model", "x", "hi", "--device", "cuda:99"], "cuda:99"),
        (["generate", "--model", "x"], "either prompts or --input"),
        (["generate", "--model", "x", "--input", "no-such.txt"], "no-such.txt"),
        (["generate", "--model", "x", "hi", "--output", "no/such/out.jsonl"], "a folder that exists"),
        (["generate", "--model", "x", "hi", "--resume"], "--resume needs --output"),
        (["chat", "--model", "x", "--top-p", 2], "top_p is 2.0"),
        (["chat", "--model", "x", "--max-batch", 0], "max_batch is 0"),
        (["verify", "--model", "./no/such/folder"], "no/such/folder"),
        (["bench", "lunar"], "suite is 'lunar'"),
        (["tune", "out.json", "--format", "int3"], "int3"),
    ],
)
def test_a_mistake_gets_one_line(samebits, words, message):
    status, _ = samebits(*words)
    assert status.startswith("samebits: ") and message in status and "\n" not in status


def test_every_argument_of_the_engine_is_an_option():
    assert inspect.signature(EngineOptions).parameters.keys() == inspect.signature(sb.LLM).parameters.keys()


def test_the_options_reach_the_engine(tiny, folder):
    words = ("--dtype", "float16", "--kv-dtype", "int8", "--speculate", "auto", "--no-prefix-cache")
    with mock.patch("samebits.cli.options.LLM", wraps=sb.LLM) as made:
        status, printed = tiny("generate", "the", "fox", "--raw", *words, *SEEDED)
    want = sb.LLM(folder, "cpu", torch.float16, "int8").generate(["the", "fox"], PARAMS)
    assert (status, printed.out) == (0, f"{want[0].text}\n\n{want[1].text}\n")
    assert (made.call_args.kwargs["speculate"], made.call_args.kwargs["prefix_cache"]) == ("auto", False)


def test_the_revision_and_date_reach_the_engine(samebits):
    with mock.patch("samebits.cli.options.LLM", side_effect=ValueError("far enough")) as made:
        samebits("generate", "hi", "--model", "x", "--revision", "v2", "--date", "2024-02-29")
        samebits("generate", "hi", "--model", "x")
    given, plain = (call.kwargs for call in made.call_args_list)
    assert (given["revision"], given["date"]) == ("v2", "2024-02-29")
    assert plain.keys().isdisjoint({"revision", "date"})
