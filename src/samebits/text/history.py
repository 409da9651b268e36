"""Earlier tool calls, their results and reasoning, in the shape that a template can show.

Templates differ: some want arguments as an object and some as text, some show only one call of a message,
and some show none. What a template does is found by rendering a small chat and looking for its words.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product, takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from samebits.text.call_formats import CallFormat
from samebits.text.tools import ToolCall

Message = Mapping[str, Any]
# Templates and clients have these names for a message's reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class _Style(NamedTuple):
    """How a message's calls are given to a template."""

    empty_content: str | None
    arguments_as_text: bool

    def apply(self, message: Message) -> Message:
        calls = [
            {**call, "function": {**call["function"], "arguments": self._arguments(call["function"])}}
            for call in message["tool_calls"]
        ]
        return {**message, "content": message.get("content") or self.empty_content, "tool_calls": calls}

    def _arguments(self, function: Message) -> Any:
        given = function["arguments"]
        as_text = self.arguments_as_text and not isinstance(given, str)
        return json.dumps(given, ensure_ascii=False) if as_text else given


def _standard_call(call: Any) -> Any:
    """OpenAI's form, but with the arguments parsed. A call of another shape is the template's to read."""
    call = call.as_dict() if isinstance(call, ToolCall) else call
    call = call.model_dump() if hasattr(call, "model_dump") else call
    if not _is_standard(call):
        return call
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # Text that is not an object is shown as it is, so that a model can be told of its mistake.
        with contextlib.suppress(ValueError):
            arguments = parsed if isinstance(parsed := json.loads(arguments), dict) else arguments
    return {"type": "function", **call, "function": {**call["function"], "arguments": arguments}}


def _is_standard(call: Any) -> bool:
    function = call.get("function") if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _has_calls(message: Message) -> bool:
    calls = message.get("tool_calls")
    return isinstance(calls, list) and all(map(_is_standard, calls))


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """A message with several calls becomes a message for each, followed by that call's result."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if not _has_calls(message):
            yield message
            continue
        following = map(messages.__getitem__, range(place, len(messages)))
        results = list(takewhile(lambda result: result["role"] == "tool", following))
        place += len(results)
        order = {str(call.get("id")): index for index, call in enumerate(message["tool_calls"])}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(order)))
        for index, call in enumerate(message["tool_calls"]):
            yield {**(message if index == 0 else {"role": "assistant"}), "tool_calls": [call]}
            yield from results[index : index + 1]
        yield from results[len(message["tool_calls"]) :]


class History:
    """`render` applies the template. `channels` says that it is gpt-oss's."""

    def __init__(self, render: Callable[..., str], calls: CallFormat | None, channels: bool) -> None:
        self._render, self._calls, self._channels = render, calls, channels

    def standard(self, messages: Sequence[Message]) -> Iterator[Message]:
        """The messages with their arguments parsed. This comes before escaping, which must see inside."""
        names: dict[str, str] = {}
        for given in messages:
            message = dict(given)
            if isinstance(calls := message.pop("tool_calls", None) or None, list | tuple):
                calls = list(map(_standard_call, calls))
                names |= {
                    str(each.get("id")): each["function"]["name"] for each in filter(_is_standard, calls)
                }
            if calls is not None:
                message["tool_calls"] = calls
            elif message.get("content") is None:
                message["content"] = ""
            if name := names.get(str(message.get("tool_call_id", ""))):
                message.setdefault("name", name)
            if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
                message |= dict.fromkeys(REASONING_KEYS, reasoning)
            yield message

    def fitted(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages as this template shows them. They are escaped, so markers added here are real."""
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            raise ValueError("a message is a tool's result, but this chat template has no place for one")
        if not any(map(_has_calls, messages)):
            return messages
        if self._style is None and self._calls is None:
            raise ValueError("a message has tool calls, but this chat template has no place for them")
        if self._style is not None and not self._shows_several_calls:
            messages = list(_one_call_each(messages))
        return [self._fit(self._with_ids(message)) for message in messages]

    def samples(self) -> list[str]:
        """Some harmless chats as rendered, which between them have each usual role."""
        system, user, assistant = (
            {"role": role, "content": "Hi"} for role in ("system", "user", "assistant")
        )
        chats = ([system, user], [user, assistant, user])
        return [*map(self._attempt, chats), self._trial(self._style, calls=1)]

    def _fit(self, message: Message) -> Message:
        if not _has_calls(message):
            return message
        content = message.get("content") or ""
        if self._style is None:
            assert self._calls is not None
            calls = [
                (call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]
            ]
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            return others | {"content": content + self._calls.write(calls)}
        if self._channels and content and message.get("thinking"):
            # The template puts either of them on the analysis channel, and refuses both.
            message = {**message, "content": "", "thinking": f"{message['thinking']}\n\n{content}"}
        return self._style.apply(message)

    def _with_ids(self, message: Message) -> Message:
        if not (self._calls and self._calls.short_ids):
            return message
        if _has_calls(message):
            calls = [{**call, "id": _short_id(call.get("id"))} for call in message["tool_calls"]]
            return {**message, "tool_calls": calls}
        if message["role"] == "tool":
            return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
        return message

    @cached_property
    def _style(self) -> _Style | None:
        """The first in which the template shows a call, if it does in any."""
        styles = map(_Style._make, product(("", None), (False, True)))
        return next((style for style in styles if "argument0" in self._trial(style, calls=1)), None)

    @cached_property
    def _shows_several_calls(self) -> bool:
        return "argument1" in self._trial(self._style, calls=2)

    @cached_property
    def _shows_results(self) -> bool:
        return "result0" in self._trial(self._style, calls=1)

    def _trial(self, style: _Style | None, calls: int) -> str:
        """A rendered chat with that many calls and results, or nothing if the template refuses it."""
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
        tool = {
            "type": "function",
            "function": {"name": "f", "description": "A tool", "parameters": parameters},
        }
        made = [ToolCall(f"{i:09}", "f", {"key": f"argument{i}"}) for i in range(calls)]
        called: Message = {"role": "assistant", "content": "Wait"}
        if style:
            called = style.apply({"role": "assistant", "tool_calls": list(map(_standard_call, made))})
        results = [
            {"role": "tool", "name": "f", "tool_call_id": call.id, "content": f"result{i}"}
            for i, call in enumerate(made)
        ]
        return self._attempt([{"role": "user", "content": "Hi"}, called, *results], tools=[tool])

    def _attempt(self, messages: Sequence[Message], **keywords: Any) -> str:
        try:
            return self._render(messages, add_generation_prompt=True, **keywords)
        except (TemplateError, TypeError, ValueError):
            return ""


def _short_id(given: Any) -> str:
    text = str(given)
    if len(text) == 9 and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
