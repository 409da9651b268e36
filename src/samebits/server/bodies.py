"""The JSON that clients send, and the settings that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from samebits.logit_bias import MAX_BIAS_VALUES
from samebits.sampling_params import FIELDS, MAX_TOP_LOGPROBS, SamplingParams
from samebits.server.errors import ApiError, blaming
from samebits.server.json_text import has_more_items

# These cannot change an answer.
IGNORED = {
    "cache_control",
    "include_obfuscation",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_breakpoint",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "user",
}
# The fields that `SamplingParams` takes as they are.
SETTINGS = [name for name, field in FIELDS.items() if field.served]
# Every stop is looked for after every token, on the thread that all requests share.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
# Strings, arrays and objects in a body, and fields in one object.
MAX_ITEMS, MAX_FIELDS = 200_000, 128
MAX_MESSAGES, MAX_PARTS = 8192, 1024
# The prefix cache keeps a key for as long as its pages.
MAX_CACHE_KEY_LENGTH = 1024

Neutral = Mapping[str, tuple[Any, ...]]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
CacheKey = Annotated[str, Field(max_length=MAX_CACHE_KEY_LENGTH)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Strict(BaseModel):
    """Nothing is coerced, and nothing that could change an answer is passed over. A null is left out."""

    model_config = ConfigDict(strict=True, extra="forbid")
    # OpenAI's and vLLM's fields that are not implemented, and the values with which each asks for nothing.
    NEUTRAL: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"it has {len(given)} fields, and may have {MAX_FIELDS}")
        return {
            name: value
            for name, value in given.items()
            if name not in IGNORED and value not in (None, *cls.NEUTRAL.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        if has_more_items(body, MAX_ITEMS):
            raise ApiError(400, f"the body: it may have at most {MAX_ITEMS} strings, arrays and objects")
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
    include_usage: bool = False
    continuous_usage_stats: bool = False


# `Body` declares the settings that are lists or mappings, since each needs a limit.
_scalars: dict[str, Any] = {
    name: (FIELDS[name].annotation, FIELDS[name].default)
    for name in SETTINGS
    if name not in ("stop", "stop_token_ids", "logit_bias")
}
_Settings: Any = create_model("Settings", **_scalars)


class Body(Strict, _Settings):
    """What the two endpoints share. The defaults are OpenAI's, where the checkpoint has none."""

    NEUTRAL: ClassVar[Neutral] = {
        "allowed_token_ids": ([],),
        "bad_words": ([],),
        "best_of": (1,),
        "early_stopping": (False,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "priority": (0,),
        "response_format": ({"type": "text"},),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (True, False),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }

    model: str | None = None
    temperature: float = 1.0
    logit_bias: dict[str, float] | None = None
    stop: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    prompt_cache_key: CacheKey | None = None
    cache_salt: CacheKey | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_BIAS_VALUES:
            raise ValueError(f"it has {len(biases)} tokens, and may have {MAX_BIAS_VALUES}")
        return biases

    def _params(self, defaults: Mapping[str, Any], **more: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in SETTINGS if name in self.model_fields_set}
        settings = {"temperature": self.temperature, **defaults, **given, **more}
        # vLLM's clients turn top_k off with -1. A top_p of 0 leaves only the likeliest token.
        if self.top_k == -1:
            settings["top_k"] = 0
        if self.top_p == 0 and self.top_k >= -1:
            settings.update(top_p=1.0, top_k=1)
        with blaming("max_tokens", *SETTINGS):
            return SamplingParams(**settings)


class CompletionBody(Body):
    NEUTRAL: ClassVar[Neutral] = {**Body.NEUTRAL, "add_special_tokens": (True,), "suffix": ("",)}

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

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        scored = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        return self._params(
            defaults, max_tokens=self.max_tokens, top_logprobs=self.logprobs or 0, prompt_logprobs=scored
        )


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    NEUTRAL: ClassVar[Neutral] = {
        "tool_calls": ([],),
        "annotations": ([],),
        "refusal": ("",),
        "reasoning": ("",),
        "reasoning_content": ("",),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] = Field(max_length=MAX_PARTS, fail_fast=True)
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
    reasoning_effort: Effort | None = None


class ChatBody(Body):
    NEUTRAL: ClassVar[Neutral] = {
        **Body.NEUTRAL,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": ("medium",),
        "add_special_tokens": (False,),
        "documents": ([],),
        "echo": (False,),
        "include_reasoning": (True,),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def params(self, defaults: Mapping[str, Any], context: int) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self._params(defaults, max_tokens=self.token_limit or context, top_logprobs=self.top_logprobs)

    def template_options(self) -> dict[str, Any]:
        """The keywords for `LLM.chat_prompt`."""
        options = self.model_dump(include={"reasoning_effort", "add_generation_prompt"}, exclude_none=True)
        if self.continue_final_message:
            if self.add_generation_prompt:
                message = (
                    "continue_final_message leaves the last turn open, so add_generation_prompt must be false"
                )
                raise ApiError(400, message, "continue_final_message")
            options.update(continue_final_message=True, add_generation_prompt=False)
        return options | self.chat_template_kwargs.model_dump(exclude_none=True)
