"""The JSON of an answer, whole or in chunks, for each of the two endpoints."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from samebits import LLM, Completion, Update
from samebits.server.bodies import Body, ChatBody, CompletionBody
from samebits.server.logprobs import Speller, new_tokens, prompt_tokens
from samebits.text import Detokenizer

Json = dict[str, Any]


class Served(NamedTuple):
    name: str
    llm: LLM
    speller: Speller


class Answer(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, served: Served, body: Body) -> None:
        self.served, self.body = served, body
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.llm.fingerprint,
            "revision": served.llm.revision,
        }

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [self._choice(index, done, done) for index, done in enumerate(completions)]
        return {**self._head, "object": self.WHOLE, "choices": choices, "usage": _usage(completions)}

    def chunk(self, index: int, update: Update) -> Json | None:
        """None if there is nothing to send yet."""
        return self._chunk([self._choice(index, update, update.completion)])

    def usage_chunk(self, completions: Sequence[Completion]) -> Json:
        return self._chunk([], _usage(completions))

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        return {**self._head, "object": self.CHUNK, "choices": choices, "usage": usage}

    def _choice(self, index: int, part: Update | Completion, done: Completion | None) -> Json:
        choice = {"index": index, **self._content(index, part), "finish_reason": done and done.finish_reason}
        if done:
            choice["seed"] = done.seed
        if self.body.return_token_ids:
            choice["token_ids"] = part.token_ids
            if done:
                choice["prompt_token_ids"] = done.prompt_token_ids
        return choice

    @abstractmethod
    def _content(self, index: int, part: Update | Completion) -> Json:
        """The text and the log-probabilities of a choice, or of its next part."""


def _usage(completions: Sequence[Completion]) -> Json:
    """A prompt counts once, however many samples it has."""
    firsts = [done for done in completions if done.index == 0]
    prompt = sum(len(done.prompt_token_ids) for done in firsts)
    new = sum(len(done.token_ids) for done in completions)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
    }


class ChatAnswer(Answer):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, served: Served, body: ChatBody) -> None:
        super().__init__(served, body)
        self._begun: set[int] = set()

    def _content(self, index: int, part: Update | Completion) -> Json:
        # Clients join the strings of a choice's deltas, so the role goes in the first alone.
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return {
            "delta" if self.body.stream else "message": {**role, "content": part.text},
            "logprobs": self.served.speller.for_chat(new_tokens(part)) if self.body.logprobs else None,
        }


class CompletionAnswer(Answer):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, served: Served, body: CompletionBody) -> None:
        super().__init__(served, body)
        self._begun: set[int] = set()
        self._detokenizers: dict[int, Detokenizer | None] = {}  # by choice
        # A prompt's samples share these, which are kept by its place in the request.
        self._echoes: dict[int, str] = {}
        self._echo_logprobs: dict[int, Json] = {}

    def chunk(self, index: int, update: Update) -> Json | None:
        if not self.body.echo or self.body.logprobs is None:
            return super().chunk(index, update)
        # The prompt's log-probabilities come first, and the engine gives them last.
        done = update.completion
        return self._chunk([self._choice(index, done, done)]) if done else None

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
