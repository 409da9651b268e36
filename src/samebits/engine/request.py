"""What a caller asks for, what comes back, and a request's progress in between."""

from collections.abc import Collection
from dataclasses import dataclass, field

from samebits.settings import check_setting, check_size


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue one prompt. The default is greedy; the filters are those of `samebits.sample`."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # drawn at random if None
    stop_token_ids: Collection[int] = ()
    ignore_eos: bool = False
    tempered: bool = False  # whether log-probabilities apply the temperature

    def __post_init__(self) -> None:
        check_size("max_tokens", self.max_tokens)
        for name in ("temperature", "top_k", "top_p", "min_p", "tempered"):
            check_setting(name, getattr(self, name))
        if self.seed is not None:
            check_setting("seed", self.seed)
        stops = self.stop_token_ids
        if not isinstance(stops, Collection) or not all(isinstance(token, int) for token in stops):
            raise ValueError(f"stop_token_ids is {stops!r}; it must be a list of integers")
        object.__setattr__(self, "stop_token_ids", tuple(stops))


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop token; empty if the checkpoint has no tokenizer
    token_ids: list[int]  # with the stop token
    logprobs: list[float]  # one for each of `token_ids`
    finish_reason: str  # "stop", "length", or "error" if the logits were not finite
    seed: int
    prompt_token_ids: list[int]


@dataclass(eq=False)
class Request:
    """A prompt to continue by up to `budget` tokens. With a budget of 0 the prompt is scored instead."""

    prompt: list[int]
    params: SamplingParams
    budget: int
    seed: int = 0
    stops: frozenset[int] = frozenset()

    pages: list[int] = field(default_factory=list)
    prefilled: int = 0  # prompt tokens sent to the device
    issued: int = 0  # new tokens that the steps sent so far are sure to yield
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def inputs(self) -> int:
        """The prompt tokens that go through the model. The last one of a scored prompt predicts nothing."""
        return len(self.prompt) - (self.budget == 0)

    @property
    def footprint(self) -> int:
        """The most positions that it will have in the cache."""
        return len(self.prompt) + self.budget - 1
