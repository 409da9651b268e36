"""Sorts a record's fields into its prompt, its settings, and the data that its results carry."""

import dataclasses
import difflib
import re
from collections.abc import Collection
from typing import Any

from samebits.cli.inputs import openai_batch
from samebits.cli.inputs.entry import Entry
from samebits.sampling_params import SamplingParams

Record = dict[str, Any]

# Each setting is listed with its default.
SETTINGS = vars(SamplingParams())
INTEGER_SETTINGS = {name for name, default in SETTINGS.items() if type(default) is int} | {"seed"}
PROMPT_FIELDS, ID_FIELDS = ("prompt", "messages"), ("id", "custom_id")
# These are keywords of `LLM.chat`.
CHAT_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "enable_thinking", "reasoning_effort")
FIELDS = {*PROMPT_FIELDS, *ID_FIELDS, *SETTINGS, *CHAT_FIELDS}
# Other programs have these names for our fields.
SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_length": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "temp": "temperature",
    "do_sample": "temperature",
    "num_return_sequences": "n",
    "num_samples": "n",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "response_format": "json_schema",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "system": "messages",
    "system_prompt": "messages",
}
# These common columns are spelt much as `min_tokens` is, but are no slip for it.
LOOKALIKES = {"ntokens", "intokens"}
# These would change an answer in other programs, so they are not data even where they are not settings.
FOREIGN_SETTINGS = {*openai_batch.NEUTRAL, "num_beams", "sampling_params"}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _meant_field(name: str) -> str | None:
    """The field that a name is likely to be a slip for."""
    known = {_letters(each): each for each in SETTINGS}
    letters = _letters(name)
    if letters in LOOKALIKES:
        return None
    close = difflib.get_close_matches(letters, known, n=1, cutoff=0.8)
    # Two swapped letters make a short name too unlike the right one to count as close.
    close += [each for each in known if each[0] == letters[:1] and sorted(each) == sorted(letters)]
    if close:
        return known[close[0]]
    synonyms = {_letters(theirs): ours for theirs, ours in SYNONYMS.items()}
    return letters if letters in PROMPT_FIELDS else synonyms.get(letters)


class EntryBuilder:
    """Makes entries whose settings replace those in `params`. The `kept` fields are always data."""

    def __init__(self, params: SamplingParams, raw: bool = False, kept: Collection[str] = ()) -> None:
        self.kept = frozenset(kept)
        self.extra_names: dict[str, str] = {}  # Entries share one copy of each name.
        self._params, self._raw = params, raw

    def build(self, place: str, record: Record) -> Entry:
        raw = self._raw
        if openai_batch.is_request(record):
            record, raw = openai_batch.flatten(record, [*SETTINGS, *CHAT_FIELDS]), True
        given = {name: value for name, value in record.items() if name in FIELDS and name not in self.kept}
        extra = {self._extra_name(name): value for name, value in record.items() if name not in given}
        prompt, messages = given.get("prompt"), given.get("messages")
        if prompt is None and messages is None and "prompt" in given:
            raise ValueError("prompt must be a string or a list of token ids")
        if (prompt is None) == (messages is None):
            names = ", ".join(map(repr, list(record)[:10])) or "none"
            raise ValueError(f'it must have either "prompt" or "messages"; its fields are {names}')
        carried = {name: given[name] for name in ID_FIELDS if name in given}
        if extra:
            carried["extra"] = extra
        entry = Entry(place, self._params_of(given), carried, prompt, messages, raw)
        template = {name: given[name] for name in CHAT_FIELDS if given.get(name) not in (None, [])}
        return entry._replace(template=template) if template else entry

    def _params_of(self, given: Record) -> SamplingParams:
        settings = {}
        for name in given.keys() & SETTINGS:
            value = given[name]
            # Data frames write a column of integers that has gaps as floats and nulls.
            if (
                name in INTEGER_SETTINGS
                and type(value) is float
                and value.is_integer()
                and abs(value) < 2**53
            ):
                value = int(value)
            if value is not None or SETTINGS[name] is None:
                settings[name] = value
        return dataclasses.replace(self._params, **settings) if settings else self._params

    def _extra_name(self, name: str) -> str:
        if name not in self.extra_names and name not in self.kept:
            keep = f"or pass --keep {name!r} to carry it through as data"
            if name in FOREIGN_SETTINGS:
                raise ValueError(f"{name!r} is not a setting here; remove it, {keep}")
            if meant := _meant_field(name):
                raise ValueError(f"{name!r} is not a field; use {meant!r}, {keep}")
        return self.extra_names.setdefault(name, name)
