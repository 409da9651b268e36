"""The grammar of a whole answer: any reasoning, and then structured output or tool calls.

It mirrors `text/splitters.py`, so that what is left once the parts are set apart is what was asked for.
"""

from samebits.grammar.calls import Calls, channel_call, checked_functions
from samebits.grammar.lark import ANY_TEXT, Lark, either, quoted
from samebits.sampling_params import SamplingParams
from samebits.text.answer_format import AnswerFormat
from samebits.text.markers import CHANNEL, CONSTRAIN, END, MESSAGE, START, Markers
from samebits.text.splitters import GAP_NEWLINES


def answer_grammar(
    markers: Markers,
    params: SamplingParams,
    answer: AnswerFormat | None,
    drops_space: bool,
    follow_loose_schemas: bool,
) -> str:
    """`answer` is None unless the prompt is a chat. `drops_space` says that a first space is not shown."""
    lark = Lark(markers)
    chat, answer = answer is not None, answer or AnswerFormat()
    tools = answer.tools
    functions = checked_functions(tools, follow_loose_schemas) if tools else {}
    output = _Output(lark, params)
    if chat and markers.has_channels and answer.new_turn:
        choices = [channel_call(lark, functions)] if tools else []
        if not (tools and tools.required):
            choices.append(_final_message(lark, output.after("", 0) or ANY_TEXT))
        return lark.source(f"{_earlier_messages(lark, params.structured)} {either(choices)}")

    calls = (
        Calls(lark, answer.calls, functions, tools.parallel, params.structured)
        if tools and answer.calls
        else None
    )
    if tools and calls is None:
        raise ValueError("tools cannot be forced or checked in an answer that is prefilled on a channel")

    def rest(dropped: str, most: int) -> str:
        """What follows up to `most` of a character that is not shown."""
        if calls is None:
            return output.after(dropped, most)
        only_calls = f"{_gap(dropped, most)} {calls.alone()}"
        if tools and tools.required:
            return only_calls
        return either([only_calls, output.after(dropped, most)]) if params.structured else calls.or_text()

    direct = rest(" ", drops_space)
    if answer.think is None:
        return lark.source(direct)
    reasoned = f"{lark.text_through(answer.think.closing)} {rest(chr(10), GAP_NEWLINES)}"
    if answer.in_reasoning:
        return lark.source(reasoned)
    return lark.source(f"{_gap(' ', drops_space)} {lark.literal(answer.think.opening)} {reasoned} | {direct}")


def _gap(character: str, most: int) -> str:
    return f"{quoted(character)}{{0,{most:d}}}" if most else ""


class _Output:
    """The text that `json_schema` or `regex` asks for."""

    def __init__(self, lark: Lark, params: SamplingParams) -> None:
        self._lark = lark
        self._json = None if params.json_schema is None else lark.json(params.json_schema)
        self._regex = None if params.regex is None else lark.regex(params.regex)

    def after(self, dropped: str, most: int) -> str:
        """With up to `most` of a character before it, which are not shown. It is empty if neither is set."""
        if self._regex is None or not most:
            return f"{_gap(dropped, most)} {self._json}" if self._json else self._regex or ""
        # The text may itself start with that character, but only after all those that are dropped.
        unlike = f"({self._regex} & ~({quoted(dropped)} {ANY_TEXT}))"
        return self._lark.terminal(
            f"{quoted(dropped * most)} {self._regex} | {_gap(dropped, most - 1)} {unlike}"
        )


def _earlier_messages(lark: Lark, structured: bool) -> str:
    """gpt-oss's reasoning, and a remark. That is shown as text, so it would spoil structured output."""
    channels = ["analysis"] if structured else ["analysis", "commentary"]
    rest = f"{ANY_TEXT} {lark.literal(f'{END}{START}assistant')}"
    return " ".join(f"({lark.literal(f'{CHANNEL}{name}{MESSAGE}')} {rest})?" for name in channels)


def _final_message(lark: Lark, body: str) -> str:
    json_type = lark.literal(f" {CONSTRAIN}json")
    return f"{lark.literal(f'{CHANNEL}final')} ({json_type})? {lark.literal(MESSAGE)} {body}"
