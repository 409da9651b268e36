"""The one wording for a config value that is not implemented."""

from collections.abc import Iterable
from typing import Any


def need_option(name: str, value: Any, allowed: Iterable[Any]) -> None:
    choices = list(allowed)
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(
            f"the config's {name} is {value!r}, which is not implemented; "
            + (f"supported: {listed}" if listed else "it must be unset")
        )
