"""The grammar of tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from samebits.grammar.lark import ANY_TEXT, Lark, either, quoted
from samebits.json_schema import MAX_SCHEMA_CHARACTERS, check_json_schema
from samebits.text.arguments import branches, is_free_text, listed_values
from samebits.text.call_formats import BARE_START, CallFormat, Keyed
from samebits.text.markers import CHANNEL, CONSTRAIN, MESSAGE
from samebits.text.tools import NAME, Function, Tools

# Where each argument has a grammar of its own, the definitions are repeated for those that refer to them.
MAX_REPEATED_CHARACTERS = 8 * MAX_SCHEMA_CHARACTERS
# An object with one of these is more than a list of its properties.
_COMPOUND = ("$ref", "anyOf", "oneOf", "allOf", "minProperties", "maxProperties")


def checked_functions(tools: Tools, follow_loose_schemas: bool) -> dict[str, Function]:
    """Each with a schema for an object. One that is not strict takes any, unless its own is followed."""
    functions = {}
    for name, (schema, strict) in tools.functions.items():
        if not NAME.fullmatch(name):
            raise ValueError(f"tools has the name {name!r}; it must have up to 128 letters, digits or _.:/-")
        if schema.get("type", "object") != "object":
            raise ValueError(f"tools has a function {name!r} whose parameters are not of type object")
        # A model that is given a list of arguments is not meant to invent others.
        closed = {"additionalProperties": False} if "properties" in schema and not strict else {}
        followed = {**closed, **schema} if strict or follow_loose_schemas else {}
        functions[name] = Function({**followed, "type": "object"}, strict)
    check_json_schema("tools", {name: function.parameters for name, function in functions.items()})
    return functions


def channel_call(lark: Lark, functions: Mapping[str, Function]) -> str:
    """One of gpt-oss's, whose recipient comes before the channel or after it."""
    json_type = f"{quoted(' ')} {lark.literal(CONSTRAIN)}? {quoted('json')}"
    choices = []
    for name, (schema, strict) in functions.items():
        headers = (f"{CHANNEL}commentary to=functions.NAME", f" to=functions.NAME{CHANNEL}commentary")
        header = either(lark.literal(each, NAME=name) for each in headers)
        choices.append(f"{header} ({json_type})? {lark.literal(MESSAGE)} {lark.json(schema, not strict)}")
    return either(choices)


class Calls:
    """The calls of one answer. They are `beside_json` if that may be structured output instead."""

    def __init__(
        self,
        lark: Lark,
        calls: CallFormat,
        functions: Mapping[str, Function],
        parallel: bool,
        beside_json: bool,
    ) -> None:
        self._lark, self._repeated = lark, 0
        # A bare call starts as a JSON answer does, and only two JSON grammars can share their start.
        self._as_json = beside_json and not calls.openers
        self._format = calls = calls._replace(head="", tail="") if self._as_json else calls
        self._arguments = {name: self._arguments_of(name, each) for name, each in functions.items()}
        first = (calls.start + calls.head).removeprefix(calls.openers[0] if calls.openers else "")
        more = (
            f"{self._call(calls.separator + calls.head)}*" if parallel and calls.separator is not None else ""
        )
        self._after_opener = lark.rule(f"{self._call(first)} {more} {lark.literal(calls.end)}")

    def alone(self) -> str:
        """An answer that is only calls."""
        lark, calls = self._lark, self._format
        if calls.openers:
            return f"{either(map(lark.literal, calls.openers))} {self._after_opener}"
        tags = [lark.literal(marker) for marker in calls.markers if marker in lark.markers.ids]
        return f"{either(tags)}{{0,2}} {self._after_opener}" if tags else self._after_opener

    def or_text(self) -> str:
        """Any text, which calls may follow."""
        lark, calls = self._lark, self._format
        if not calls.openers:
            return either([lark.terminal(f"{ANY_TEXT} & ~/{BARE_START}(?s:.*)/"), self.alone()])
        return either([ANY_TEXT, f"{either(map(lark.text_through, calls.openers))} {self._after_opener}"])

    def _call(self, head: str) -> str:
        lark, tail = self._lark, self._format.tail
        return lark.rule(
            either(
                f"{lark.literal(head, NAME=name)} {arguments} {lark.literal(tail)}"
                for name, arguments in self._arguments.items()
            )
        )

    def _arguments_of(self, name: str, function: Function) -> str:
        schema, strict = function
        if self._format.keyed:
            return self._keyed(self._format.keyed, name, function)
        if self._as_json:
            # Its own `$id` keeps the schema's references pointing into it.
            fields = {"name": {"const": name}, "parameters": {"$id": "urn:parameters", **schema}}
            schema = {
                "type": "object",
                "properties": fields,
                "required": [*fields],
                "additionalProperties": False,
            }
        return self._lark.json(schema, not strict)

    def _keyed(self, keyed: Keyed, name: str, function: Function) -> str:
        """The properties in their order, each of which may be left out unless it is required."""
        lark, (schema, strict) = self._lark, function
        properties, required = schema.get("properties", {}), schema.get("required", [])
        plain = isinstance(properties, dict) and isinstance(required, list)
        if not plain or (strict and any(key in schema for key in _COMPOUND)):
            raise ValueError(
                f"tools has a function {name!r} whose parameters are not a plain list of properties, "
                "which this model's calls need"
            )
        properties = properties | {
            key: {} for key in required if isinstance(key, str) and key not in properties
        }
        # These are the rest of the arguments when none has been written yet, and when one has.
        first = later = ""
        for key, wanted in reversed(properties.items()):
            item = lark.rule(f"{lark.literal(keyed.before, KEY=key)} {self._value(keyed, wanted, function)}")
            separated = f"{lark.literal(keyed.separator)} {item}"
            if key in required:
                first, later = lark.rule(f"{item} {later}"), lark.rule(f"{separated} {later}")
            else:
                first = lark.rule(f"{item} {later} | {first}" if first else f"{item}?")
                later = lark.rule(f"({separated})? {later}")
        return first

    def _value(self, keyed: Keyed, schema: Any, function: Function) -> str:
        """A value and what follows it. A string that has limits is written as JSON, so that they hold."""
        lark, (root, strict) = self._lark, function
        choices = branches(schema, root)
        if keyed.text_until and any(map(is_free_text, choices)):
            after_tag = keyed.after.partition(keyed.text_until)[2]
            return f"{lark.text_through(keyed.text_until)} {lark.literal(after_tag)}"
        listed = [listed_values(branch) for branch in choices]
        if keyed.text_until and listed and all(listed):
            values = (value for each in listed for value in each or ())
            texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
            return f"{either(map(quoted, texts))} {lark.literal(keyed.after)}"
        whole = {"allOf": [schema]}
        if "$ref" in json.dumps(schema):
            whole |= {key: root[key] for key in ("$defs", "definitions") if key in root}
            self._repeated += len(json.dumps(whole))
            if self._repeated > MAX_REPEATED_CHARACTERS:
                raise ValueError("tools has too many arguments that refer to large definitions")
        return f"{lark.json(whole, not strict)} {lark.literal(keyed.after)}"
