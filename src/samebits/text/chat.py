"""A chat template, rendered so that its own control tokens can be told from the caller's text."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import Environment, meta

from samebits.settings import check_flag
from samebits.text.answer_format import AnswerFormat
from samebits.text.brackets import OpenBrackets
from samebits.text.call_formats import call_format
from samebits.text.control import ControlTokens
from samebits.text.dates import STRFTIME_MACRO, date_variables
from samebits.text.escaping import Escaper, openers
from samebits.text.history import History
from samebits.text.markers import CHANNEL, MESSAGE, THINK_TAGS
from samebits.text.tools import Tools, for_template, offered_tools, tool_list

# These choose how transformers renders a chat, and are not the template's variables.
_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template")
# These say what an answer may call. The template sees only `tools`.
_TOOL_KEYWORDS = ("tools", "tool_choice", "parallel_tool_calls")
# Callers send these to any model, and one that does not reason has nothing to switch.
_REASONING_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
# transformers adds this tag to Jinja. It marks the assistant's text and prints nothing.
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, stop_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.control = ControlTokens(tokenizer, source, stop_tokens)
        self._openers = openers(self.control.ids, source)
        self._assistant_openers = openers(self.control.ids, source, self.control.assistant_tags)
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
        self._variables = meta.find_undeclared_variables(tree)
        macro = STRFTIME_MACRO if "strftime_now" in self._variables else ""
        self._brackets = OpenBrackets(macro + source, self.control.ids)
        self._channels = CHANNEL in source and MESSAGE in source
        self._calls = None if self._channels else call_format(source)
        self._think = next((tags for tags in THINK_TAGS if any(tag in source for tag in tags)), None)
        if self._brackets.stand_ins:
            self._brackets.keep_own(self._history.samples())

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        keywords: Mapping[str, Any],
        date: str | None,
        escaper: Escaper,
    ) -> tuple[list[str], AnswerFormat]:
        """Returns the chat's parts, as `ControlTokens.split` gives them, and the format of its answer."""
        shown, tools = self._tools(keywords)
        keywords = {keyword: value for keyword, value in keywords.items() if keyword not in _TOOL_KEYWORDS}
        keywords |= {"tools": shown} if shown else {}
        self._check_keywords(keywords)
        prefilled = bool(keywords.get("continue_final_message"))
        options: dict[str, Any] = {"add_generation_prompt": not prefilled}
        for keyword, value in keywords.items():
            verbatim = keyword in _OPTIONS or keyword in self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES
            options[keyword] = value if verbatim else escaper.escape(value, self._openers)
        escaped = [self._escape_message(message, escaper) for message in self._history.standard(messages)]
        text = self._apply(self._history.fitted(escaped), date, **options)
        parts = [self._brackets.restore(escaper.restore(part)) for part in self.control.split(text)]
        answer = AnswerFormat(not prefilled, tools=tools, calls=self._calls if tools else None)
        return parts, self._with_reasoning(answer, "".join(parts), messages[-1].get("content") or "")

    def _apply(
        self, messages: Sequence[Mapping[str, Any]], date: str | None = None, /, **options: Any
    ) -> str:
        if not self._variables.isdisjoint(("strftime_now", "date_string")):
            options = date_variables(date) | options
        options |= {"chat_template": self._brackets.source, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options)

    @cached_property
    def _history(self) -> History:
        return History(self._apply, self._calls, self._channels)

    def _tools(self, keywords: Mapping[str, Any]) -> tuple[list[Any], Tools | None]:
        """Returns the tools that the template is to show, and those that the answer may call."""
        if keywords.keys().isdisjoint(_TOOL_KEYWORDS):
            return [], None
        given, choice = tool_list(keywords.get("tools")), keywords.get("tool_choice")
        parallel = check_flag("parallel_tool_calls", keywords.get("parallel_tool_calls", True))
        tools = offered_tools(given, "auto" if choice is None else choice, parallel)
        if tools is None:
            return [], None
        shown = [for_template(tool, described=self._channels) for tool in given]
        if self._calls or self._channels or "tools" not in self._variables:
            return shown, tools
        if choice is not None or tools.need_grammar:
            raise ValueError("tools are given, but this chat template writes calls in an unknown format")
        # The caller gets the model's text, and can look for the calls in that.
        return shown, None

    def _with_reasoning(self, answer: AnswerFormat, prompt: str, prefill: str) -> AnswerFormat:
        """A template may open the reasoning, or close it so that there is none. So may a prefill."""
        if (tags := self._think) is None:
            return answer
        ending = prompt.rstrip()
        if not answer.new_turn:
            if prefill.rfind(tags.opening) > prefill.rfind(tags.closing):
                return answer._replace(think=tags, in_reasoning=True)
            if prefill.strip():
                return answer
        if ending.endswith(tags.closing):
            return answer
        return answer._replace(think=tags, in_reasoning=ending.endswith(tags.opening))

    def _escape_message(self, message: Mapping[str, Any], escaper: Escaper) -> dict[str, Any]:
        own_words = "content" if message["role"] == "assistant" else None
        return {
            escaper.escape(key, self._openers): escaper.escape(
                value, self._assistant_openers if key == own_words else self._openers
            )
            for key, value in message.items()
        }

    def _check_keywords(self, keywords: Mapping[str, Any]) -> None:
        """Refuse a keyword that would have no effect."""
        for keyword, value in keywords.items():
            if keyword in self._variables or keyword in _OPTIONS or keyword in _REASONING_SWITCHES:
                continue
            if keyword in ("tools", "documents"):
                if value:
                    raise ValueError(f"{keyword} are given, but this chat template has no place for them")
            elif keyword == "date":
                raise TypeError("date is not a variable of this chat template; give it to LLM(..., date=...)")
            else:
                raise TypeError(
                    f"{keyword} is not a variable of this chat template, which would ignore it; sampling "
                    "settings go in SamplingParams, as in chat(messages, SamplingParams(max_tokens=8))"
                )
