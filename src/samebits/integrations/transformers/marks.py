"""What `patch` leaves on each module of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Our entry in transformers' tables of attention and mask functions.
NAME = "samebits"
ATTRIBUTE = "_samebits"
FUSED = "would never run, since a patched layer runs as one block"
RESCALED = "would see rescaled hidden states; use output_hidden_states, which has the model's own scale"


class Mark(NamedTuple):
    # It takes the module first. It is None for a module that keeps its class's.
    forward: Callable[..., Any] | None
    hook_fault: str | None  # what would be wrong with a hook on the module, if anything
    in_layer: bool = False
