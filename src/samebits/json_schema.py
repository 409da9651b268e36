"""A JSON schema, checked against the limits on its size and frozen."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

# These bound the time that a grammar takes to compile, and the depth to which its compiler recurses.
MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH, MAX_REGEX_CHARACTERS = 1 << 18, 64, 1 << 13
# The time grows with the square of an object's properties, and faster than the cube of its patterns. `allOf`
# can join any objects into one, so these are counted over the whole schema.
MAX_ENTRIES = {"properties": 5000, "patternProperties": 64}


class JsonSchema(Mapping[str, Any]):
    """A schema that cannot change, and so can be hashed. Its `text` keeps the order of its properties."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fields = {key: json.dumps(value) for key, value in json.loads(text).items()}

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._fields[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return hash(frozenset(self._fields))

    def __repr__(self) -> str:
        return self.text


def _check_size(name: str, schema: Any) -> None:
    """Stop as soon as a limit is passed, however large or circular the value is."""
    level, size, entries = [schema], 0, dict.fromkeys(MAX_ENTRIES, 0)
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            size += 1 + (len(value) if isinstance(value, str | dict | list | tuple) else 0)
            if size > MAX_SCHEMA_CHARACTERS:
                raise ValueError(f"{name} is too large; it may have {MAX_SCHEMA_CHARACTERS} characters")
            if isinstance(value, dict):
                inner += [*value, *value.values()]
                for keyword, most in MAX_ENTRIES.items():
                    entries[keyword] += len(listed) if isinstance(listed := value.get(keyword), dict) else 0
                    if entries[keyword] > most:
                        raise ValueError(f"{name} has too many {keyword}; it may have {most} in all")
            elif isinstance(value, list | tuple):
                inner += value
        if not (level := inner):
            return
    raise ValueError(f"{name} is nested too deeply; it may have {MAX_SCHEMA_DEPTH} levels")


def check_json_schema(name: str, value: Any) -> JsonSchema | None:
    """A pydantic model stands for its schema."""
    if value is None or isinstance(value, JsonSchema):
        return value
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} is a {type(value).__name__}; it must be a JSON object or a pydantic model")
    _check_size(name, schema := dict(value))
    try:
        return JsonSchema(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None


def check_regex(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise ValueError(f"{name} is a {type(value).__name__}; it must be a string")
    if len(value) > MAX_REGEX_CHARACTERS:
        raise ValueError(f"{name} has {len(value)} characters; it may have {MAX_REGEX_CHARACTERS}")
    if value.encode(errors="replace").decode() != value:
        raise ValueError(f"{name} is not valid text, since it has a lone surrogate")
    if (len(value) - len(value.rstrip("\\"))) % 2:
        raise ValueError(f"{name} ends in a backslash that escapes nothing")
    return value
