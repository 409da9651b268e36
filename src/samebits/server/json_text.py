"""JSON in steps that are short. A parser or an encoder holds the GIL for the whole of a call."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# The most items of a list that are encoded in one call.
SLICE = 256
# A long answer is kept in blocks of about this size, since joining them would hold the GIL too.
BLOCK_BYTES = 64 << 10


class Lazy:
    """A list that is built a slice at a time as it is encoded. Its objects take far more memory than text."""

    def __init__(self, length: int, build: Callable[[slice], Sequence[Any]]) -> None:
        self._length, self._build = length, build

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> Sequence[Any]:
        return self._build(part)


# ASCII, because some clients end a line at U+2028 and its like.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=lambda lazy: lazy[:]).encode
# These lists have few items, each of which may be long.
_OUTER_LISTS = ("choices", "output", "content")


def has_more_items(text: bytes | bytearray, limit: int) -> bool:
    """Whether it has over `limit` strings, arrays and objects, which are what make a parse slow."""
    if len(text) <= limit:
        return False
    # Without these escapes, every quote opens or closes a string.
    plain = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = plain.count(b'"') // 2
    if strings > limit:
        return True
    outside = b"".join(plain.split(b'"')[::2])
    return strings + outside.count(b"[") + outside.count(b"{") > limit


def dump(value: Any) -> bytes:
    return _encode(value).encode()


def dump_long(answer: dict[str, Any]) -> list[bytes]:
    """What `dump` gives, in blocks, for an answer that may have millions of values."""
    blocks, block = [], bytearray()
    for piece in _pieces(answer):
        block += piece.encode()
        if len(block) >= BLOCK_BYTES:
            blocks.append(bytes(block))
            block.clear()
    return [*blocks, bytes(block)]


def _pieces(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for place, (name, inner) in enumerate(value.items()):
            yield f"{',' if place else ''}{_encode(name)}:"
            yield from _pieces(inner, name)
        yield "}"
    elif isinstance(value, list | Lazy):
        yield "["
        if key in _OUTER_LISTS and isinstance(value, list):
            for place, choice in enumerate(value):
                yield "," if place else ""
                yield from _pieces(choice)
        else:
            for start in range(0, len(value), SLICE):
                yield ("," if start else "") + _encode(value[start : start + SLICE])[1:-1]
        yield "]"
    else:
        yield _encode(value)


def event(data: bytes, name: str | None = None) -> bytes:
    """A server-sent event."""
    return b"%bdata: %b\n\n" % (event_line(name), data)


def event_line(name: str | None) -> bytes:
    return f"event: {name}\n".encode() if name else b""
