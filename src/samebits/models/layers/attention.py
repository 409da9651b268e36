"""Multi-head and grouped-query attention."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from samebits.models.layers.context import Context
from samebits.models.spec import CacheSpec, Projection, RopeSpec
from samebits.operands import Norm, Rope, Temperature


class TemperatureSpec(NamedTuple):
    """How Llama4 scales queries by their position, in layers without RoPE."""

    floor_scale: int
    attn_scale: float


@dataclass(frozen=True, eq=False)
class AttentionWeights:
    qkv: Projection  # query rows, then key rows, then value rows
    out: Projection
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    sinks: torch.Tensor | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.out


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    window: int | None = None
    chunk: int | None = None
    scale: float | None = None  # in place of 1 / sqrt(head_dim)
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: str | None = None  # RMSNorm of each query and key head, with "learned" or "unit" weights
    sinks: bool = False
    temperature: TemperatureSpec | None = None

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_dim, self.head_dim, False, self.window, self.chunk)

    @property
    def needs_positions(self) -> bool:
        return self.temperature is not None

    def make_rope(self, weights: AttentionWeights, table: torch.Tensor) -> Rope:
        assert self.rope is not None
        return Rope(table, self.rope.style, weights.q_norm, weights.k_norm)

    def activation_bytes(self, hidden: int) -> int:
        return 2 * (3 * self.heads + 2 * self.kv_heads) * self.head_dim

    def forward(
        self, weights: AttentionWeights, hidden: torch.Tensor, norm: Norm, context: Context, layer: int
    ) -> torch.Tensor:
        temperature = None
        if self.temperature:
            assert context.positions is not None
            temperature = Temperature(context.positions, self.heads * self.head_dim, *self.temperature)
        qkv = context.project(hidden, weights.qkv, norm=norm, temperature=temperature)
        heads = qkv.view(-1, self.heads + 2 * self.kv_heads, self.head_dim)
        q, k, v = heads.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], 1)
        attended = context.attend(layer, q, k, v, self.scale, weights.sinks)
        return context.add_projection(hidden, attended.flatten(1), weights.out)
