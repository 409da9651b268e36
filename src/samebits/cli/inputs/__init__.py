"""`--input`: a file of prompts in any of its formats, as a list of entries."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from samebits.cli.inputs import json_records, tables
from samebits.cli.inputs.entry import Entry, located
from samebits.cli.inputs.fields import EntryBuilder, Record

Format = Literal["text", "json", "csv"]
STANDARD_INPUT = Path("-")
SUFFIXES: dict[str, Format] = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
}


def read_entries(path: Path, builder: EntryBuilder, stated: Format | None = None) -> list[Entry]:
    """The format is the `stated` one, or else that of the file's suffix, or else that of its content."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    text = _read_text(path, name)
    chosen = stated or SUFFIXES.get(path.suffix.lower()) or _format_of(text, name)
    if chosen == "csv":
        records = tables.read(text, name, builder.kept)
    else:
        records = json_records.read(text, name) if chosen == "json" else _read_lines(text, name)
    entries = []
    try:
        for place, record in records:
            with located(place):
                entries.append(builder.build(place, record))
    except ValueError as error:
        if stated or chosen == "text" or path.suffix.lower() in SUFFIXES:
            raise
        advice = f"It was read as {chosen.upper()}; if each line is a prompt, pass --format text"
        raise ValueError(f"{error}. {advice}") from error
    if not entries:
        raise ValueError(f"{name} has no prompts")
    return entries


def _read_text(path: Path, name: str) -> str:
    data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {number}: the text is not UTF-8; save it as UTF-8") from error
    if (position := text.find("\0")) >= 0:
        number = text.count("\n", 0, position) + 1
        raise ValueError(
            f"{name}, line {number}: it holds a NUL, so the file is UTF-16 or binary; save it as UTF-8 text"
        )
    return text


def _format_of(text: str, name: str) -> Format:
    if json_records.resembles(text):
        return "json"
    if tables.is_regular(text):
        return "csv"
    if tables.resembles(text):
        raise ValueError(f"{name} may be a table, or a prompt a line; pass --format csv or --format text")
    return "text"


def _read_lines(text: str, name: str) -> Iterator[tuple[str, Record]]:
    # `splitlines` would also cut at characters that a prompt may hold.
    for number, line in enumerate(text.split("\n"), 1):
        # Files that were joined end to end leave their byte-order marks at the starts of lines.
        if (prompt := line.removeprefix("\ufeff")).strip():
            yield f"{name}, line {number}", {"prompt": prompt}
