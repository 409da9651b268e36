"""The JSON of an answer, whole or in chunks, for completions and for chats."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from samebits import LLM, Completion, Update
from samebits.server.bodies import Body, CompletionBody
from samebits.server.chats import ChatBody
from samebits.server.errors import ApiError
from samebits.server.logprobs import Speller, new_tokens, prompt_tokens
from samebits.text import Detokenizer

Json = dict[str, Any]


class Served(NamedTuple):
    name: str
    llm: LLM
    speller: Speller


class Answer(ABC):
    """A stream's events are `opening`'s, then `events` for each update, and then `closing`'s or an error."""

    # Whether each event is named by its "type", with no [DONE] after the last.
    NAMED_EVENTS: ClassVar[bool] = False

    def __init__(self, served: Served, body: Body) -> None:
        self.served, self.body = served, body

    @abstractmethod
    def whole(self, completions: Sequence[Completion]) -> Json: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> list[Json]: ...

    @abstractmethod
    def events(self, index: int, update: Update) -> list[Json]: ...

    @abstractmethod
    def closing(self, completions: Sequence[Completion]) -> list[Json]: ...

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body()]


class _Choices(Answer):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, served: Served, body: Body) -> None:
        super().__init__(served, body)
        self._prompt_tokens = self._new_tokens = 0
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.llm.fingerprint,
            "revision": served.llm.revision,
        }

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [self._choice(index, done, done) for index, done in enumerate(completions)]
        return {**self._head, "object": self.WHOLE, "choices": choices, "usage": usage_of(completions)}

    def opening(self, prompt_tokens: int) -> list[Json]:
        self._prompt_tokens = prompt_tokens
        return []

    def events(self, index: int, update: Update) -> list[Json]:
        self._new_tokens += len(update.token_ids)
        if (part := self._streamed(update)) is None:
            return []
        counts = _counts(self._prompt_tokens, self._new_tokens)
        usage = counts if self.body.stream_options.continuous_usage_stats else None
        return [self._chunk([self._choice(index, part, update.completion)], usage)]

    def closing(self, completions: Sequence[Completion]) -> list[Json]:
        return [self._chunk([], usage_of(completions))] if self.body.stream_options.include_usage else []

    def _streamed(self, update: Update) -> Update | Completion | None:
        """What an update's chunk shows, or None if there is nothing to send yet."""
        return update

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        return {**self._head, "object": self.CHUNK, "choices": choices, "usage": usage}

    def _choice(self, index: int, part: Update | Completion, done: Completion | None) -> Json:
        choice = {"index": index, **self._content(index, part), "finish_reason": None}
        if done:
            called = done.tool_calls and done.finish_reason == "stop"
            choice["finish_reason"] = "tool_calls" if called else done.finish_reason
            choice["seed"] = done.seed
        if self.body.return_token_ids:
            choice["token_ids"] = part.token_ids
            if done:
                choice["prompt_token_ids"] = done.prompt_token_ids
        return choice

    @abstractmethod
    def _content(self, index: int, part: Update | Completion) -> Json:
        """The text and the log-probabilities of a choice, or of its next part."""


def _counts(prompt: int, new: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def usage_of(completions: Sequence[Completion]) -> Json:
    """A prompt counts once, however many samples it has."""
    firsts = [done for done in completions if done.index == 0]
    prompt = sum(len(done.prompt_token_ids) for done in firsts)
    return {
        **_counts(prompt, sum(len(done.token_ids) for done in completions)),
        "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        "completion_tokens_details": {"reasoning_tokens": sum(done.reasoning_tokens for done in completions)},
    }


class ChatAnswer(_Choices):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, served: Served, body: ChatBody) -> None:
        super().__init__(served, body)
        self._calls: Counter[int] = Counter()  # how many each choice that has begun has sent

    def _content(self, index: int, part: Update | Completion) -> Json:
        # Clients join the strings of a choice's deltas, so the role goes in the first alone.
        message: Json = {} if index in self._calls else {"role": "assistant"}
        message["content"] = part.text
        if part.reasoning and self.body.include_reasoning:
            # Clients know it by one name or the other.
            message["reasoning_content"] = message["reasoning"] = part.reasoning
        calls = [call.as_dict() for call in part.tool_calls]
        if calls and self.body.stream:
            message["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls, self._calls[index])]
        elif calls:
            message |= {"content": part.text or None, "tool_calls": calls}
        self._calls[index] += len(calls)
        return {
            "delta" if self.body.stream else "message": message,
            "logprobs": {"content": self.served.speller.for_chat(part)} if self.body.logprobs else None,
        }


class CompletionAnswer(_Choices):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, served: Served, body: CompletionBody) -> None:
        super().__init__(served, body)
        self._begun: set[int] = set()
        self._detokenizers: dict[int, Detokenizer | None] = {}  # by choice
        # A prompt's samples share these, which are kept by its place in the request.
        self._echoes: dict[int, str] = {}
        self._echo_logprobs: dict[int, Json] = {}

    def _streamed(self, update: Update) -> Update | Completion | None:
        # The prompt's log-probabilities come first, and the engine gives them last.
        return update.completion if self.body.echo and self.body.logprobs is not None else update

    def _content(self, index: int, part: Update | Completion) -> Json:
        echo = "" if index in self._begun else self._echo(index // self.body.n)
        self._begun.add(index)
        logprobs = None if self.body.logprobs is None else self._logprobs(index, part)
        return {"text": echo + part.text, "logprobs": logprobs}

    def _echo(self, place: int) -> str:
        if place not in self._echoes:
            self._echoes[place] = self.served.speller.echo(self.body.prompt[place]) if self.body.echo else ""
        return self._echoes[place]

    def _logprobs(self, index: int, part: Update | Completion) -> Json:
        speller, place = self.served.speller, index // self.body.n
        if index not in self._detokenizers:
            self._detokenizers[index] = speller.detokenizer(
                self.body.prompt[place], self.body.skip_special_tokens
            )
        text, start = self._detokenizers[index], len(self._echo(place))
        offsets = text.extend(part.token_ids) if text else [0] * len(part.token_ids)
        new = {**speller.for_completion(new_tokens(part)), "text_offset": [start + at for at in offsets]}
        if not (self.body.echo and isinstance(part, Completion)):
            return new
        if place not in self._echo_logprobs:
            self._echo_logprobs[place] = self._prompt_logprobs(place, part)
        return {key: self._echo_logprobs[place][key] + values for key, values in new.items()}

    def _prompt_logprobs(self, place: int, done: Completion) -> Json:
        """They have the same bits in each of a prompt's samples."""
        speller, ids = self.served.speller, done.prompt_token_ids
        first = {"tokens": speller.name(ids[0])}
        rest = speller.for_completion(prompt_tokens(done))
        echoed = {key: [first.get(key), *values] for key, values in rest.items()}
        return {**echoed, "text_offset": speller.echo_offsets(self.body.prompt[place], ids)}
