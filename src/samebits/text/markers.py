"""Markers: the tags that set a model's reasoning and tool calls apart from its answer.

Where a vocabulary has a token for a marker, only that token is the marker. The same letters in ordinary
tokens are text, as inside a JSON string. So the parsers are given a stand-in for each such token: a lone
surrogate, which decoding UTF-8 never yields.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from samebits.text.call_formats import FORMATS


class ThinkTags(NamedTuple):
    opening: str
    closing: str


THINK_TAGS = (ThinkTags("<think>", "</think>"), ThinkTags("[THINK]", "[/THINK]"))
# These frame gpt-oss's messages.
START, CHANNEL, MESSAGE, CONSTRAIN = "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
CHANNEL_MARKERS = (START, CHANNEL, MESSAGE, CONSTRAIN, END, CALL, RETURN)

_ALL = {*CHANNEL_MARKERS}.union(*THINK_TAGS, *(each.all_markers for each in FORMATS.values()))
_STAND_INS = {marker: chr(0xD800 + place) for place, marker in enumerate(sorted(_ALL))}


class Markers:
    """The markers that are tokens of one vocabulary."""

    def __init__(self, added_ids: Mapping[str, int], special: Collection[str]) -> None:
        self.ids = {marker: added_ids[marker] for marker in _ALL if marker in added_ids}
        self.has_channels = all(marker in special for marker in (START, CHANNEL, MESSAGE))
        self.channel_ids = {
            self.ids[each] for each in CHANNEL_MARKERS if self.has_channels and each in self.ids
        }
        # A call ends gpt-oss's turn, though not every copy of its checkpoint says so.
        self.stop_tokens = frozenset(self.channel_ids & {self.ids.get(CALL, -1)})
        self._spelled = {ord(_STAND_INS[marker]): marker for marker in self.ids}
        self._unless_special = {
            code: "" if marker in special else marker for code, marker in self._spelled.items()
        }

    def written(self, marker: str) -> str:
        """What a parser is given for this marker."""
        return _STAND_INS[marker] if marker in self.ids else marker

    def spell(self, text: str, skip_special_tokens: bool = False) -> str:
        """The text with each stand-in turned back into its token's text."""
        return text.translate(self._unless_special if skip_special_tokens else self._spelled)
