"""An answer's text as it arrives, split into reasoning, text and tool calls by transformers' parser.

The text has stand-ins for markers: see `markers`. How it is cut into pieces never changes what comes out.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Protocol

from samebits.text.arguments import JSON
from samebits.text.call_formats import BARE_START, Call, CallFormat
from samebits.text.markers import CHANNEL, CHANNEL_MARKERS, CONSTRAIN, MESSAGE, Markers, ThinkTags
from samebits.text.tools import NAME, Tools

# Up to this many newlines after the reasoning are not part of the answer.
GAP_NEWLINES = 2


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "call"]
    value: Any  # a string, or a `Call`


class Splitter(Protocol):
    def feed(self, text: str, last: bool) -> Iterator[Part]:
        """Take more text. With `last`, nothing is held back any longer."""


class _Regions:
    """transformers' parser, for one kind of region. What lies outside those is the field "outside"."""

    def __init__(self, **region: Any) -> None:
        # A user of the ops alone does not need transformers.
        from transformers.utils.chat_parsing import ResponseParser

        verbatim = {"content": "text", "content_args": {"strip": False}}
        fields = {"region": verbatim | region, "outside": verbatim}
        self._parser = ResponseParser({"start_anchor": "\0", "fields": fields}, prefix="")

    def events(self, text: str, last: bool) -> list[dict[str, Any]]:
        """Those that come only because the text has ended are marked "at_end"."""
        events = self._parser.feed(text)
        if last:
            events += [event | {"at_end": True} for event in self._parser.finalize()[1]]
        return events


class ThinkSplitter:
    """Reasoning between think tags, which can only come first."""

    def __init__(self, markers: Markers, tags: ThinkTags, is_open: bool) -> None:
        opening, closing = map(markers.written, tags)
        self._regions: _Regions | None = _Regions(
            open_pattern=rf"\A\s{{0,8}}{re.escape(opening)}", close=closing
        )
        self._newlines = 0  # how many may still be dropped
        if is_open:
            self._regions.events(opening, last=False)

    def feed(self, text: str, last: bool) -> Iterator[Part]:
        if self._regions is None:
            yield self._answer(text)
            return
        for event in self._regions.events(text, last):
            if event["type"] == "region_close" and event["field"] == "region":
                self._newlines = GAP_NEWLINES
            elif event["type"] == "region_chunk" and event["field"] == "region":
                yield Part("reasoning", event["text"])
            elif event["type"] == "region_chunk":
                # No reasoning can follow, so the rest needs no parser.
                self._regions = None
                yield self._answer(event["text"])

    def _answer(self, text: str) -> Part:
        dropped = min(self._newlines, len(text) - len(text.lstrip("\n")))
        self._newlines = self._newlines - dropped if dropped == len(text) else 0
        return Part("text", text[dropped:])


class CallSplitter:
    """Tool calls in an answer. One that is malformed or cut short stays text.

    If they are `anchored`, calls can only come first, as when the other choice is a structured answer.
    """

    def __init__(self, markers: Markers, calls: CallFormat, tools: Tools, anchored: bool) -> None:
        self._markers, self._format, self._tools, self._anchored = markers, calls, tools, anchored
        if calls.openers:
            tags = "|".join(re.escape(markers.written(opener)) for opener in calls.openers)
            opening = f"(?P<tag>{tags})(?P<kept>)"
        else:
            tags = "|".join(re.escape(markers.written(marker)) for marker in calls.markers)
            opening = rf"\A(?P<tag>(?:{tags}){{0,2}})(?P<kept>{BARE_START})"
        self._closer = markers.written(calls.closer) if calls.closer else ""
        self._regions = _Regions(
            open_pattern=opening,
            transform={"tag": "{tag}", "kept": "{kept}", "body": "{content}"},
            **({"close": self._closer} if self._closer else {}),
        )
        self._spaces = ""  # These are held back, because they are dropped next to a call.
        self._after_call = self._has_text = False

    def feed(self, text: str, last: bool) -> Iterator[Part]:
        for event in self._regions.events(text, last):
            if event["field"] == "outside" and event["type"] == "region_chunk":
                yield self._text(event["text"])
            elif event["field"] == "region" and event["type"] == "region_close":
                yield from self._calls(**event["value"], closed="at_end" not in event)
        if last and not self._after_call:
            yield Part("text", self._spaces)

    def _text(self, text: str) -> Part:
        if not (words := text.rstrip()):
            self._spaces += text
            return Part("text", "")
        shown, self._spaces = self._spaces + words, text[len(words) :]
        shown = shown if self._has_text or not self._after_call else shown.lstrip()
        self._after_call, self._has_text = False, True
        return Part("text", shown)

    def _calls(self, tag: str, kept: str, body: str, closed: bool) -> Iterator[Part]:
        calls: list[Call] = []
        # JSON shows by itself that it is whole, but a list of tagged arguments does not.
        if (closed or not self._format.keyed) and not (self._anchored and self._has_text):
            try:
                calls = list(self._format.read(self._markers.spell(kept + body), self._tools))
            except (ValueError, RecursionError):
                calls = []
        if calls:
            self._spaces, self._after_call = "", True
            yield from (Part("call", call) for call in calls)
        else:
            yield self._text(tag + kept + body + (self._closer if closed else ""))


class ChannelSplitter:
    """gpt-oss's messages, each of which is `<|start|>assistant<|channel|>NAME<|message|>BODY<|end|>`.

    The channel "analysis" is reasoning, and a header with `to=functions.NAME` makes the body a call's
    arguments. `prefix` is the prompt's last message so far, or None if it has none.
    """

    def __init__(self, markers: Markers, prefix: str | None, has_tools: bool) -> None:
        self._markers, self._has_tools = markers, has_tools
        ends = [markers.written(marker) for marker in CHANNEL_MARKERS if marker not in (MESSAGE, CONSTRAIN)]
        self._regions = _Regions(open=markers.written(MESSAGE), close=[end for end in ends if len(end) == 1])
        self._header = ""
        self._kind: Literal["text", "reasoning"] = "text"
        self._function: str | None = None
        self._begun: set[str] = set()
        self._needs_break = False
        list(self.feed(markers.written(MESSAGE) if prefix is None else prefix, last=False))
        self._begun.clear()

    def feed(self, text: str, last: bool) -> Iterator[Part]:
        for event in self._regions.events(text, last):
            if event["field"] == "outside":
                self._header += event.get("text", "")
            elif event["type"] == "region_open":
                self._open(self._markers.spell(self._header))
            elif self._function is None:
                yield from self._body(event.get("text", ""))
            elif event["type"] == "region_close":
                yield from self._call(self._function, event["value"])

    def _open(self, header: str) -> None:
        self._kind = "reasoning" if header.rpartition(CHANNEL)[2].startswith("analysis") else "text"
        recipient = re.search(rf"to=functions\.({NAME.pattern})", header) if self._has_tools else None
        self._function = recipient[1] if recipient else None
        self._header, self._needs_break = "", self._kind in self._begun

    def _body(self, text: str) -> Iterator[Part]:
        """A blank line sets a body apart from the last one of its kind."""
        if text:
            yield Part(self._kind, "\n\n" * self._needs_break + text)
            self._begun.add(self._kind)
            self._needs_break = False

    def _call(self, name: str, body: str) -> Iterator[Part]:
        try:
            arguments = JSON.decode(self._markers.spell(body))
        except (ValueError, RecursionError):
            arguments = None
        yield from [Part("call", (name, arguments))] if isinstance(arguments, dict) else self._body(body)
