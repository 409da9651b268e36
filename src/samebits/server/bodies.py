"""The JSON that clients send, and the settings that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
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
# The prefix cache keeps a key for as long as its pages.
MAX_CACHE_KEY_LENGTH = 1024

Neutral = Mapping[str, tuple[Any, ...]]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
CacheKey = Annotated[str, Field(max_length=MAX_CACHE_KEY_LENGTH)]


class Strict(BaseModel):
    """Nothing is coerced, and nothing that could change an answer is passed over. A null is left out."""

    # Being frozen saves a deep copy of each default for every request.
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)
    # OpenAI's and vLLM's fields that are not implemented, and the values with which each asks for nothing.
    NEUTRAL: ClassVar[Neutral] = {}
    # Fields that are ignored here alone, such as those that a client copies from an earlier answer.
    IDLE: ClassVar[tuple[str, ...]] = ()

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
            if name not in IGNORED
            and name not in cls.IDLE
            and value not in (None, *cls.NEUTRAL.get(name, ()))
        }


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Strict):
    """A schema is followed whether or not it is `strict`."""

    IDLE: ClassVar[tuple[str, ...]] = ("description", "strict")

    name: str = "answer"
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _need_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('it must have json_schema if, and only if, its type is "json_schema"')
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The schema that an answer must fit."""
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class Whole(Strict):
    """A whole body."""

    model: str | None = None
    _size: int = PrivateAttr(0)

    @property
    def size(self) -> int:
        """Its bytes, as it was sent."""
        return self._size

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        if has_more_items(body, MAX_ITEMS):
            raise ApiError(400, f"the body: it may have at most {MAX_ITEMS} strings, arrays and objects")
        try:
            parsed = cls.model_validate_json(body)
            parsed._size = len(body)
            return parsed
        except ValidationError as errors:
            error = errors.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])[1:]
        if error["type"] == "extra_forbidden":
            raise ApiError(400, f"{field} is not supported; leave it out", field, "unsupported_parameter")
        reason = error["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{field or 'the body'}: {reason}", field or None)


# `Body` declares the settings that are lists or mappings, since each needs a limit.
_scalars: dict[str, Any] = {
    name: (FIELDS[name].annotation, FIELDS[name].default)
    for name in SETTINGS
    if name not in ("stop", "stop_token_ids", "logit_bias", "json_schema")
}
_Settings: Any = create_model("Settings", **_scalars)


class Body(Whole, _Settings):
    """What the endpoints that generate share. The defaults are OpenAI's, where the checkpoint has none."""

    NEUTRAL: ClassVar[Neutral] = {
        "allowed_token_ids": ([],),
        "bad_words": ([],),
        "best_of": (1,),
        "early_stopping": (False,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "priority": (0,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (True, False),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }

    FORMAT_FIELD: ClassVar[str] = "response_format"

    temperature: float = 1.0
    logit_bias: dict[str, float] | None = None
    stop: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOPS, fail_fast=True)
    json_schema: dict[str, Any] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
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

    @property
    def renamed(self) -> dict[str, str]:
        """The body's names for settings of `SamplingParams`."""
        return {} if self.json_schema is not None else {"json_schema": self.FORMAT_FIELD}

    def _format(self) -> ResponseFormat:
        return self.response_format

    def _params(self, defaults: Mapping[str, Any], **more: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in SETTINGS if name in self.model_fields_set}
        settings = {"temperature": self.temperature, **defaults, **given, **more}
        # vLLM's clients turn top_k off with -1. A top_p of 0 leaves only the likeliest token.
        if self.top_k == -1:
            settings["top_k"] = 0
        if self.top_p == 0 and self.top_k >= -1:
            settings.update(top_p=1.0, top_k=1)
        if (schema := self._format().wanted) is not None:
            if self.json_schema is not None:
                message = f"json_schema and {self.FORMAT_FIELD} are both given; an answer can follow only one"
                raise ApiError(400, message, "json_schema")
            settings["json_schema"] = schema
        with blaming("max_tokens", *SETTINGS, renamed=self.renamed):
            return SamplingParams(**settings)


class CompletionBody(Body):
    NEUTRAL: ClassVar[Neutral] = {**Body.NEUTRAL, "add_special_tokens": (True,), "suffix": ("",)}
    IDLE: ClassVar[tuple[str, ...]] = ("parallel_tool_calls",)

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
