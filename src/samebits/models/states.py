"""The slots in which a model's recurrent layers keep their sequences' states."""

import math
from typing import Any, NamedTuple

import torch

from samebits.models.spec import Spec
from samebits.operands import DeltaState

# The most tokens of a tentative pass.
TENTATIVE_TOKENS = 96


class StateSlots(NamedTuple):
    """Each sequence's slots in one pass. The first three are keywords of `delta_rule`."""

    sources: torch.Tensor
    targets: torch.Tensor | None = None
    snapshots: tuple[torch.Tensor, torch.Tensor] | None = None
    tentative: bool = False  # the layers' inputs are kept for `Decoder.accept`

    def keywords(self) -> dict[str, Any]:
        return {"sources": self.sources, "targets": self.targets, "snapshots": self.snapshots}


def state_bytes(spec: Spec) -> int:
    """What one slot takes over all layers."""
    return sum(
        4 * math.prod(h.matrices_shape) + 2 * math.prod(h.history_shape) for h in spec.recurrent.values()
    )


class States:
    """Both tables are indexed by layer. A slot is written before it is read, so none is cleared."""

    def __init__(self, spec: Spec, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self.layers = {
            index: DeltaState(
                torch.empty(slots, *heads.matrices_shape, dtype=torch.float32, device=device),
                torch.empty(slots, *heads.history_shape, dtype=dtype, device=device),
            )
            for index, heads in spec.recurrent.items()
        }
        # The inputs of the last tentative pass.
        self.drafted = {
            index: torch.empty(TENTATIVE_TOKENS, sum(heads.widths), dtype=dtype, device=device)
            for index, heads in spec.recurrent.items()
        }
