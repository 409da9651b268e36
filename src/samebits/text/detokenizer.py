"""Tokens to text as they arrive, up to a stop string."""

import codecs
import io
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from samebits.text.answer_format import ChatPrompt
from samebits.text.stops import StopMatcher
from samebits.text.tools import ToolCall
from samebits.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
# An unfinished character has at most this many bytes, and so at most this many tokens.
_MAX_PARTIAL_BYTES = 3


def drops_first_space(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    """SentencePiece's space before a text is not shown, but one that continues a text is."""
    new_turn = isinstance(prompt, ChatPrompt) and prompt.answer.new_turn
    return vocabulary.adds_space and (new_turn or all(token in vocabulary.special for token in prompt))


class Detokenizer:
    """The text that continues `prompt`. Whole and streamed text come from the same steps, so they are equal.

    A character that the prompt leaves unfinished belongs to the continuation.
    """

    reasoning_tokens = 0

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int] = (),
        stops: Collection[str] = (),
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
    ) -> None:
        """A stop string that ends within the first `min_tokens` tokens does not count."""
        self.stopped = False
        self._tokens_to_go = min_tokens
        self._vocabulary = vocabulary
        self._text = io.StringIO(newline="")
        self._length = self._taken = 0
        self._closed = False
        self._skip_special_tokens = skip_special_tokens

        self._utf8 = _Utf8Decoder("replace")
        backwards = (token for token in reversed(prompt) if token not in vocabulary.special)
        last_tokens = list(islice(backwards, _MAX_PARTIAL_BYTES))
        self._utf8.decode(b"".join(map(vocabulary.token_bytes, reversed(last_tokens))))
        self._strip_space = drops_first_space(vocabulary, prompt)

        # Every stop string is sought in the text as it is shown. Those that hold a special token are also
        # sought in the text with the tokens that it skips.
        self._matchers = [StopMatcher(stops)] if stops else []
        special_stops = [stop for stop in stops if self._holds_hidden_token(stop)]
        self._special_matchers = [StopMatcher(special_stops)] if special_stops else []
        self._matchers += self._special_matchers

    @property
    def whole(self) -> str:
        """All the text so far, without the stop string."""
        return self._text.getvalue()

    @property
    def reasoning(self) -> str:
        """Only an `AnswerParser` sets reasoning and tool calls apart."""
        return ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        return []

    def take_parts(self) -> tuple[str, tuple[ToolCall, ...]]:
        """The reasoning and the tool calls that are new since the last call."""
        return "", ()

    def add(self, token: int) -> int:
        """Take the next token. Returns the offset of the character in which it starts."""
        self._tokens_to_go -= 1
        data = self._shown_bytes(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        if not data:
            if self._special_matchers:
                skipped = self._vocabulary.token_bytes(token) if token in self._vocabulary.special else b""
                self._match(self._special_matchers, skipped.decode(errors="replace"), shown=False)
            return self._length
        if data[0] & 0xC0 != 0x80:
            # The token starts a character, so one that is unfinished will stay so.
            self._flush()
        offset = self._length
        self._decoded(self._utf8.decode(data))
        return offset

    def extend(self, tokens: Iterable[int]) -> list[int]:
        """Take several tokens. Returns their offsets."""
        return [self.add(token) for token in tokens]

    def close(self) -> None:
        """No more tokens will come, so nothing need be held back."""
        self._flush()
        self._closed = True

    def take(self) -> str:
        """What is new since the last call, short of anything that may yet become a stop string."""
        end = self._length
        if not (self._closed or self.stopped):
            for matcher in self._matchers:
                if matcher.held_from is not None:
                    end = min(end, matcher.held_from)
        self._text.seek(self._taken)
        new = self._text.read(end - self._taken)
        self._text.seek(self._length)
        self._taken = end
        return new

    def _holds_hidden_token(self, stop: str) -> bool:
        return bool(self._vocabulary.special_pattern.search(stop))

    def _shown_bytes(self, token: int) -> bytes:
        vocabulary = self._vocabulary
        # Without their markers, gpt-oss's channels would run together.
        skipped = token in vocabulary.special and token not in vocabulary.markers.channel_ids
        return b"" if skipped and self._skip_special_tokens else vocabulary.token_bytes(token)

    def _flush(self) -> None:
        self._decoded(self._utf8.decode(b"", final=True))

    def _decoded(self, text: str) -> None:
        self._write(text)

    def _write(self, text: str) -> None:
        if text and not self.stopped:
            self._length += self._text.write(text)
            if self._matchers:
                self._match(self._matchers, text, shown=True)

    def _match(self, matchers: list[StopMatcher], text: str, shown: bool) -> None:
        """Look for stop strings after the text's latest characters, and cut it at the earliest."""
        if self.stopped:
            return
        end, count = self._length, len(text)
        offsets, ends = range(end - count, end) if shown else [end] * count, self._tokens_to_go < 0
        starts = (matcher.feed(text, offsets, ends) for matcher in matchers)
        if found := [start for start in starts if start is not None]:
            self._length, self.stopped = self._text.truncate(min(found)), True
