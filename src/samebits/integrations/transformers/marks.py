"""What `patch` leaves on each module of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Our entry in transformers' tables of attention and mask functions.
NAME = "samebits"
ATTRIBUTE = "_samebits"


class Mark(NamedTuple):
    forward: Callable[..., Any] | None  # None for a module that keeps its class's
    hook_fault: str | None  # what would be wrong with a hook on the module, if anything
