"""The records of a CSV or TSV file that has a `prompt` or `messages` column."""

import contextlib
import csv
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from samebits.cli.inputs.entry import located
from samebits.cli.inputs.fields import FIELDS, ID_FIELDS, INTEGER_SETTINGS, PROMPT_FIELDS, SETTINGS, Record
from samebits.cli.inputs.json_records import check_depth

DELIMITERS = ",\t;|"
# A spreadsheet may have a title and notes above its header, which is looked for in so many lines.
HEADER_LINES = 20
LINE = re.compile(r".*\n|.+")
# A first line such as "question,answer" is a header, though it lacks the column that is needed.
BARE_NAMES = re.compile(r'"?[A-Za-z_]\w*"?([,;\t]"?[A-Za-z_]\w*"?)+\n.', re.ASCII)
# Three zeros are left out, because 1.000 may be a thousand.
INTEGER = re.compile(r"([+-]?\d+)([.,]00?)?")
DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


class Header(NamedTuple):
    line: int  # Lines count from 0 here.
    cells: list[str]
    delimiter: str
    padded: bool  # A space follows each delimiter.


def resembles(text: str) -> bool:
    return bool(BARE_NAMES.match(text) or _find_header(text))


def is_regular(text: str) -> bool:
    """Whether the text starts with a header of several columns, and has rows that all fit it."""
    header = _find_header(text)
    if header is None or header.line or len(header.cells) == 1:
        return False
    try:
        return {len(cells) for _, cells in _rows(text, "", header)} == {len(header.cells)}
    except ValueError:
        return False


def read(text: str, name: str, kept: Collection[str] = ()) -> Iterator[tuple[str, Record]]:
    """Each row's record, with its place. The `kept` columns stay text, whatever their names are."""
    header = _find_header(text)
    if header is None:
        raise ValueError(f'{name} must start with a header that has a "prompt" column, or pass --format text')
    titles = [cell.strip() for cell in header.cells]
    columns = [t if t in kept or _field_name(t) not in FIELDS else _field_name(t) for t in titles]
    if repeated := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise ValueError(f"{name}, line {header.line + 1}: two columns are named {repeated[0]!r}")
    for place, cells in _rows(text, name, header):
        with located(place):
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise ValueError(
                    f"it has {len(cells)} cells, and the header has {len(columns)}; "
                    f"put a cell that holds {header.delimiter!r} in double quotes"
                )
            if len(cells) < len(columns) and any(columns[len(cells) :]):
                raise ValueError(
                    f"it has {len(cells)} of the header's {len(columns)} cells; "
                    f"end it with {header.delimiter!r} for each empty one, or remove it if it is not a prompt"
                )
            record: Record = {}
            for number, (column, cell) in enumerate(zip(columns, cells, strict=False), 1):
                if column and (column in kept or column not in FIELDS):
                    record[column] = cell
                elif cell.strip():
                    record[column or f"column {number}"] = _value(column, cell)
            if record.keys().isdisjoint(PROMPT_FIELDS):
                raise ValueError("its prompt is empty")
        yield place, record


def _field_name(title: str) -> str:
    return re.sub(r"[ -]", "_", title.strip().lower())


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in LINE.finditer(text))


def _find_header(text: str) -> Header | None:
    """The first line with a prompt column, if those above it have fewer cells and so cannot be rows."""
    widest = dict.fromkeys(DELIMITERS, 0)
    for number, line in enumerate(itertools.islice(_lines(text), HEADER_LINES)):
        for delimiter in DELIMITERS:
            # The reader refuses a cell that is far too long for a header.
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if len(cells) > widest[delimiter] and any(_field_name(c) in PROMPT_FIELDS for c in cells):
                    padded = len(cells) > 1 and line.count(f"{delimiter} ") >= len(cells) - 1
                    return Header(number, cells, delimiter, padded)
                widest[delimiter] = max(widest[delimiter], sum(bool(cell.strip()) for cell in cells))
    return None


def _rows(text: str, name: str, header: Header) -> Iterator[tuple[str, list[str]]]:
    """The rows below the header, but for empty ones and the header again, as joined files have it."""
    # By default the reader refuses cells of more than 128 KiB, which long prompts pass.
    csv.field_size_limit(sys.maxsize)
    lines = itertools.islice(_lines(text), header.line + 1, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        place = f"{name}, line {header.line + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{place}: a quoted cell does not end properly ({error}); double each quote inside a cell"
            ) from error
        if cells is None:
            return
        if any(map(str.strip, cells)) and [cells[0].removeprefix("\ufeff"), *cells[1:]] != header.cells:
            yield place, cells


def _value(column: str, cell: str) -> Any:
    """A setting that cannot be read stays text, which `SamplingParams` then refuses by name."""
    if column in ("regex", "prompt", *ID_FIELDS) or column not in FIELDS:
        return cell
    is_switch = column in ("parallel_tool_calls", "enable_thinking")
    word, kind = cell.strip(), bool if is_switch else type(SETTINGS.get(column))
    if column in INTEGER_SETTINGS:
        return int(whole[1]) if (whole := INTEGER.fullmatch(word)) else cell
    if kind is float:
        return float(word.replace(",", ".")) if DECIMAL.fullmatch(word) else cell
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(word.lower(), cell)
    try:
        value = json.loads(cell)
    except json.JSONDecodeError:
        if column == "stop" and re.match(r"""\[\s*["'].*\]$""", word):
            raise ValueError(f'stop is {cell}; write a list as JSON, such as ["a", "b"]') from None
        return cell
    check_depth(value)
    return value if isinstance(value, list | dict) else cell
