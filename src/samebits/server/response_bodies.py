"""The body of the Responses API, and the chat that it stands for. Nothing is stored between requests."""

from itertools import takewhile
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from samebits.server.bodies import Body, Neutral, ResponseFormat, Strict
from samebits.server.chats import (
    MAX_MESSAGES,
    MAX_PARTS,
    ConversationBody,
    Effort,
    Function,
    Json,
    as_parts,
    check_arguments,
)
from samebits.text.tools import MAX_TOOLS

_NOT_STORED = "this server stores nothing, so send the whole conversation as input"
_LOGPROBS = "message.output_text.logprobs"
_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class Part(Strict):
    IDLE: ClassVar[tuple[str, ...]] = ("annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


def _text(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)


class Item(Strict):
    IDLE: ClassVar[tuple[str, ...]] = ("id", "status", "phase", "encrypted_content", "parsed_arguments")

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: list[Part] = Field([], max_length=MAX_PARTS, fail_fast=True)
    summary: list[Part] = Field([], max_length=MAX_PARTS, fail_fast=True)
    output: list[Part] = Field([], max_length=MAX_PARTS, fail_fast=True)
    call_id: str = ""
    name: str = ""
    arguments: str = ""

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_references(cls, kind: Any) -> Any:
        if kind == "item_reference":
            raise ValueError(_NOT_STORED)
        return kind

    @field_validator("content", "output", mode="before")
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        return as_parts(content, "input_text")

    @model_validator(mode="after")
    def _need_fields(self) -> Self:
        if missing := [name for name in _REQUIRED[self.type] if name not in self.model_fields_set]:
            raise ValueError(f"an item of type {self.type} must have {missing[0]}")
        return self


class FunctionTool(Function):
    type: Literal["function"]


class TextOptions(Strict):
    NEUTRAL: ClassVar[Neutral] = {"verbosity": ("medium",)}

    format: ResponseFormat = ResponseFormat(type="text")

    @field_validator("format", mode="before")
    @classmethod
    def _nest_schema(cls, given: Any) -> Any:
        """This API has beside the type what a chat has under it."""
        if not isinstance(given, dict) or given.get("type") != "json_schema":
            return given
        return {"type": "json_schema", "json_schema": {k: v for k, v in given.items() if k != "type"}}

    @property
    def given_format(self) -> Json:
        named = self.format.json_schema
        return {"type": self.format.type} | ({"name": named.name, "schema": named.schema_} if named else {})


class ReasoningOptions(Strict):
    # The reasoning is given whole, and never as a summary.
    IDLE: ClassVar[tuple[str, ...]] = ("summary", "generate_summary")

    effort: Effort | None = None


class ResponsesBody(ConversationBody):
    FIELD: ClassVar[str] = "input"
    FORMAT_FIELD: ClassVar[str] = "text.format"
    NEUTRAL: ClassVar[Neutral] = {**Body.NEUTRAL, "background": (False,), "truncation": ("disabled",)}
    # `max_tool_calls` limits only built-in tools, of which there are none.
    IDLE: ClassVar[tuple[str, ...]] = ("store", "max_tool_calls", "client_metadata")

    input: list[Item] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], max_length=MAX_PARTS, fail_fast=True)
    n: Literal[1] = 1
    previous_response_id: Any = None
    stored_conversation: Any = Field(None, alias="conversation")

    @field_validator("previous_response_id", "stored_conversation")
    @classmethod
    def _refuse_state(cls, given: Any) -> None:
        raise ValueError(_NOT_STORED)

    @field_validator("response_format", "return_token_ids")
    @classmethod
    def _refuse_chat_fields(cls, given: Any) -> None:
        raise ValueError("it belongs to /v1/chat/completions")

    @field_validator("tools", mode="before")
    @classmethod
    def _only_functions(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") != "function":
                raise ValueError(f"it has one of type {tool.get('type')}; only functions are implemented")
        return tools

    @field_validator("input", mode="before")
    @classmethod
    def _list_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("input")
    @classmethod
    def _count_arguments(cls, items: list[Item]) -> list[Item]:
        check_arguments(item.arguments for item in items)
        return items

    def conversation(self) -> list[Json]:
        """The items of one answer (its reasoning, its text and its calls) make one message."""
        # Many templates take only one system message, so those at the start are joined.
        leading = list(takewhile(_is_instruction, self.input))
        texts = [*filter(None, [self.instructions]), *(_text(item.content) for item in leading)]
        messages: list[Json] = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
        for item in self.input[len(leading) :]:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif item.type != "message" or item.role == "assistant":
                _add_to_answer(messages, item)
            else:
                role = "system" if _is_instruction(item) else "user"
                messages.append({"role": role, "content": _text(item.content)})
        return messages

    @property
    def offered(self) -> list[Function]:
        return list(self.tools)

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or self.top_logprobs > 0

    def _format(self) -> ResponseFormat:
        return self.text.format

    def _own_options(self) -> Json:
        return {"reasoning_effort": self.reasoning.effort} if self.reasoning.effort else {}


def _is_instruction(item: Item) -> bool:
    return item.type == "message" and item.role in ("system", "developer")


def _add_to_answer(messages: list[Json], item: Item) -> None:
    key = {"reasoning": "reasoning_content", "message": "content"}.get(item.type, "")
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(key):
        messages.append({"role": "assistant", "content": ""})
    if key:
        messages[-1][key] = _text(item.content or item.summary)
    else:
        function = {"name": item.name, "arguments": item.arguments}
        messages[-1].setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
