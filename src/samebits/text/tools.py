"""The tools that a chat offers, and the calls that a model makes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_TOOLS = 512
_MODES = ("auto", "none", "required")
# Several formats write a name with no quotes round it.
NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class ToolCall:
    id: str  # follows from the prompt and the call, so it repeats when they do
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """The call in OpenAI's form, in which the arguments are JSON text."""
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


class Function(NamedTuple):
    parameters: Mapping[str, Any]  # the JSON schema of its arguments
    strict: bool


class Tools(NamedTuple):
    """The functions that an answer may call, by name."""

    functions: Mapping[str, Function]
    required: bool = False
    parallel: bool = True
    narrowed: bool = False  # The model is shown other tools too, which it may not call.

    @property
    def need_grammar(self) -> bool:
        strict = any(function.strict for function in self.functions.values())
        return strict or self.required or self.narrowed or not self.parallel


def _function_of(tool: Any) -> Mapping[str, Any]:
    """OpenAI's chat API wraps a function in an object, and its Responses API does not."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(
            'tools must be Python functions, or like {"type": "function", "function": {"name": ...}}'
        )
    return function


def tool_list(tools: Any) -> list[Any]:
    """A tool may be given as a Python function, whose signature and docstring describe it."""
    if not isinstance(tools, list | tuple | None):
        raise TypeError(f"tools is a {type(tools).__name__}; it must be a list")
    if len(tools := tools or ()) > MAX_TOOLS:
        raise ValueError(f"tools has {len(tools)} entries; it may have {MAX_TOOLS}")
    # A user of the ops alone does not need transformers.
    from transformers.utils import get_json_schema

    return [get_json_schema(tool) if callable(tool) else tool for tool in tools]


def strict_names(tools: list[Any]) -> list[str]:
    return [function["name"] for function in map(_function_of, tools) if function.get("strict")]


def for_template(tool: Mapping[str, Any], described: bool) -> Mapping[str, Any]:
    """`strict` is for the grammar and not the model. Some templates need every tool to be `described`."""
    function = {key: value for key, value in _function_of(tool).items() if key != "strict"}
    if described:
        function.setdefault("description", "")
    return {**tool, "function": function} if "function" in tool else function


def _read_choice(choice: Any) -> tuple[str, list[str] | None]:
    """Returns the mode, and the names of the only tools that may be called."""
    if isinstance(choice, str) and choice in _MODES:
        return choice, None
    try:
        if choice["type"] == "function":
            return "required", [_function_of(choice)["name"]]
        allowed = choice.get("allowed_tools", choice)
        if choice["type"] == "allowed_tools" and allowed["mode"] in ("auto", "required"):
            return allowed["mode"], [_function_of(tool)["name"] for tool in allowed["tools"]]
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        'tool_choice must be "auto", "none", "required", {"type": "function", "function": {"name": ...}} '
        'or {"type": "allowed_tools", ...}'
    )


def offered_tools(tools: list[Any], choice: Any, parallel: bool) -> Tools | None:
    """What an answer may call, if anything."""
    mode, names = _read_choice(choice)
    functions: dict[str, Function] = {}
    for function in map(_function_of, tools):
        name, parameters = function["name"], function.get("parameters") or {"properties": {}}
        if name in functions:
            raise ValueError(f"tools has two functions named {name!r}")
        if not isinstance(parameters, Mapping):
            raise ValueError(f"tools has a function {name!r} whose parameters are not a JSON schema")
        functions[name] = Function(parameters, bool(function.get("strict")))
    if names is not None:
        if unknown := [name for name in names if name not in functions]:
            raise ValueError(f"tool_choice names {unknown[0]!r}, which is not one of the tools")
        functions = {name: functions[name] for name in names}
    if mode == "required" and not functions:
        raise ValueError("tool_choice asks for a call, but there are no tools")
    if mode == "none" or not functions:
        return None
    one_call = isinstance(choice, Mapping) and choice["type"] == "function"
    return Tools(functions, mode == "required", parallel and not one_call, len(functions) < len(tools))
