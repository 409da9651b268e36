"""The values that the arguments of `sample`, and sizes, numbers and flags in general, may take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Setting(NamedTuple):
    kind: type
    valid: Callable[[float], bool]
    needs: str


_COUNT = Setting(int, lambda i: 0 <= i < 2**31, "an integer from 0 to 2^31 - 1")
SETTINGS = {
    "temperature": Setting(float, lambda t: 0 <= t < 2.0**127, "finite and at least 0"),
    "top_k": _COUNT._replace(needs="an integer from 0 (off) to 2^31 - 1"),
    "top_p": Setting(float, lambda p: 2.0**-126 < p <= 1, "above 0 and at most 1"),
    "min_p": Setting(float, lambda p: 0 <= p <= 1, "from 0 to 1"),
    "seed": Setting(int, lambda s: -(2**63) <= s < 2**63, "a signed 64-bit integer"),
    "sample_index": _COUNT,
    "position": _COUNT,
    "tempered": Setting(bool, lambda flag: flag in (0, 1), "True or False"),
}


def as_python(value: Any) -> Any:
    """A NumPy scalar as Python's own, inside tuples too. Any other value is returned as it is."""
    if isinstance(value, tuple):
        return tuple([as_python(item) for item in value])
    return value.item() if isinstance(value, np.generic) else value


def check_setting(name: str, value: Any) -> Any:
    """Like the checks below, this takes NumPy's scalars too, and returns the value as Python's own."""
    setting, value = SETTINGS[name], as_python(value)
    if not isinstance(value, int | float if setting.kind is float else int) or not setting.valid(value):
        raise ValueError(f"{name} is {value!r}; it must be {setting.needs}")
    return value


def check_size(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    value = as_python(value)
    if type(value) is not int or value < least or (most is not None and value > most):
        needs = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value!r}; it must be an integer {needs}")
    return value


def check_number(name: str, value: Any, least: float, most: float) -> float:
    value = as_python(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}; it must be a number from {least} to {most}")
    return value


def check_flag(name: str, value: Any) -> bool:
    value = as_python(value)
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; it must be True or False")
    return value
