"""Prompts from the command line or a file, each with its settings and its place for errors to name."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from samebits.engine.request import SamplingParams
from samebits.llm import LLM
from samebits.prompts import Prompt

JSON_LINES = (".jsonl", ".ndjson")
SETTINGS = {field.name for field in dataclasses.fields(SamplingParams)}


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, TemplateError) as error:
        raise ValueError(f"{place}: {error}") from error


class Entry(NamedTuple):
    place: str
    fields: dict[str, Any]  # "prompt" or "messages", and perhaps "id"
    params: SamplingParams

    def checked_prompt(self, llm: LLM, raw: bool) -> Prompt:
        """A text is a user's message if the model has a chat template, unless it is `raw`."""
        prompt: Any = self.fields.get("prompt")
        messages = self.fields.get("messages")
        if isinstance(prompt, str) and not raw and getattr(llm.tokenizer, "chat_template", None):
            messages = [{"role": "user", "content": prompt}]
        with located(self.place):
            prompt = prompt if messages is None else llm.chat_prompt(messages)
            # A stream checks its arguments at once, and runs nothing until it is read.
            llm.stream(prompt, self.params).close()
        return prompt


def read_entries(path: Path, params: SamplingParams) -> list[Entry]:
    """One for each line that is not blank. A JSON line's settings replace those in `params`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: the text is not UTF-8") from error
    entries, is_json = [], path.suffix.lower() in JSON_LINES
    # Not splitlines, which also cuts at characters that a prompt may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with located(place := f"{path}, line {number}"):
                fields: dict[str, Any] = _json_fields(line) if is_json else {"prompt": line}
                settings = {name: fields.pop(name) for name in SETTINGS & fields.keys()}
                entries.append(Entry(place, fields, dataclasses.replace(params, **settings)))
    if not entries:
        raise ValueError(f"{path} has no prompts")
    return entries


def _json_fields(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}: {error.msg}") from error
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        raise ValueError('it must be an object with either "prompt" or "messages"')
    if unknown := sorted(fields.keys() - {"prompt", "messages", "id", *SETTINGS}):
        raise ValueError(f"{unknown[0]!r} is not a field; the settings are {', '.join(sorted(SETTINGS))}")
    return fields
