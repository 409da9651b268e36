"""The gated MLP."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from samebits.models.layers.context import Context, Ops
from samebits.models.spec import Projection
from samebits.operands import Norm


@dataclass(frozen=True, eq=False)
class MlpWeights:
    gate_up: Projection  # gate rows, then up rows
    down: Projection
    out_norm: Norm | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.gate_up, self.down


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: str = "swiglu"
    bias: bool = False
    mixture: ClassVar[None] = None

    def experts_of(self, weights: MlpWeights) -> None:
        return None

    def activation_bytes(self, hidden: int) -> int:
        return 3 * self.width

    def forward(
        self, weights: MlpWeights, hidden: torch.Tensor, norm: Norm | None, context: Context, layer: int
    ) -> torch.Tensor:
        return add_mlp(hidden, hidden, norm, weights, self.activation, context)


def add_mlp(
    hidden: torch.Tensor, x: torch.Tensor, norm: Norm | None, weights: MlpWeights, activation: str, ops: Ops
) -> torch.Tensor:
    """The residual stream `hidden`, plus the MLP's output for x."""
    gated = ops.project(x, weights.gate_up, norm=norm, activation=activation)
    return ops.add_output(hidden, gated, weights.down, weights.out_norm)
