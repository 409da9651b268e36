"""The gated delta rule, a recurrent mixer. It keeps one state for a sequence, in place of keys and values."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from samebits.delta_args import Heads
from samebits.models.layers.context import Context
from samebits.models.spec import CacheSpec, Projection
from samebits.operands import DeltaRule, Norm, Rope


@dataclass(frozen=True, eq=False)
class DeltaWeights:
    inputs: Projection  # the rows of qkv and the gate, and then those of b and a unless they are apart
    conv: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    norm: Norm
    out: Projection
    rates: Projection | None = None  # the rows of b and a, in a model whose `inputs` may be quantised

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.inputs, self.out) if self.rates is None else (self.inputs, self.rates, self.out)


@dataclass(frozen=True)
class DeltaSpec:
    state: Heads
    cache: ClassVar[CacheSpec] = CacheSpec(0, 0, 0)
    rope: ClassVar[None] = None
    needs_positions: ClassVar[bool] = False

    def make_rope(self, weights: Any, table: torch.Tensor) -> Rope:
        raise TypeError("a recurrent layer has no RoPE")

    def make_rule(self, weights: DeltaWeights) -> DeltaRule:
        conv = weights.conv.flatten(1)
        return DeltaRule(conv, weights.a_log, weights.dt_bias, weights.norm, self.state.key_heads)

    def activation_bytes(self, hidden: int) -> int:
        heads = self.state
        return 2 * sum(self.state.widths) + heads.value_heads * (4 * heads.record + 7 * heads.value_dim)

    def forward(
        self, weights: DeltaWeights, hidden: torch.Tensor, norm: Norm | None, context: Context, layer: int
    ) -> torch.Tensor:
        widths, kept = self.state.widths, context.recurrent_inputs(layer)
        if weights.rates is None:
            inputs = context.project(hidden, weights.inputs, norm=norm, out=kept).split_with_sizes(widths, 1)
        else:
            assert norm is not None
            x, wide = context.normalize(hidden, norm), sum(widths[:2])
            first, second = (None, None) if kept is None else (kept[:, :wide], kept[:, wide:])
            inputs = (
                *context.project(x, weights.inputs, out=first).split_with_sizes(widths[:2], 1),
                *context.project(x, weights.rates, out=second).split_with_sizes(widths[2:], 1),
            )
        mixed = context.recur(layer, inputs, self.make_rule(weights))
        return context.add_projection(hidden, mixed, weights.out)
