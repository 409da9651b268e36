"""The JSON that clients send, and the settings that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from samebits.engine.request import MAX_TOP_LOGPROBS, SamplingParams
from samebits.server.errors import ApiError, blaming

# These cannot change an answer.
IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
# The fields that `SamplingParams` takes as they are.
SETTINGS = ("temperature", "top_k", "top_p", "min_p", "seed", "n", "stop", "stop_token_ids", "ignore_eos")
# Every stop is looked for after every token, on the thread that all requests share.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256

Neutral = Mapping[str, tuple[Any, ...]]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Strict(BaseModel):
    """Nothing is coerced, and nothing that could change an answer is passed over. A null is left out."""

    model_config = ConfigDict(strict=True, extra="forbid")
    # OpenAI's fields that are not implemented, and the values with which each asks for nothing.
    NEUTRAL: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if name not in IGNORED and value not in (None, *cls.NEUTRAL.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])[1:]
        if error["type"] == "extra_forbidden":
            raise ApiError(400, f"{field} is not supported; leave it out", field, "unsupported_parameter")
        reason = error["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{field or 'the body'}: {reason}", field or None)


class StreamOptions(Strict):
    NEUTRAL: ClassVar[Neutral] = {"include_obfuscation": (False,)}

    include_usage: bool = False


class Body(Strict):
    """What the two endpoints share. The defaults are OpenAI's."""

    NEUTRAL: ClassVar[Neutral] = {"frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},)}

    model: str | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def _params(self, **more: Any) -> SamplingParams:
        with blaming("max_tokens", *SETTINGS):
            return SamplingParams(**{name: getattr(self, name) for name in SETTINGS}, **more)


class CompletionBody(Body):
    NEUTRAL: ClassVar[Neutral] = {**Body.NEUTRAL, "best_of": (1,), "suffix": ("",)}

    prompt: list[Any]  # strings or lists of token ids
    max_tokens: int = 16
    echo: bool = False
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

        if is_prompt(prompt):
            return [prompt]
        if not isinstance(prompt, list) or not all(map(is_prompt, prompt)):
            raise ValueError("Input should be a string, a list of token ids, or a list of those")
        return prompt

    def params(self) -> SamplingParams:
        scored = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        return self._params(
            max_tokens=self.max_tokens, top_logprobs=self.logprobs or 0, prompt_logprobs=scored
        )


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    NEUTRAL: ClassVar[Neutral] = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] = Field(fail_fast=True)
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        named = {} if self.name is None else {"name": self.name}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class TemplateOptions(Strict):
    """A closed list, since other keywords would let a client replace the template itself."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: Literal["low", "medium", "high"] | None = None


class ChatBody(Body):
    NEUTRAL: ClassVar[Neutral] = {
        **Body.NEUTRAL,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    def params(self, context: int) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        most = self.max_completion_tokens or self.max_tokens or context
        return self._params(max_tokens=most, top_logprobs=self.top_logprobs)
