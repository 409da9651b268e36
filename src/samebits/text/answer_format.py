"""What a chat's prompt says about the answer that will follow it."""

from collections.abc import Iterable
from typing import NamedTuple

from samebits.text.call_formats import CallFormat
from samebits.text.markers import ThinkTags
from samebits.text.tools import Tools


class AnswerFormat(NamedTuple):
    new_turn: bool = True  # It is False if the answer was prefilled.
    think: ThinkTags | None = None  # the tags of the reasoning that may come first
    in_reasoning: bool = False  # The prompt has opened that reasoning already.
    tools: Tools | None = None
    calls: CallFormat | None = None  # It is None for gpt-oss, whose calls are messages on a channel.


class ChatPrompt(list[int]):
    """A chat's token ids. What continues them is an answer."""

    def __init__(self, ids: Iterable[int] = (), answer: AnswerFormat | None = None) -> None:
        super().__init__(ids)
        self.answer = answer or AnswerFormat()
