"""Tool arguments in the formats that write each one apart, and a string with no quotes round it."""

import json
import math
from collections.abc import Mapping
from typing import Any

_TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
# Templates print these values as Python does, and so models write them too.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRING_LIMITS = ("pattern", "format", "minLength", "maxLength", "allOf")
# No more of a schema's alternatives are looked at, which also ends a circular `$ref`.
_MAX_BRANCHES = 64


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that JSON can hold")
    return number


# Models put raw newlines in strings, which `strict` would refuse.
JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def branches(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A schema's alternatives, with references to the root's definitions followed."""
    pending = [schema]
    found: list[Mapping[str, Any]] = []
    for _ in range(_MAX_BRANCHES):
        if not pending:
            break
        schema = pending.pop()
        if not isinstance(schema, Mapping):
            found.append({})
        elif isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            pending.append(target)
        elif isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
            pending += choices[:_MAX_BRANCHES]
        else:
            found.append(schema)
    return found


def listed_values(branch: Mapping[str, Any]) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def _types(branch: Mapping[str, Any]) -> set[type]:
    if (values := listed_values(branch)) is not None:
        return set(map(type, values))
    names = branch.get("type", list(_TYPES))
    names = [*(names if isinstance(names, list) else [names]), branch.get("nullable") and "null"]
    return {kind for name, kinds in _TYPES.items() if name in names for kind in kinds}


def is_free_text(branch: Mapping[str, Any]) -> bool:
    limited = listed_values(branch) is not None or any(key in branch for key in _STRING_LIMITS)
    return not limited and "type" in branch and str in _types(branch)


def read_argument(text: str, schema: Any, root: Mapping[str, Any], strict: bool) -> Any:
    """The text is JSON if it parses as a type that its schema allows, and is otherwise a string."""
    choices = branches(schema, root)
    if any(text in (listed_values(branch) or ()) for branch in choices):
        return text
    types = set().union(*map(_types, choices))
    if any(map(is_free_text, choices)):
        # A grammar let any text through, so only a string or a null is sure to fit a strict schema.
        types = types & {type(None)} if strict else types - {str}
    try:
        value = JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    return value if type(value) in types else text
