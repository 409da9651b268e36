"""How each family writes its tool calls. One record serves to parse them, to write them and to force them.

Calls are written as `start`, then `head`, the arguments and `tail` for each with a `separator` between, and
then `end`. NAME in `head` stands for the function's name, and KEY for an argument's.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from samebits.text.arguments import JSON, read_argument
from samebits.text.tools import NAME, Function, Tools

Call = tuple[str, dict[str, Any]]
_NAME = f"(?P<name>{NAME.pattern})"

# A bare call has no marker, so the answer starts like this.
BARE_START = r'\s{0,64}\{\s{0,64}"(name|type)"'


class Keyed(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    before: str
    after: str
    separator: str = ""
    text_until: str | None = None  # If it is given, a string has no quotes and runs up to this tag.


class CallFormat(NamedTuple):
    signs: tuple[str, ...]  # A template that uses the format has all of these in its source.
    # It takes the text between an opener and the closer, and raises ValueError unless that is whole calls.
    read: Callable[[str, Tools], Iterator[Call]]
    openers: tuple[str, ...]  # The first is how `start`, or else `head`, begins. Bare calls have none.
    head: str
    tail: str = ""
    closer: str | None = None  # With none, calls run to the end of the answer.
    start: str = ""
    separator: str | None = ""  # None if an answer has only one call.
    end: str = ""
    keyed: Keyed | None = None
    markers: tuple[str, ...] = ()  # The other tags in it that a vocabulary may have as single tokens.
    short_ids: bool = False  # Its templates take only ids of nine letters and digits.

    @property
    def all_markers(self) -> tuple[str, ...]:
        return (*self.openers, *filter(None, [self.closer]), *self.markers)

    def write(self, calls: Sequence[Call]) -> str:
        """For a template that leaves it to the caller to put calls in a message's content."""
        written = (self.head.replace("NAME", name) + self._arguments(given) for name, given in calls)
        return self.start + (self.separator or "").join(call + self.tail for call in written) + self.end

    def _arguments(self, given: dict[str, Any]) -> str:
        if (keyed := self.keyed) is None or not isinstance(given, dict):
            return json.dumps(given, ensure_ascii=False)
        return keyed.separator.join(
            keyed.before.replace("KEY", key)
            + (
                value
                if keyed.text_until and isinstance(value, str)
                else json.dumps(value, ensure_ascii=False)
            )
            + keyed.after
            for key, value in given.items()
        )


def _expect(pattern: str, text: str, place: int) -> re.Match[str]:
    if not (found := re.compile(pattern, re.DOTALL).match(text, place)):
        raise ValueError("this is not a tool call")
    return found


def _as_arguments(value: Any) -> dict[str, Any]:
    """Some models quote the whole object, as OpenAI's API does."""
    value = JSON.decode(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise ValueError("a call's arguments must be an object")
    return value


def _read_objects(text: str, tools: Tools) -> Iterator[Call]:
    """Objects with a name and arguments, alone or in lists."""
    text, place = text.strip(), 0
    while place < len(text):
        value, place = JSON.raw_decode(text, place)
        place = _expect(r"[\s;,]*", text, place).end()
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                raise ValueError("a call must have a name")
            keys = [key for key in ("arguments", "parameters") if key in call]
            if not keys and call.keys() - {"name", "id", "type"}:
                raise ValueError("a call's arguments must be in a field of their own")
            yield call["name"], _as_arguments(call[keys[0]]) if keys else {}


def _read_bare(text: str, tools: Tools) -> Iterator[Call]:
    """With no marker, only a tool's name tells a call from an answer in JSON."""
    for name, arguments in _read_objects(text, tools):
        if name not in tools.functions:
            raise ValueError("this is not one of the tools")
        yield name, arguments


def _read_headed(head: str, tail: str, text: str, tools: Tools) -> Iterator[Call]:
    """Calls whose name is outside the JSON of their arguments. `head` and `tail` are patterns."""
    place = 0
    while place < len(text):
        found = _expect(rf"\s*{head}\s*", text, place)
        arguments, place = JSON.raw_decode(text, found.end())
        place = _expect(rf"\s*{tail}\s*", text, place).end()
        yield found["name"], _as_arguments(arguments)


def _read_tagged(head: str, argument: str, tail: str, text: str, tools: Tools) -> Iterator[Call]:
    """One call with tags round each argument. `head`, `argument` and `tail` are patterns.

    Each argument must begin where the last one ended. A search would pass over one that is malformed, and
    would go through the rest of the text again for each.
    """
    found, texts = _expect(rf"\s*{head}", text, 0), {}
    place, pattern = found.end(), re.compile(rf"\s*{argument}", re.DOTALL)
    while given := pattern.match(text, place):
        texts[given["key"]], place = given["value"], given.end()
    _expect(rf"\s*+{tail}\s*\Z", text, place)
    root, strict = tools.functions.get(found["name"], Function({}, False))
    known = root["properties"] if isinstance(root.get("properties"), dict) else {}
    arguments = {key: read_argument(value, known.get(key), root, strict) for key, value in texts.items()}
    yield found["name"], arguments


def _read_keywords(text: str, tools: Tools) -> Iterator[Call]:
    """Calls as in Python, with keywords whose values are JSON."""
    place = 0
    while place < len(text):
        found, arguments = _expect(rf"\s*{_NAME}\(\s*", text, place), {}
        place = found.end()
        while not text.startswith(")", place):
            key = _expect(r"([^=()]+)=\s*", text, place)
            arguments[key[1].rstrip()], place = JSON.raw_decode(text, key.end())
            place = _expect(r"\s*,?\s*", text, place).end()
        place = _expect(r"\)\s*", text, place).end()
        yield found["name"], arguments


_OBJECT = '{"name": "NAME", "arguments": '
_MISTRAL = CallFormat(
    ("[TOOL_CALLS]",),
    _read_objects,
    ("[TOOL_CALLS]",),
    _OBJECT,
    "}",
    start="[TOOL_CALLS][",
    separator=", ",
    end="]",
    short_ids=True,
)
_LLAMA = CallFormat(
    ('"parameters": ', "ipython"),
    _read_bare,
    (),
    '{"name": "NAME", "parameters": ',
    "}",
    separator=None,
    markers=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
)
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DEEPSEEK = CallFormat(
    (_CALLS_BEGIN,),
    partial(_read_headed, f"{_CALL_BEGIN}{_NAME}{_SEP}", _CALL_END),
    (_CALLS_BEGIN,),
    f"{_CALL_BEGIN}NAME{_SEP}",
    _CALL_END,
    _CALLS_END,
    start=_CALLS_BEGIN,
    end=_CALLS_END,
    markers=(_CALL_BEGIN, _CALL_END, _SEP),
)

# A template has the first of these whose signs it shows.
FORMATS = {
    "qwen-xml": CallFormat(
        ("<tool_call>", "<function="),
        partial(
            _read_tagged,
            rf"<function={_NAME}>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            "</function>",
        ),
        ("<tool_call>",),
        "<tool_call>\n<function=NAME>\n",
        "</function>\n</tool_call>",
        "</tool_call>",
        separator="\n",
        keyed=Keyed("<parameter=KEY>\n", "\n</parameter>\n", text_until="</parameter>"),
    ),
    "glm": CallFormat(
        ("<tool_call>", "<arg_key>"),
        partial(
            _read_tagged,
            _NAME,
            r"<arg_key>(?>(?P<key>.*?)</arg_key>)\s*<arg_value>(?P<value>.*?)</arg_value>",
            "",
        ),
        ("<tool_call>",),
        "<tool_call>NAME",
        "</tool_call>",
        "</tool_call>",
        keyed=Keyed("<arg_key>KEY</arg_key><arg_value>", "</arg_value>", text_until="</arg_value>"),
        markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "granite": CallFormat(
        ("<|tool_call|>",),
        _read_objects,
        ("<|tool_call|>", "<tool_call>"),
        _OBJECT,
        "}",
        start="<|tool_call|>[",
        separator=", ",
        end="]",
    ),
    "hermes": CallFormat(
        ("<tool_call>",),
        _read_objects,
        ("<tool_call>",),
        "<tool_call>\n" + _OBJECT,
        "}\n</tool_call>",
        "</tool_call>",
        separator="\n",
    ),
    "mistral-args": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"),
        partial(_read_headed, rf"{_NAME}(\[CALL_ID\]\w*)?\[ARGS\]", r"(\[TOOL_CALLS\])?"),
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS]NAME[ARGS]",
        markers=("[ARGS]", "[CALL_ID]"),
        short_ids=True,
    ),
    "mistral-spaced": _MISTRAL._replace(signs=("[TOOL_CALLS] [",), start="[TOOL_CALLS] ["),
    "mistral": _MISTRAL,
    "deepseek-fenced": _DEEPSEEK._replace(
        signs=(_CALLS_BEGIN, "```json"),
        read=partial(_read_headed, rf"{_CALL_BEGIN}function{_SEP}{_NAME}\s*```json", rf"```\s*{_CALL_END}"),
        head=f"{_CALL_BEGIN}function{_SEP}NAME\n```json\n",
        tail=f"\n```{_CALL_END}",
        separator="\n",
    ),
    "deepseek": _DEEPSEEK,
    "olmo": CallFormat(
        ("<function_calls>",),
        _read_keywords,
        ("<function_calls>",),
        "NAME(",
        ")",
        "</function_calls>",
        start="<function_calls>",
        separator="\n",
        end="</function_calls>",
        keyed=Keyed("KEY=", "", ", "),
    ),
    "llama4": _LLAMA._replace(signs=(*_LLAMA.signs, "<|python_start|>"), separator=""),
    "llama3": _LLAMA,
}


def call_format(template: str) -> CallFormat | None:
    source = template.replace('\\"', '"')
    return next((each for each in FORMATS.values() if all(sign in source for sign in each.signs)), None)
