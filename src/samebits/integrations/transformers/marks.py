"""What `patch` leaves on each module of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from samebits.models.spec import Spec

# In transformers' tables of attention, mask and experts functions.
NAME = "samebits"
ATTRIBUTE = "_samebits"


class Mark(NamedTuple):
    family: str  # the config's model_type
    spec: Spec
    forward: Callable[..., Any] | None  # None for a module that keeps its class's


def mark_of(module: nn.Module) -> Mark:
    mark = vars(module).get(ATTRIBUTE)
    if mark is None:
        raise ValueError(
            f"{type(module).__name__} is set to the {NAME!r} implementation and is not patched; "
            "call samebits.integrations.transformers.patch(model), or choose another implementation"
        )
    return mark
