"""Log-probabilities in OpenAI's two layouts, which show tokens as text."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits import LLM, Completion, Update
from samebits.engine.request import NOT_FINITE
from samebits.server.errors import ApiError
from samebits.server.json_text import Lazy
from samebits.text import Detokenizer, Prompt, Vocabulary
from samebits.text.offsets import token_offsets

# JSON has no infinity. This is OpenAI's value for a token that cannot occur.
IMPOSSIBLE = -9999.0
# This much of a string is enough to tell whether it holds text besides special tokens.
_SAMPLE_CHARACTERS = 256


class Scored(NamedTuple):
    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


def _scored(tokens: Sequence[int], logprobs: Sequence[float], tops: Sequence[Any]) -> list[Scored]:
    return list(map(Scored._make, zip(tokens, logprobs, tops or [()] * len(tokens), strict=True)))


def _for_json(logprob: float) -> float:
    if math.isfinite(logprob):
        return logprob
    if logprob == -math.inf:
        return IMPOSSIBLE
    raise ApiError(500, NOT_FINITE)


def new_tokens(part: Update | Completion) -> list[Scored]:
    return _scored(part.token_ids, part.logprobs, part.top_logprobs)


def prompt_tokens(done: Completion) -> list[Scored]:
    """Those after the first, which nothing predicts."""
    return _scored(done.prompt_token_ids[1:], done.prompt_logprobs, done.prompt_top_logprobs)


class Speller:
    """Shows a model's tokens as text. What it works out for a token is kept, and shared between replies."""

    def __init__(self, llm: LLM) -> None:
        self._tokenizer = llm.tokenizer
        self._vocabulary = None if llm.tokenizer is None else Vocabulary(llm.tokenizer)
        self.name = functools.cache(self._name)
        self._byte_list = functools.cache(lambda token: list(self._bytes(token)) or None)

    def _bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token) if self._vocabulary else b""

    def _name(self, token: int) -> str:
        """The token's text, or `token_id:N` if it has none or holds part of a character."""
        try:
            text = self._bytes(token).decode()
        except UnicodeDecodeError:
            text = ""
        return text or f"token_id:{token}"

    def echo(self, prompt: Prompt) -> str:
        """A prompt's text, with its special tokens. A character that it leaves unfinished is the answer's."""
        return prompt if isinstance(prompt, str) else self._detokenize(prompt)[0]

    def text(self, ids: Sequence[int]) -> str:
        """With special tokens, and with U+FFFD for a character that is left unfinished."""
        assert self._vocabulary is not None
        text = Detokenizer(self._vocabulary, skip_special_tokens=False)
        text.extend(ids)
        text.close()
        return text.whole

    def echo_offsets(self, prompt: Prompt, ids: Sequence[int]) -> list[int]:
        """Where each of a prompt's `ids` starts in its echo."""
        if not isinstance(prompt, str):
            return self._detokenize(prompt)[1]
        offsets = token_offsets(self._tokenizer, prompt)
        # The tokens that were put in front, such as BOS, are not in the string.
        return [0] * (len(ids) - len(offsets)) + offsets

    def _detokenize(self, ids: Sequence[int]) -> tuple[str, list[int]]:
        if self._vocabulary is None:
            return "", [0] * len(ids)
        text = Detokenizer(self._vocabulary, skip_special_tokens=False)
        offsets = text.extend(ids)
        return text.whole, offsets

    def detokenizer(self, prompt: Prompt, skip_special_tokens: bool) -> Detokenizer | None:
        """One that makes the text that the engine makes after `prompt`."""
        if self._vocabulary is None:
            return None
        if isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt[:_SAMPLE_CHARACTERS], verbose=False)
        return Detokenizer(self._vocabulary, prompt, skip_special_tokens=skip_special_tokens)

    def for_completion(self, scored: Sequence[Scored]) -> dict[str, list[Any]]:
        """The alternatives include the token itself. Where two share a name, the likelier is shown."""
        name = self.name
        tops: list[dict[str, float]] = []
        for token, logprob, top in scored:
            shown: dict[str, float] = {}
            for other, value in (*top, (token, logprob)):
                shown.setdefault(name(other), _for_json(value))
            tops.append(shown)
        return {
            "tokens": [name(s.token) for s in scored],
            "token_logprobs": [_for_json(s.logprob) for s in scored],
            "top_logprobs": tops,
        }

    def for_chat(self, part: Update | Completion) -> Lazy:
        def entries(some: slice) -> list[dict[str, Any]]:
            scored = _scored(part.token_ids[some], part.logprobs[some], part.top_logprobs[some])
            return [
                {**self._entry(token, logprob), "top_logprobs": [self._entry(*other) for other in top]}
                for token, logprob, top in scored
            ]

        return Lazy(len(part.token_ids), entries)

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.name(token), "logprob": _for_json(logprob), "bytes": self._byte_list(token)}
