"""The body of a chat, and what it shares with that of the Responses API."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from samebits.sampling_params import SamplingParams
from samebits.server.bodies import MAX_ITEMS, Body, Neutral, Strict, TopCount
from samebits.server.errors import ApiError
from samebits.server.json_text import has_more_items
from samebits.text.tools import MAX_TOOLS, NAME

MAX_MESSAGES, MAX_PARTS = 8192, 1024

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Json = dict[str, Any]


def _need_finite(value: Any) -> Any:
    """The parser lets NaN and 1e999 through, which neither a prompt nor a response could hold as JSON."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("it has a number that is not finite") from None
    return value


class TextPart(Strict):
    type: Literal["text"]
    text: str


def as_parts(content: Any, kind: str) -> Any:
    """A string stands for one part of that kind."""
    for part in content if isinstance(content, list) else ():
        if (
            isinstance(part, dict)
            and "text" not in part
            and not str(given := part.get("type")).endswith("text")
        ):
            raise ValueError(f"it has a part of type {given}; only text is implemented")
    return [{"type": kind, "text": content}] if isinstance(content, str) else content


def check_arguments(texts: Iterable[str]) -> None:
    """They are parsed too, so they have the same limit as the body."""
    if has_more_items("".join(texts).encode(errors="replace"), MAX_ITEMS):
        raise ValueError(
            f"its tool calls' arguments may have at most {MAX_ITEMS} strings, arrays and objects"
        )


class Called(Strict):
    IDLE: ClassVar[tuple[str, ...]] = ("parsed_arguments",)

    name: str
    arguments: str = ""


class Call(Strict):
    IDLE: ClassVar[tuple[str, ...]] = ("index",)

    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Strict):
    NEUTRAL: ClassVar[Neutral] = {"annotations": ([],), "refusal": ("",), "tool_calls": ([],)}
    IDLE: ClassVar[tuple[str, ...]] = ("parsed",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = Field(max_length=MAX_PARTS, fail_fast=True)
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = Field(None, max_length=MAX_PARTS, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_only_calls(cls, given: Any) -> Any:
        silent = isinstance(given, dict) and given.get("role") == "assistant" and given.get("content") is None
        return {**given, "content": []} if silent else given

    @field_validator("content", mode="before")
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        return as_parts(content, "text")

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning or self.reasoning_content):
            raise ValueError("only an assistant's message may have tool calls or reasoning")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError('it must have a tool_call_id if, and only if, its role is "tool"')
        return self

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        others = self.model_dump(exclude={"role", "content"}, exclude_none=True)
        return {"role": role, "content": "\n".join(part.text for part in self.content), **others}


class Function(Strict):
    name: str = Field(pattern=f"^{NAME.pattern}$")
    description: str | None = None
    parameters: Annotated[Json | None, AfterValidator(_need_finite)] = None
    strict: bool = False

    def as_tool(self) -> Json:
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in given.items() if value is not None}
        return {"type": "function", "function": function | {"strict": self.strict}}


class Tool(Strict):
    type: Literal["function"]
    function: Function


class TemplateOptions(Strict):
    """A closed list, since other keywords would let a client replace the template itself."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: Effort | None = None


class ConversationBody(Body):
    FIELD: ClassVar[str]  # the one that holds the conversation

    tool_choice: Annotated[Any, AfterValidator(_need_finite)] = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: TopCount = 0
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @abstractmethod
    def conversation(self) -> list[Json]: ...

    @property
    @abstractmethod
    def offered(self) -> list[Function]: ...

    @property
    @abstractmethod
    def token_limit(self) -> int | None: ...

    @property
    @abstractmethod
    def wants_logprobs(self) -> bool: ...

    @property
    def constrains_calls(self) -> bool:
        """Whether its tools may need a grammar."""
        free = self.tool_choice == "auto" and self.parallel_tool_calls
        return bool(self.offered) and not (free and not any(each.strict for each in self.offered))

    def params(self, defaults: Mapping[str, Any], context: int) -> SamplingParams:
        if self.top_logprobs and not self.wants_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self._params(defaults, max_tokens=self.token_limit or context, top_logprobs=self.top_logprobs)

    def template_options(self) -> Json:
        """The keywords for `LLM.chat_prompt`."""
        options = self._own_options()
        if options.get("reasoning_effort") == "none":
            # Most templates have a switch in place of an effort.
            options |= {"enable_thinking": False, "thinking": False}
        if self.offered or self.tool_choice != "auto":
            tools = [function.as_tool() for function in self.offered]
            options |= {"tools": tools, "tool_choice": self.tool_choice}
            options |= {"parallel_tool_calls": self.parallel_tool_calls}
        return options | self.chat_template_kwargs.model_dump(exclude_none=True)

    @abstractmethod
    def _own_options(self) -> Json: ...


class ChatBody(ConversationBody):
    FIELD: ClassVar[str] = "messages"
    NEUTRAL: ClassVar[Neutral] = {
        **Body.NEUTRAL,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": ("medium",),
        "add_special_tokens": (False,),
        "documents": ([],),
        "echo": (False,),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @field_validator("messages")
    @classmethod
    def _count_arguments(cls, messages: list[Message]) -> list[Message]:
        check_arguments(call.function.arguments for each in messages for call in each.tool_calls or ())
        return messages

    def conversation(self) -> list[Json]:
        return [message.for_template() for message in self.messages]

    @property
    def offered(self) -> list[Function]:
        return [tool.function for tool in self.tools]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    def _own_options(self) -> Json:
        options = self.model_dump(include={"reasoning_effort", "add_generation_prompt"}, exclude_none=True)
        if self.continue_final_message:
            if self.add_generation_prompt:
                message = (
                    "continue_final_message leaves the last turn open, so add_generation_prompt must be false"
                )
                raise ApiError(400, message, "continue_final_message")
            options.update(continue_final_message=True, add_generation_prompt=False)
        return options
