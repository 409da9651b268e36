"""Keeping a caller's text as text on its way through a chat template.

Each character that could begin a control token is swapped for a run of random digits, which no filter of a
template changes. So every control token in the rendered chat is the template's own, however the template
trims, cuts or joins the caller's strings. The characters are put back once those tokens have been found.
"""

import dataclasses
import re
import secrets
from collections.abc import Collection, Mapping
from numbers import Number
from typing import Any

from samebits.text.vocabulary import any_of

_BRACKETS = "<["
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_STAND_IN_DIGITS = 18
# A list, a dict or a number counts as this many characters towards a conversation's size.
_VALUE_SIZE = 16


def openers(control: Collection[str], template: str, kept: Collection[str] = ()) -> re.Pattern[str]:
    """Finds each character that could begin a control token, other than those `kept`.

    A tag that the template names and that is no control token is left alone, as the template may look for it.
    """
    named = {
        tag
        for tag in _TAG.findall(template)
        if not any(tag.startswith(c) or c.startswith(tag) for c in control)
    }
    brackets = {text[0] for text in control if text[0] in _BRACKETS}
    others = (text for text in control if text[0] not in _BRACKETS)
    return re.compile(f"(?={any_of([*brackets, *others])})(?!{any_of([*named, *kept])}).", re.DOTALL)


def new_stand_in() -> str:
    """Only the first digit is a 9, so a stand-in cannot be mistaken among digits next to it."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(_STAND_IN_DIGITS - 1))


class Escaper:
    """Escapes one conversation, of up to `limit` characters. Errors begin with its `name`."""

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit, self._size = name, limit, 0
        self._stand_ins: dict[str, str] = {}

    def escape(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """A copy of JSON-like data, with what `pattern` finds in its strings and keys swapped out."""
        self._count(len(value) + 1 if isinstance(value, str) else _VALUE_SIZE)
        if isinstance(value, str):
            return pattern.sub(self._stand_in, value)
        if value is None or isinstance(value, Number):
            return value
        if isinstance(value, Mapping):
            return {self.escape(key, pattern): self.escape(item, pattern) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, pattern) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.escape(dataclasses.asdict(value), pattern)
        if hasattr(value, "model_dump"):  # The openai package's tool calls are pydantic models.
            return self.escape(value.model_dump(), pattern)
        raise TypeError(f"{self._name} holds a {type(value).__name__}; a chat template takes only JSON data")

    def restore(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def _stand_in(self, match: re.Match[str]) -> str:
        self._count(_STAND_IN_DIGITS)
        if match[0] not in self._stand_ins:
            self._stand_ins[match[0]] = new_stand_in()
        return self._stand_ins[match[0]]

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise ValueError(f"{self._name} is larger than {self._limit} characters, far past the context")
