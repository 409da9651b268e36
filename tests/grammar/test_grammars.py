"""Grammars with no model: whatever a walk through the masks ends with is what was asked for."""

import functools
import json
import os
import random
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from samebits import SamplingParams
from samebits.grammar import GrammarCompiler, Matcher
from samebits.grammar.matcher import error_of
from samebits.grammar.threads import THREADS
from samebits.json_schema import MAX_SCHEMA_CHARACTERS
from tests.support.agents import FAMILIES, HERMES, NOTHING, ONE_CALL, PLACE, TOOLS, Chat, tool
from tests.support.tokenizers import KINDS, byte_level, plain_ids

jsonschema = pytest.importorskip("jsonschema")

NESTED = {
    "type": "object",
    "$defs": {"point": {"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 2}},
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "at": {"$ref": "#/$defs/point"},
        "unit": {"enum": ["C", "F", 3]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "sure": {"type": "boolean"},
    },
    "required": ["at"],
    "additionalProperties": False,
}
SCHEMAS = {"find": PLACE, "wait": NOTHING, "note": NESTED}
STRICT = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]


class Walker(Chat):
    def __init__(self, tokenizer):
        super().__init__(tokenizer)
        self.end = tokenizer.eos_token_id
        # The model's vocabulary is padded.
        self.compiler = GrammarCompiler(self.vocabulary, len(tokenizer) + 40, {self.end})

    def matcher(self, prompt, **settings):
        return Matcher(self.compiler.compile(prompt, SamplingParams(**settings)))

    def walks(self, prompt, count=6, **settings):
        """The parsed answers of random walks that prefer markers, closing quotes and the end."""
        grammar, rng = self.compiler.compile(prompt, SamplingParams(**settings)), random.Random(0)
        liked = {self.end, *self.vocabulary.markers.ids.values(), *plain_ids(self.tokenizer, '"}\n ')}
        tags = [plain_ids(self.tokenizer, tag) for tag in ("</parameter>", "<function_calls>", "[/THINK]")]
        for _ in range(count):
            matcher, tokens, planned = Matcher(grammar), [], []
            while tokens[-1:] != [self.end]:
                choices = allowed(masks_after(matcher, tokens).words[0])
                assert choices and max(choices) < len(self.tokenizer) and not matcher.error
                planned = planned or (list(rng.choice(tags)) if rng.random() < 0.3 else [])
                if planned and planned[0] in choices:
                    tokens.append(planned.pop(0))
                    continue
                planned, near = [], sorted(liked & choices)
                tokens.append(rng.choice(near if near and rng.random() < 0.4 else sorted(choices)))
            yield self.parse(prompt, tokens[:-1], **settings)

    def accepts(self, prompt, output, **settings):
        matcher, tokens = self.matcher(prompt, **settings), [*plain_ids(self.tokenizer, output), self.end]
        return all(t in allowed(masks_after(matcher, tokens[:i]).words[0]) for i, t in enumerate(tokens))


@functools.cache
def walker_of(name, kind=byte_level):
    return Walker(FAMILIES[name].tokenizer(kind))


def masks_after(matcher, tokens):
    matcher.is_ready(tokens)
    return matcher.masks.result()


def allowed(mask):
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


def assert_valid(calls):
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("name", FAMILIES)
def test_forced_calls_are_parsed_and_fit_their_schemas(name):
    walker = walker_of(name)
    for text, _, calls in walker.walks(walker.prompt(tools=STRICT, tool_choice="required")):
        assert calls and (name == "harmony" or text == "")
        assert_valid(calls)
    for _, _, calls in walker.walks(walker.prompt(tools=STRICT, tool_choice=tool("note", {})), 3):
        assert [call for call, _ in calls] == ["note"]
        assert_valid(calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_with_tools_and_a_schema_an_answer_is_one_or_the_other(name):
    walker = walker_of(name)
    for text, _, calls in walker.walks(walker.prompt(tools=STRICT), json_schema=PLACE):
        assert_valid(calls or [("find", json.loads(text))])
        assert bool(calls) != bool(text)


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_model_would_write_is_allowed_and_a_wrong_call_is_not(name):
    walker, output = walker_of(name), FAMILIES[name].two_calls
    loose = [
        tool("find", PLACE | {"properties": PLACE["properties"] | {"city": {"type": "string"}}}, strict=True)
    ]
    auto, required = (walker.prompt(tools=[*loose, TOOLS[1]], tool_choice=c) for c in ("auto", "required"))
    final = "<|channel|>final<|message|>" if name == "harmony" else ""
    assert walker.accepts(auto, output) and walker.accepts(required, output)
    assert walker.accepts(auto, final + "Hello {you}") and not walker.accepts(required, final + "Hello")
    assert walker.accepts(auto, final + '{"city":"a","days":1}', json_schema=PLACE)
    assert not walker.accepts(auto, output.replace("2", "22"))
    single = walker.prompt(tools=[*loose, TOOLS[1]], parallel_tool_calls=False)
    assert walker.accepts(single, output) == (name in ONE_CALL)
    narrowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert not walker.accepts(walker.prompt(tools=TOOLS, tool_choice=narrowed), output)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("thinking", [None, True, False])
def test_structured_output_starts_after_the_reasoning(kind, thinking):
    walker = walker_of("hermes", kind)
    prompt = walker.prompt(enable_thinking=thinking)
    answers = list(walker.walks(prompt, 12, json_schema=NESTED))
    assert_valid(("note", json.loads(text)) for text, _, _ in answers)
    assert any(reasoning for _, reasoning, _ in answers) == (thinking is not False)
    for regex in (r"\s{0,3}[é/\d]{2}", r" a|\nb|", "<think>|the"):
        assert all(re.fullmatch(regex, text) for text, _, _ in walker.walks(prompt, regex=regex))


def test_reasoning_in_plain_tags_and_on_a_channel_comes_before_structured_output():
    plain = Walker(byte_level(HERMES.replace("<think>", "[THINK]").replace("</think>", "[/THINK]")))
    for walker, prompt in (
        (plain, plain.prompt(enable_thinking=True)),
        (w := walker_of("harmony"), w.prompt()),
    ):
        answers = list(walker.walks(prompt, json_schema=PLACE))
        assert_valid(("find", json.loads(text)) for text, _, _ in answers)
        assert any(reasoning for _, reasoning, _ in answers)


def test_space_cannot_fill_an_answer():
    walker, texts = walker_of("hermes"), ['{"a":"\\n\\"é"}', '{"a": 1, "b": 2}', '{"a":  1}', "{ }", "{} "]
    fits = [walker.accepts([1], text, json_schema={"type": "object"}) for text in texts]
    assert fits == [True, True, False, False, False]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "harmony"])
def test_the_masks_of_drafts_are_those_of_plain_steps(name):
    walker, rng = walker_of(name), random.Random(0)
    prompt = walker.prompt(tools=STRICT, tool_choice="required")
    grammar = walker.compiler.compile(prompt, SamplingParams())

    def plain(tokens):
        return allowed(masks_after(Matcher(grammar), tokens).words[0])

    matcher, tokens, parents = Matcher(grammar), [], [-1, 0, 1, 2, 0, 1, 2]
    while tokens[-1:] != [walker.end] and len(tokens) < 150:
        paths, drafts = {0: tokens}, [0]
        for node, parent in enumerate(parents[1:], 1):
            choices = plain(paths[parent]) if parent in paths else set()
            drafts.append(
                rng.choice(sorted(choices)) if choices and rng.random() < 0.8 else rng.randrange(340)
            )
            if drafts[-1] in choices - {walker.end}:
                paths[node] = [*paths[parent], drafts[-1]]
        matcher.start(tokens, drafts, parents)
        nodes, words, whole = matcher.masks.result()
        assert whole and dict(zip(nodes, map(allowed, words), strict=True)) == {
            n: plain(p) for n, p in paths.items()
        }
        path = rng.choice(list(paths.values()))
        tokens = [*path, rng.choice(sorted(plain(path)))]


def patterned(count):
    return {"patternProperties": {f"^{i}_": {} for i in range(count)}}


@pytest.mark.parametrize(
    ("odd", "error"),
    [
        (
            {"properties": {"a": {"type": "string", "pattern": "(?=a)"}}},
            "cannot be made into a grammar: .*look-around",
        ),
        (patterned(65), "has too many patternProperties"),
    ],
)
def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(odd, error):
    walker = walker_of("hermes")
    prompt = walker.prompt(tools=[tool("f", odd)], tool_choice="required")
    assert walker.accepts(prompt, '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>')
    with pytest.raises(ValueError, match=f"^tools {error}"):
        walker.matcher(walker.prompt(tools=[tool("f", odd, strict=True)]))


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"json_schema": {"type": "thing"}}, "^json_schema cannot .* Invalid type: thing$"),
        (
            {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
            "uniqueItems",
        ),
        ({"json_schema": {"$ref": "other.json"}}, "^json_schema cannot"),
        ({"json_schema": {"$ref": "#"}}, "^json_schema cannot"),
        (
            {
                "json_schema": {
                    "allOf": [{"anyOf": [{"required": [f"{i}{c}"]} for c in "ab"]} for i in range(30)]
                }
            },
            "large",
        ),
        ({"json_schema": {"const": "a" * MAX_SCHEMA_CHARACTERS}}, "too large"),
        ({"json_schema": {"allOf": [patterned(33)] * 2}}, "too many patternProperties; it may have 64"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(5001)), True)}}, "it may have 5000"),
        ({"json_schema": nested(5000)}, "nested too deeply"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": "{}"}, "must be a JSON object"),
        ({"regex": "(a"}, "^regex cannot .*unclosed group"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "\ud800"}, "^regex is not valid text"),
        ({"regex": "a" * 10_000}, "may have 8192"),
        ({"regex": "a", "json_schema": {}}, "only one"),
        ({"regex": "a", "min_tokens": 2}, "^min_tokens cannot go with regex"),
        ({"regex": "a", "ignore_eos": True}, "^ignore_eos cannot go with regex"),
    ],
)
def test_refusals(settings, error):
    with pytest.raises(ValueError, match=error):
        walker_of("hermes").matcher([1], **settings)


def test_an_error_has_no_backtrace():
    matcher = SimpleNamespace(get_error=lambda: "panic: too many\n<backtrace>\n 0: call at /build/call.c:343")
    assert error_of(matcher) == "panic: too many"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives a thread a priority of its own")
def test_a_slow_compile_gives_way_to_other_threads():
    usual, deadline = os.nice(0), time.monotonic() + 60

    def slow():
        while os.nice(0) == usual < 19 and time.monotonic() < deadline:
            time.sleep(0.01)
        return os.nice(0)

    assert THREADS.run_alone(slow) == min(usual + 10, 19)
    assert os.nice(0) == THREADS.submit(lambda: os.nice(0)).result() == usual


def test_a_regex_cannot_add_to_the_grammar():
    walker = walker_of("hermes")
    assert walker.accepts([1], " /b\n", regex="a/ | /b\n") and not walker.accepts([1], "b", regex="a/ | /b\n")


DEEPEST = """
import contextlib
from samebits.json_schema import MAX_SCHEMA_CHARACTERS as MOST
from tests.grammar.test_grammars import masks_after, plain_ids, walker_of
walker = walker_of("hermes")
deeper = lambda s: {"items": {"items": {"items": s}}}
for wrap, size in ((lambda s: s, 26), (deeper, 50), (lambda s: {"allOf": [s]}, 36)):
    known = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(MOST // size)}
    try:
        walker.matcher([1], json_schema={"$ref": "#/$defs/0", "$defs": known | {str(len(known)): {}}})
    except ValueError as error:
        assert "cannot be made" in str(error), error
print("alive")
"""


@pytest.mark.slow
def test_the_longest_chain_of_references_does_not_overflow_the_stack():
    assert subprocess.run([sys.executable, "-c", DEEPEST], stdout=subprocess.PIPE).stdout == b"alive\n"
