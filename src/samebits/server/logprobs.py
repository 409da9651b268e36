"""Log-probabilities in OpenAI's two layouts, which show tokens as text."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits import LLM, Completion, Update
from samebits.engine.text import Text
from samebits.prompts import Codec

# JSON has no infinity. This is OpenAI's value for a token that cannot occur.
IMPOSSIBLE = -9999.0


class Scored(NamedTuple):
    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


def _scored(tokens: Sequence[int], logprobs: Sequence[float], tops: Sequence[Any]) -> list[Scored]:
    return [
        Scored(token, _finite(logprob), [(other, _finite(value)) for other, value in top])
        for token, logprob, top in zip(tokens, logprobs, tops or [()] * len(tokens), strict=True)
    ]


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE


def new_tokens(part: Update | Completion) -> list[Scored]:
    return _scored(part.token_ids, part.logprobs, part.top_logprobs)


def prompt_tokens(done: Completion) -> list[Scored]:
    """Those after the first, which nothing predicts."""
    return _scored(done.prompt_token_ids[1:], done.prompt_logprobs, done.prompt_top_logprobs)


class Speller:
    """Names each token by its text, or as `token_id:N` if it has none or is only part of a character."""

    def __init__(self, llm: LLM) -> None:
        self._tokenizer = llm.tokenizer
        self._codec = Codec(llm.tokenizer, llm.spec.vocabulary, llm.context)
        self._text = functools.cache(self._spell)

    def decode(self, tokens: list[int]) -> str:
        """As the engine does it, without special tokens."""
        return "" if self._tokenizer is None else self._codec.decode(tokens)

    def _spell(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        # Decoded twice over, because a SentencePiece token at the start of a text loses its leading space.
        once, twice = (
            self._tokenizer.decode([token] * n, clean_up_tokenization_spaces=False) for n in (1, 2)
        )
        text = twice[len(once) :]
        return text if text and "\N{REPLACEMENT CHARACTER}" not in twice else None

    def name(self, token: int) -> str:
        return self._text(token) or f"token_id:{token}"

    def for_completion(self, scored: Sequence[Scored]) -> dict[str, list[Any]]:
        """The alternatives include the token itself. Where two share a name, the likelier is shown."""
        tops: list[dict[str, float]] = []
        for token, logprob, top in scored:
            tops.append({})
            for other, value in (*top, (token, logprob)):
                tops[-1].setdefault(self.name(other), value)
        return {
            "tokens": [self.name(s.token) for s in scored],
            "token_logprobs": [s.logprob for s in scored],
            "top_logprobs": tops,
        }

    def for_chat(self, scored: Sequence[Scored]) -> dict[str, list[Any]]:
        return {
            "content": [
                {**self._entry(token, logprob), "top_logprobs": [self._entry(*other) for other in top]}
                for token, logprob, top in scored
            ]
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._text(token)
        return {"token": self.name(token), "logprob": logprob, "bytes": text and list(text.encode())}


class Cursor:
    """Finds where each token starts in a text, going on from `start` and the tokens `before` it."""

    def __init__(self, speller: Speller, before: list[int], start: int) -> None:
        self._text, self._start = Text(speller.decode, before, streamed=True), start

    def offsets(self, tokens: Sequence[int]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self._start + len(self._text.whole))
            self._text.add(token)
        return starts
