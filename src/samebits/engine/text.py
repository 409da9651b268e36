"""Tokens to text as they arrive, up to a stop string."""

import os
from collections.abc import Callable, Collection

Decode = Callable[[list[int]], str]

# What a tokenizer makes of the first bytes of a character.
_PARTIAL = "\ufffd"
_PROMPT_CONTEXT = 8


class Text:
    """A prompt's continuation. Unless `streamed` or given stop strings, it is decoded only at the end."""

    def __init__(
        self, decode: Decode, prompt: list[int], stops: Collection[str] = (), streamed: bool = False
    ) -> None:
        self.whole = ""
        self.stopped = False
        self._decode, self._stops, self._eager = decode, stops, streamed or bool(stops)
        self._longest = max(map(len, stops), default=0)
        # Decoded alone, a SentencePiece token would lose its leading space.
        self._context = prompt[-_PROMPT_CONTEXT:]
        self._undecoded: list[int] = []
        self._taken = 0
        self._closed = False

    def add(self, token: int) -> None:
        self._undecoded.append(token)
        if self._eager:
            self._extend()

    def close(self) -> None:
        """No more tokens will come, so nothing need be held back."""
        self._closed = True
        if self._undecoded:
            self._extend()

    def of(self, tokens: list[int]) -> str:
        """The whole text, from all its tokens at once."""
        self._undecoded += tokens
        self.close()
        return self.whole

    def take(self) -> str:
        """What is new since the last call, short of anything that may yet become a stop string."""
        start, end = self._taken, len(self.whole)
        if not self._closed:
            tails = range(max(start, end - self._longest + 1), end)
            end = next((i for i in tails if any(s.startswith(self.whole[i:]) for s in self._stops)), end)
        self._taken = end
        return self.whole[start:end]

    def _extend(self) -> None:
        after = self._decode(self._context + self._undecoded)
        if after.endswith(_PARTIAL) and not self._closed:
            return
        new = after[len(os.path.commonprefix([self._decode(self._context), after])) :]  # noqa: RUF071
        if new:
            self._context = self._undecoded
        self._undecoded = []
        searched = max(len(self.whole) - self._longest + 1, 0)
        self.whole += new
        if found := [at for stop in self._stops if (at := self.whole.find(stop, searched)) >= 0]:
            self.whole, self.stopped = self.whole[: min(found)], True
