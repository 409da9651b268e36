"""JSON in steps that are short. A parser or an encoder holds the GIL for the whole of a call."""

import json
from collections.abc import Iterator
from typing import Any

# ASCII, because some clients end a line at U+2028 and its like.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
# The most items of a list that are encoded in one call.
SLICE = 256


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


def dump_long(answer: dict[str, Any]) -> bytes:
    """What `dump` gives, for an answer that may have millions of values."""
    return b"".join(map(str.encode, _pieces(answer)))


def _pieces(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for place, (name, inner) in enumerate(value.items()):
            yield f"{',' if place else ''}{_encode(name)}:"
            yield from _pieces(inner, name)
        yield "}"
    elif isinstance(value, list):
        yield "["
        if key == "choices":
            for place, choice in enumerate(value):
                yield "," if place else ""
                yield from _pieces(choice)
        else:
            for start in range(0, len(value), SLICE):
                yield ("," if start else "") + _encode(value[start : start + SLICE])[1:-1]
        yield "]"
    else:
        yield _encode(value)


def event(data: bytes) -> bytes:
    """A server-sent event."""
    return b"data: %b\n\n" % data
