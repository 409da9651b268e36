"""The JSON of an answer, whole or in chunks, for each of the two endpoints."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from samebits import LLM, Completion, Update
from samebits.server.bodies import Body, ChatBody, CompletionBody
from samebits.server.logprobs import Cursor, Speller, new_tokens, prompt_tokens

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
        self._cursors: dict[int, Cursor] = {}

    def chunk(self, index: int, update: Update) -> Json | None:
        if not self.body.echo or self.body.logprobs is None:
            return super().chunk(index, update)
        # The prompt's log-probabilities come first, and the engine gives them last.
        done = update.completion
        return self._chunk([self._choice(index, done, done)]) if done else None

    def _content(self, index: int, part: Update | Completion) -> Json:
        speller, echo = self.served.speller, ""
        if index not in self._cursors:
            if self.body.echo:
                prompt = self.body.prompt[index // self.body.n]
                echo = prompt if isinstance(prompt, str) else speller.decode(prompt)
            # Any token will do to stand for the prompt, so that the first one keeps its leading space.
            self._cursors[index] = Cursor(speller, part.token_ids[:1], len(echo))
        logprobs = None if self.body.logprobs is None else self._logprobs(part, self._cursors[index])
        return {"text": echo + part.text, "logprobs": logprobs}

    def _logprobs(self, part: Update | Completion, cursor: Cursor) -> Json:
        speller = self.served.speller
        new = {**speller.for_completion(new_tokens(part)), "text_offset": cursor.offsets(part.token_ids)}
        if not (self.body.echo and isinstance(part, Completion)):
            return new
        first = {"tokens": speller.name(part.prompt_token_ids[0])}
        echoed: Json = {
            key: [first.get(key), *rest] for key, rest in speller.for_completion(prompt_tokens(part)).items()
        }
        echoed["text_offset"] = Cursor(speller, [], 0).offsets(part.prompt_token_ids)
        return {key: echoed[key] + values for key, values in new.items()}
