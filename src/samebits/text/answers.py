"""A chat's tokens as they arrive, turned into its reasoning, its text and its tool calls."""

import copy
import hashlib
from array import array
from collections.abc import Sequence
from functools import cached_property

from samebits.sampling_params import SamplingParams
from samebits.text.answer_format import ChatPrompt
from samebits.text.call_formats import Call
from samebits.text.detokenizer import Detokenizer
from samebits.text.markers import CHANNEL_MARKERS, START
from samebits.text.splitters import CallSplitter, ChannelSplitter, Part, Splitter, ThinkSplitter
from samebits.text.tools import ToolCall
from samebits.text.vocabulary import Vocabulary


def detokenizer_for(vocabulary: Vocabulary, prompt: Sequence[int], params: SamplingParams) -> Detokenizer:
    """With `skip_special_tokens` off and no tools, a chat's text is all that the model wrote."""
    if isinstance(prompt, ChatPrompt):
        has_parts = prompt.answer.think or vocabulary.markers.has_channels
        if prompt.answer.tools or (has_parts and params.skip_special_tokens):
            return AnswerParser(vocabulary, prompt, params)
    return Detokenizer(vocabulary, prompt, params.stop, params.skip_special_tokens, params.min_tokens)


class AnswerParser(Detokenizer):
    """Its text is the answer alone, and stop strings are sought only there."""

    def __init__(self, vocabulary: Vocabulary, prompt: ChatPrompt, params: SamplingParams) -> None:
        answer, self._markers, self._prompt = prompt.answer, vocabulary.markers, prompt
        used = [*(answer.think or ()), *(answer.calls.all_markers if answer.calls else ())]
        used += CHANNEL_MARKERS if self._markers.has_channels else ()
        self._marker_of = {
            self._markers.ids[marker]: marker for marker in used if marker in self._markers.ids
        }
        super().__init__(vocabulary, prompt, params.stop, params.skip_special_tokens, params.min_tokens)
        # Each splitter takes the text that the one before it leaves.
        self._splitters: list[Splitter] = []
        if self._markers.has_channels:
            self._splitters.append(ChannelSplitter(self._markers, self._last_message(), bool(answer.tools)))
        elif answer.think:
            self._splitters.append(ThinkSplitter(self._markers, answer.think, answer.in_reasoning))
        if answer.calls and answer.tools:
            self._splitters.append(CallSplitter(self._markers, answer.calls, answer.tools, params.structured))
        self._reasoning: list[str] = []
        self._spaces = ""  # These are held back, because reasoning does not end with any.
        self._calls: list[ToolCall] = []
        self._parts_taken = (0, 0)
        self._tokens = 0

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return copy.deepcopy(self._calls)

    def take_parts(self) -> tuple[str, tuple[ToolCall, ...]]:
        (pieces, calls), self._parts_taken = self._parts_taken, (len(self._reasoning), len(self._calls))
        return "".join(self._reasoning[pieces:]), tuple(map(copy.deepcopy, self._calls[calls:]))

    def add(self, token: int) -> int:
        self._tokens += 1
        if (marker := self._marker_of.get(token)) is None:
            return super().add(token)
        self._tokens_to_go -= 1
        self._strip_space = False
        self._flush()
        self._decoded(self._markers.written(marker))
        self._match(self._special_matchers, marker, shown=False)
        return self._length

    def close(self) -> None:
        if not self._closed:
            self._flush()
            self._split("", last=True)
        super().close()

    def _holds_hidden_token(self, stop: str) -> bool:
        return super()._holds_hidden_token(stop) or any(each in stop for each in self._marker_of.values())

    def _last_message(self) -> str | None:
        start, prompt = self._markers.ids[START], self._prompt
        place = next((i for i in reversed(range(len(prompt))) if prompt[i] == start), None)
        if place is None:
            return None
        return "".join(
            self._markers.written(self._marker_of[token])
            if token in self._marker_of
            else self._vocabulary.token_bytes(token).decode(errors="replace")
            for token in prompt[place:]
        )

    def _decoded(self, text: str) -> None:
        if text:
            self._split(text, last=False)

    def _split(self, text: str, last: bool, stage: int = 0) -> None:
        if stage == len(self._splitters):
            self._write(self._markers.spell(text, self._skip_special_tokens))
            return
        for part in self._splitters[stage].feed(text, last):
            if part.kind == "text":
                self._split(part.value, False, stage + 1)
            elif not self.stopped:
                self._keep(part)
        if last:
            self._split("", True, stage + 1)

    def _keep(self, part: Part) -> None:
        if part.kind == "call":
            self._calls.append(ToolCall(self._call_id(part.value), *part.value))
            return
        self.reasoning_tokens = self._tokens
        text = self._markers.spell(part.value, self._skip_special_tokens)
        if words := text.rstrip():
            self._reasoning.append(self._spaces + words if self._reasoning else words.lstrip())
            self._spaces = ""
        self._spaces += text[len(words) :]

    @cached_property
    def _prompt_digest(self) -> bytes:
        return hashlib.sha256(array("q", self._prompt)).digest()

    def _call_id(self, call: Call) -> str:
        """An id goes back into the next prompt, so it follows from this prompt and call alone."""
        described = ascii((len(self._calls), call)).encode()
        return "call_" + hashlib.sha256(self._prompt_digest + described).hexdigest()[:24]
