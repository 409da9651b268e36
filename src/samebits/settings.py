"""The values that sampling settings and the engine's sizes may take."""

from collections.abc import Callable
from typing import Any, NamedTuple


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


def check_setting(name: str, value: Any) -> None:
    setting = SETTINGS[name]
    if not isinstance(value, int | float if setting.kind is float else int) or not setting.valid(value):
        raise ValueError(f"{name} is {value!r}; it must be {setting.needs}")


def check_size(name: str, value: Any, least: int = 1, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        needs = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value!r}; it must be an integer {needs}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; it must be True or False")
