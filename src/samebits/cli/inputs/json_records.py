"""The records of a JSON file: one array, or objects one after another, as in JSON lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from samebits.cli.inputs.entry import located
from samebits.cli.inputs.fields import Record

MAX_DEPTH = 64
# Files that were joined end to end leave their byte-order marks between values.
GAP = re.compile(r"[\s\ufeff]*")
# This matches the start of an object or an array, but not a prompt such as "[INST] Hi" or "{name} is".
OPENING = re.compile(r"""\s*(\{\s*["'}]|\[\s*["{\[\]])""")
# This finds a prompt's field in JSON that has a comment or a Markdown fence above it.
RECORD_LINE = re.compile(r'^[ \t]*(\[?\{.*)?"(prompt|messages)"[ \t]*:', re.MULTILINE)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r} is given twice")
    return fields


# Python's data libraries write NaN for a missing value.
DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_constant=lambda word: None if word == "NaN" else float(word)
)


def resembles(text: str) -> bool:
    return bool(OPENING.match(text) or RECORD_LINE.search(text))


def read(text: str, name: str) -> Iterator[tuple[str, Record]]:
    """Each record, with its place. An array's item may also be a prompt's text alone."""
    position = _skip_gap(text, 0)
    in_array = text.startswith("[", position)
    position = _skip_gap(text, position + in_array)
    line, counted, item = 1, 0, 0
    # Values are decoded one at a time, so that each has a line number and the array is never held whole.
    while position < len(text) and not (in_array and text[position] == "]"):
        line, counted, item = line + text.count("\n", counted, position), position, item + 1
        place = f"{name}, line {line}, item {item}" if in_array else f"{name}, line {line}"
        with located(place):
            value, position = _decode(text, position)
            position = _skip_gap(text, position)
            if in_array and text.startswith(",", position):
                position = _skip_gap(text, position + 1)
            elif in_array and not text.startswith("]", position):
                raise ValueError("not JSON: a comma or the array's closing bracket must follow it")
            if in_array and isinstance(value, str):
                value = {"prompt": value}
            if not isinstance(value, dict):
                raise ValueError('it must be an object with either "prompt" or "messages"')
        yield place, value
    if in_array and position == len(text):
        raise ValueError(f"{name}: not JSON: the array has no closing bracket")
    if in_array and _skip_gap(text, position + 1) < len(text):
        line += text.count("\n", counted, position)
        raise ValueError(f"{name}, line {line}: more follows the array; give one array, or an object a line")


def check_depth(value: Any) -> None:
    """Whatever passes can be rendered by a template and written out again within Python's stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        if not nested:
            return
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"its lists or objects are nested too deeply; the limit is {MAX_DEPTH} levels")


def _skip_gap(text: str, position: int) -> int:
    gap = GAP.match(text, position)
    return gap.end() if gap else position


def _decode(text: str, position: int) -> tuple[Any, int]:
    try:
        value, end = DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at line {error.lineno}, column {error.colno}: {error.msg}") from error
    check_depth(value)
    return value, end
