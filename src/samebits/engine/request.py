"""What a caller asks for, what comes back, and a request's progress in between."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samebits.delta_args import NO_SLOT
from samebits.engine.draft_record import DraftRecord
from samebits.grammar import Matcher
from samebits.sampling_params import SamplingParams
from samebits.text import Detokenizer, ToolCall

NOT_FINITE = "the model's logits are not finite, as when float16 overflows"

# The likeliest tokens at one position, best first, each with its log-probability.
Top = list[tuple[int, float]]


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop token or string; empty if the checkpoint has no tokenizer
    token_ids: list[int]  # with the stop token
    logprobs: list[float]  # one for each of `token_ids`
    finish_reason: str  # "stop", "length", "cancelled", or "error"
    seed: int
    prompt_token_ids: list[int]
    index: int = 0  # which of the `n` samples
    top_logprobs: list[Top] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)  # for each prompt token after the first
    prompt_top_logprobs: list[Top] = field(default_factory=list)
    # Prompt tokens found in the cache. This alone depends on other requests, so equality ignores it.
    cached_tokens: int = field(default=0, compare=False)
    reasoning: str = ""  # In a chat, this and the tool calls are not part of `text`.
    reasoning_tokens: int = 0  # the first of `token_ids`, up to the reasoning's last
    tool_calls: list[ToolCall] = field(default_factory=list)
    grammar_error: str = ""  # If an "error" has none, the logits were not finite.

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, to add to the conversation."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": [c.as_dict() for c in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {
            key: part for key, part in parts.items() if part
        }


class Update(NamedTuple):
    """What is new in one sample. Its last update has the whole `completion`."""

    index: int  # type: ignore[assignment]
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[Top]
    completion: Completion | None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each of which comes whole


@dataclass(eq=False)
class Request:
    """One sample of a prompt, of up to `budget` tokens. With a budget of 0 the prompt is only scored."""

    prompt: list[int]
    params: SamplingParams
    budget: int
    seed: int = 0
    index: int = 0
    stops: frozenset[int] = frozenset()
    text: Detokenizer | None = None
    scope: Hashable = None  # it shares pages only with requests of the same scope
    matcher: Matcher | None = None  # its place in its grammar
    caller: Hashable = None

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top: list[Top] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[Top] = field(default_factory=list)
    cached: int | None = None  # prompt tokens found in the cache when it first ran
    finish_reason: str | None = None

    tables: list[list[int]] = field(default_factory=list)  # while it runs, its pages in each cache group
    prefixes: list[tuple[Hashable, bytes]] = field(default_factory=list)  # its pages' prefix cache keys
    committed: int = 0  # its first pages, which came from the prefix cache or have been put there
    slot: int = 0  # while it runs, where its state is on the device: see `Slots`
    state: int = NO_SLOT  # while it runs, the slot of its recurrent state: see `StatePool`
    resumes: int = NO_SLOT  # the slot that its next prefill starts from
    snapshots: list[int] = field(default_factory=list)  # the numbers of pages after which it is to leave one
    mapped: int = 0  # the length of the tables in its row on the device
    sent: int = 0  # the most positions that it has in the cache once the steps sent so far have run
    scored: int = 0  # prompt positions sent to be scored
    pending: int = 0  # steps on their way, each of which is sure to yield a token
    decoding: bool = False
    stale: int = 0  # steps on their way from before it was restarted, whose results are dropped
    drafts: DraftRecord = field(default_factory=DraftRecord)

    @property
    def inputs(self) -> int:
        """The known tokens that go through the model. The last one of a scored prompt predicts nothing."""
        return len(self.prompt) + len(self.tokens) - (self.budget == 0)

    @property
    def processed(self) -> bool:
        """Whether its picks are made from other logits than the model's."""
        p = self.params
        penalised = p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1
        return bool(penalised or p.logit_bias or (p.min_tokens and self.stops))

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities."""
        return range(self.scored, len(self.prompt) - 1 if self.params.prompt_logprobs else 0)

    @property
    def wanted(self) -> int:
        """The most tokens that further steps can give it."""
        return self.budget - len(self.tokens) - self.pending

    def span(self, start: int, end: int) -> list[int]:
        """The tokens at those positions."""
        first = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(start - first, 0) : max(end - first, 0)]

    def completion(self) -> Completion:
        """Its lists are copies, which a caller may change."""
        assert self.finish_reason is not None
        return Completion(
            self.text.whole if self.text else "",
            list(self.tokens),
            list(self.logprobs),
            self.finish_reason,
            self.seed,
            list(self.prompt),
            self.index,
            [list(top) for top in self.top],
            list(self.prompt_logprobs),
            [list(top) for top in self.prompt_top],
            self.cached or 0,
            self.text.reasoning if self.text else "",
            self.text.reasoning_tokens if self.text else 0,
            self.text.tool_calls if self.text else [],
            self.matcher.error if self.matcher and self.finish_reason == "error" else "",
        )
