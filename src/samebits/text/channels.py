"""gpt-oss's output, which is a series of messages on channels.

A message is `<|start|>assistant<|channel|>NAME<|message|>BODY<|end|>`. The channel "analysis" is reasoning.
"""

from collections.abc import Sequence

from samebits.text.vocabulary import Vocabulary

_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_MARKERS = (_START, _CHANNEL, _MESSAGE, "<|constrain|>", "<|end|>", "<|call|>", "<|return|>")


def channel_markers(vocabulary: Vocabulary) -> dict[int, str]:
    """The tokens that frame messages, by id. A model without channels has none."""
    ids = vocabulary.special_ids
    if not all(marker in ids for marker in (_START, _CHANNEL, _MESSAGE)):
        return {}
    return {ids[marker]: marker for marker in _MARKERS if marker in ids}


class ChannelFilter:
    """Picks a chat's answer out of the messages: their bodies, without headers or reasoning."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._vocabulary, self._markers = vocabulary, channel_markers(vocabulary)
        self._header: list[bytes] | None = None  # the header's words so far, or None within a body
        self._reasoning = self._answered = self._needs_break = False
        starts = (i for i in reversed(range(len(prompt))) if self._markers.get(prompt[i]) == _START)
        for token in prompt[next(starts, len(prompt)) :]:
            self.answer_bytes(token)

    def answer_bytes(self, token: int) -> bytes:
        """What the next token adds to the answer. A blank line sets a body apart from the one before."""
        marker = self._markers.get(token)
        if marker == _MESSAGE:
            self._reasoning = b"".join(self._header or ()).startswith(b"analysis")
            self._header, self._needs_break = None, self._answered
        elif marker is not None:
            if marker == _CHANNEL or self._header is None:
                self._header = []
        elif self._header is not None:
            self._header.append(self._vocabulary.token_bytes(token))
        elif not self._reasoning and token not in self._vocabulary.special:
            gap = b"\n\n" if self._needs_break else b""
            self._answered, self._needs_break = True, False
            return gap + self._vocabulary.token_bytes(token)
        return b""
