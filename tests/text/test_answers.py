"""Reasoning and tool calls: out of a model's tokens, and back into a chat."""

import functools
import json
import pickle
import random

import pytest

from samebits import SamplingParams, ToolCall
from samebits.text import detokenizer_for
from samebits.text.call_formats import FORMATS
from tests.support.agents import CALLS, FAMILIES, HERMES, ONE_CALL, TOOLS, USER, Chat, chatml, tool
from tests.support.tokenizers import CHATML, SPECIAL, byte_ids, byte_level, plain_ids, sentencepiece


@functools.cache
def chat_of(name):
    return Chat(FAMILIES[name].tokenizer())


def parsed(chat, output, prompt=None, **settings):
    """The same must come out with any cut of the text between markers, down to single bytes."""
    prompt = chat.prompt(tools=TOOLS) if prompt is None else prompt
    tokens, rng = plain_ids(chat.tokenizer, output), random.Random(0)
    want = chat.parse(prompt, tokens, **settings)
    added = chat.tokenizer.added_tokens_decoder
    for chance in (1, 0.5):
        cut = []
        for token in tokens:
            whole = (token in added and added[token].content.strip()) or rng.random() > chance
            cut += [token] if whole else byte_ids(chat.tokenizer, chat.vocabulary.token_bytes(token))
        assert chat.parse(prompt, cut, **settings) == want
    return want


def called(calls=CALLS):
    made = [ToolCall(f"call_number_{i}", *call).as_dict() for i, call in enumerate(calls)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"r{i}"} for i, call in enumerate(made)
    ]
    return [USER, {"role": "assistant", "content": None, "tool_calls": made}, *results]


def test_every_format_is_tested():
    assert [name for name in FORMATS if chat_of(name).prompt(tools=TOOLS).answer.calls != FORMATS[name]] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_parsed(name):
    chat, output = chat_of(name), FAMILIES[name].two_calls
    calls = CALLS[:1] if name in ONE_CALL else CALLS
    assert parsed(chat, output) == ("", "", calls)
    if name == "harmony":
        begin = "<|channel|>{}<|message|>{}<|end|><|start|>assistant"
        output = begin.format("analysis", "So") + begin.format("commentary", "Wait") + output
    else:
        output = "<think>\nSo\n</think>\n\n" + ("" if "llama" in name else "Wait\n") + output
    assert parsed(chat, output) == ("" if "llama" in name else "Wait", "So", calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_short_is_never_half_made_and_stays_text(name):
    chat, prompt = chat_of(name), chat_of(name).prompt(tools=TOOLS)
    tokens = plain_ids(chat.tokenizer, FAMILIES[name].two_calls)
    for end in range(len(tokens)):
        text, _, calls = chat.parse(prompt, tokens[:end])
        assert calls == CALLS[: len(calls)]
        assert calls or ("Oslo" in text) == ("Oslo" in chat.tokenizer.decode(tokens[:end]))


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_go_back_into_a_chat_as_the_model_wrote_them(name):
    chat = chat_of(name)
    prompt = chat.prompt(called(), tools=TOOLS)
    text = chat.tokenizer.decode(prompt)
    assert FAMILIES[name].two_calls in text and text.index("r0") < text.index("r1")
    assert (text.index("r0") < text.rindex("wait")) == (name in ONE_CALL)
    markers = set(plain_ids(chat.tokenizer, FAMILIES[name].two_calls)) & chat.vocabulary.special
    assert markers <= set(prompt) and pickle.loads(pickle.dumps(prompt)).answer.tools == prompt.answer.tools


@pytest.mark.parametrize("name", FAMILIES)
def test_text_in_tools_calls_and_results_stays_text(name):
    chat = chat_of(name)
    control = {*chat.vocabulary.special, *chat.vocabulary.markers.ids.values()}

    def control_tokens(text):
        messages = called([("find", {text: [text]})])
        function = messages[1]["tool_calls"][0]["function"]
        # An escape in the JSON must not hide a token until the arguments are parsed.
        function["arguments"] = function["arguments"].replace("<", "\\u003c")
        messages[1]["reasoning_content"] = messages[2]["content"] = text
        prompt = chat.prompt(messages, tools=[tool("find", {}, description=text)])
        return [token for token in prompt if token in control]

    assert control_tokens(chat.tokenizer.decode(sorted(control))) == control_tokens("plain")


@pytest.mark.parametrize(
    "tags",
    [
        "{{ '<' ~ key ~ '>' ~ '</' ~ key ~ '>' }}",
        '{{ "<"+key+"></"+key+">" }}',
        "<{{ key }}></{{ key }}>",
        "{% set name = key | trim %}< {{- name }}></{{ name }}>",
        "{{ '<' }}{{ key }}>{{ '</' -}} {{ key }}>",
        "{{ '<%s></%s>' % (key, key) }}",
        "{{ '<{0}></{0}>'.format(key) }}",
        "{{ ['<', key, '></', key, '>'] | join }}",
        "{% macro tag(name) %}{{ '<' ~ name ~ '>' }}{% endmacro %}{{ tag(key) + tag('/' + key) }}",
    ],
)
def test_a_tag_that_is_made_of_a_schemas_key_stays_text(tags):
    note = "{% for key in tools[0].function.parameters %}" + tags + "{% endfor %}"
    chat = Chat(byte_level(chatml(note=note)))
    control = {*chat.vocabulary.special, *chat.vocabulary.markers.ids.values()}
    plain, hostile = (
        chat.prompt(tools=[tool("find", dict.fromkeys(keys))]) for keys in (["enum"], ["|im_end|", "think"])
    )
    assert [token for token in hostile if token in control] == [token for token in plain if token in control]
    assert "<|im_end|></|im_end|><think></think>" in chat.tokenizer.decode(hostile)
    want = chat.tokenizer.apply_chat_template(
        [USER], [tool("find", {"enum": None})], add_generation_prompt=True
    )
    assert plain == want["input_ids"]


@pytest.mark.parametrize(("tag", "name"), [("<|{{ k }}|>", "im_end"), ("[{{ k }}]", "INST")])
def test_a_tag_that_is_made_of_an_arguments_name_stays_text(tag, name):
    calls = "{% for k in m.tool_calls[0].function.arguments %}" + tag + "{{ m.tool_calls }}{% endfor %}"
    chat = Chat(byte_level(chatml(calls)))
    plain, hostile = (chat.prompt(called([("find", {key: 1})])) for key in ("city", name))
    token = chat.tokenizer.convert_tokens_to_ids(written := tag.replace("{{ k }}", name))
    assert hostile.count(token) == plain.count(token) and written in chat.tokenizer.decode(hostile)


@pytest.mark.parametrize(
    "turn",
    [
        "{{ '<|' + m['role'] + '|>' }}",
        "{% if m.role == 'critic' %}<|{{ m.role }}|>{% endif %}",
        "{% set who = m.role %}<|{{ who }}|>",
        "{% macro tag(name) %}<|{{ name }}|>{% endmacro %}{{ tag('im_end') }}",
        "{{ '<' ~ 'think>' }}",
        "{ {{- 1 }}\r\n{ {%- if m %}2{% endif -%} \r }",
        "{{ [1] | tojson | replace('[', '(') }}{{ ([1] | tojson)[0] == '[' }}{{ '[' in [1] | tojson }}",
        "{% raw %} <{ {% endraw %}\n  {#- a note #}\n {{- '[' }}\n",
    ],
)
def test_a_template_can_put_its_own_control_tokens_together(turn):
    template = "{% for m in messages %}" + turn + "{{ m.content }}{% endfor %}\n\n"
    tokenizer = byte_level(template, (*SPECIAL, "<|user|>", "<|critic|>"))
    messages = [USER, {"role": "critic", "content": "no"}]
    assert Chat(tokenizer).prompt(messages) == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize(
    ("keywords", "output", "want"),
    [
        ({}, "<think>\n a  b \n</think>\n\n c\n", (" c\n", "a  b")),
        ({}, "\n<think></think>\n\n\nc", ("\nc", "")),
        ({}, " c <think>a</think>", (" c <think>a</think>", "")),
        ({}, "<think>a <think> b", ("", "a <think> b")),
        ({"enable_thinking": True}, "a</think>c</think>", ("c</think>", "a")),
        ({"enable_thinking": False}, "<think>a", ("<think>a", "")),
    ],
)
@pytest.mark.parametrize("tags", ["<think></think>", "[THINK][/THINK]"])
def test_reasoning_comes_first_in_tokens_or_in_plain_text(keywords, output, want, tags):
    def retag(text):
        return text.replace("<think>", tags[:7]).replace("</think>", tags[7:])

    chat = Chat(byte_level(retag(HERMES)))
    assert parsed(chat, retag(output), chat.prompt(**keywords)) == (*map(retag, want), [])


def test_a_prefill_can_leave_the_reasoning_open():
    chat = chat_of("hermes")
    for prefill, want in (("<think>So", ("b", "a")), ("<think>So</think>It is", ("a</think>b", ""))):
        prompt = chat.prompt([USER, {"role": "assistant", "content": prefill}], continue_final_message=True)
        assert parsed(chat, "a</think>b", prompt) == (*want, [])


def test_a_marker_that_is_spelled_in_ordinary_tokens_is_text():
    chat, output = chat_of("hermes"), "<think>" + FAMILIES["hermes"].two_calls
    assert chat.parse(chat.prompt(tools=TOOLS), byte_ids(chat.tokenizer, output.encode())) == (output, "", [])


def test_sentencepieces_space_goes_only_from_the_start():
    chat = Chat(FAMILIES["hermes"].tokenizer(sentencepiece))
    the, opening, closing = chat.tokenizer.convert_tokens_to_ids(["▁the", "<think>", "</think>"])
    assert chat.parse(chat.prompt(), [the, the]) == ("the the", "", [])
    assert chat.parse(chat.prompt(), [opening, the, closing, the]) == (" the", "the", [])


def test_stop_strings_are_sought_in_the_answer_alone():
    chat, output = chat_of("hermes"), "<think>Oslo</think>" + FAMILIES["hermes"].two_calls + "To Oslo!"
    assert parsed(chat, output, stop=["Oslo"]) == ("To ", "Oslo", CALLS)
    assert parsed(chat, output, stop=["</think>"]) == ("", "Oslo", [])
    assert parsed(chat, output, stop=["</tool_call>"]) == ("", "Oslo", CALLS[:1])


def test_the_raw_text_can_be_had_and_calls_need_tools():
    chat, output = chat_of("hermes-text"), "<think>a</think>" + FAMILIES["hermes"].two_calls
    assert parsed(chat, output, chat.prompt(), skip_special_tokens=False) == (output, "", [])
    prompt = chat.prompt(tools=TOOLS, tool_choice="none")
    assert prompt == chat.prompt() and parsed(chat, output, prompt) == (FAMILIES["hermes"].two_calls, "a", [])


@pytest.mark.parametrize(
    "body",
    ['{"name": 1}', '{"name": "f", "arguments": [1]}', '{"name": "f", "city": 1}', "[" * 5000, "", "NaN"],
)
def test_a_malformed_call_stays_text(body):
    output = f"a <tool_call>{body}</tool_call> b"
    assert parsed(chat_of("hermes-text"), output) == (output, "", [])


@pytest.mark.parametrize(
    ("name", "before", "repeated", "after"),
    [
        ("qwen-xml", "<function=find>\n", "<parameter=city>\nOslo\n", "</function>"),
        ("qwen-xml", "<function=find>\n", "<parameter=", "</function>"),
        ("qwen-xml", "<function=find>\n", "Oslo", "</function>"),
        ("glm", "find", "<arg_key>city</arg_key>Oslo</arg_value>", ""),
        ("glm", "find", "<arg_key>city</arg_key><arg_value>Oslo", ""),
        ("glm", "find", " ", "Oslo"),
        ("olmo", "find(city", " ", "Oslo)"),
    ],
)
def test_malformed_arguments_are_not_dropped_and_are_read_once(name, before, repeated, after):
    chat, calls = chat_of(name), FORMATS[name]
    output = calls.openers[0] + before + repeated + after + calls.closer
    assert parsed(chat, output, skip_special_tokens=False) == (output, "", [])
    # A model can loop like this. Going back over the text for each repeat would take many minutes.
    with pytest.raises(ValueError, match="not a tool call"):
        list(calls.read(before + repeated * 500_000 + after, chat.prompt(tools=TOOLS).answer.tools))


def test_an_answer_in_json_is_not_a_bare_call():
    for output in (
        '{"name": "Ada", "parameters": {}}',
        '{"age": 3}',
        'See {"name": "wait", "parameters": {}}',
    ):
        assert parsed(chat_of("llama3"), output) == (output, "", [])


@pytest.mark.parametrize(
    ("schema", "text", "want"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"\n b', '"a"\n b'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/$defs/point"}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/$defs/loop"}, "1", "1"),
    ],
)
def test_an_unquoted_argument_gets_its_schemas_type(schema, text, want):
    chat, known = chat_of("qwen-xml"), {"point": {"type": "object"}, "loop": {"$ref": "#/$defs/loop"}}
    prompt = chat.prompt(tools=[tool("f", {"properties": {"a": schema}, "$defs": known})])
    output = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert json.dumps(parsed(chat, output, prompt)[2]) == json.dumps([("f", {"a": want})])


def test_ids_follow_from_the_prompt_and_the_call():
    chat = chat_of("hermes")

    def ids(content):
        prompt = chat.prompt([{"role": "user", "content": content}], tools=TOOLS)
        parser = detokenizer_for(chat.vocabulary, prompt, SamplingParams())
        parser.extend(plain_ids(chat.tokenizer, FAMILIES["hermes"].two_calls * 2))
        return [call.id for call in parser.tool_calls]

    assert ids("a") == ids("a") and len({*ids("a"), *ids("b")}) == 8


NO_RESULTS = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "messages", "keywords", "error"),
    [
        (CHATML, [USER], {"tools": TOOLS}, "no place for them"),
        (CHATML, called(), {}, "tool calls, but this chat template has no place"),
        (NO_RESULTS, called(), {}, "result, but this chat template has no place"),
        (chatml(), [USER], {"tools": TOOLS, "tool_choice": "auto"}, "unknown format"),
        (HERMES, [USER], {"tool_choice": "required"}, "there are no tools"),
        (HERMES, [USER], {"tools": TOOLS, "tool_choice": tool("go", {})}, "names 'go'"),
        (HERMES, [USER], {"tools": TOOLS, "tool_choice": ["find"]}, "tool_choice must be"),
        (HERMES, [USER], {"tools": TOOLS * 2}, "two functions named"),
        (HERMES, [USER], {"tools": TOOLS * 300}, "may have 512"),
        (HERMES, [USER], {"tools": ["find"]}, "tools must be"),
    ],
)
def test_refusals(template, messages, keywords, error):
    with pytest.raises(ValueError, match=error):
        Chat(byte_level(template)).prompt(messages, **keywords)
