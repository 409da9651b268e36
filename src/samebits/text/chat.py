"""A chat template, rendered so that its own control tokens can be told from the caller's text."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinja2 import Environment, meta

from samebits.text.control import ControlTokens
from samebits.text.dates import STRFTIME_MACRO, date_variables
from samebits.text.escaping import Escaper, openers

# These choose how transformers renders a chat, and are not the template's variables.
_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template")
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
        self._source = STRFTIME_MACRO + source if "strftime_now" in self._variables else source

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        keywords: Mapping[str, Any],
        date: str | None,
        escaper: Escaper,
    ) -> list[str]:
        """Runs of text at the even places, and the template's control tokens at the odd places."""
        self._check_keywords(keywords)
        options: dict[str, Any] = {"add_generation_prompt": not keywords.get("continue_final_message")}
        if not self._variables.isdisjoint(("strftime_now", "date_string")):
            options |= date_variables(date)
        for keyword, value in keywords.items():
            if keyword == "tools" and isinstance(value, list | tuple):
                value = [_tool_schema(tool) for tool in value]
            verbatim = keyword in _OPTIONS or keyword in self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES
            options[keyword] = value if verbatim else escaper.escape(value, self._openers)
        escaped = [self._escape_message(message, escaper) for message in messages]
        text = self._tokenizer.apply_chat_template(
            escaped, **{**options, "chat_template": self._source, "tokenize": False}
        )
        return [escaper.restore(part) for part in self.control.split(text)]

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


def _tool_schema(tool: Any) -> Any:
    """A tool may be given as a Python function, whose signature and docstring describe it."""
    # A user of the ops alone does not need transformers.
    from transformers.utils import get_json_schema

    return get_json_schema(tool) if callable(tool) else tool
