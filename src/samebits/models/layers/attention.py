"""Multi-head and grouped-query attention."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from samebits.models.layers.context import Context
from samebits.models.spec import CacheSpec, Projection, RopeSpec
from samebits.operands import Norm, Rope, Temperature
from samebits.ops.gate import sigmoid_gate


class TemperatureSpec(NamedTuple):
    """How queries are scaled by their position: see `Temperature`."""

    floor_scale: int
    attn_scale: float
    from_zero: bool = False  # tokens are counted from 0, as in Ministral 3, and not from 1, as in Llama4

    def operand(self, context: Context, columns: int) -> Temperature:
        positions = context.previous_positions if self.from_zero else context.positions
        assert positions is not None
        return Temperature(positions, columns, self.floor_scale, self.attn_scale)


@dataclass(frozen=True, eq=False)
class AttentionWeights:
    qkv: Projection  # query rows, then key rows, then value rows
    out: Projection
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    sinks: torch.Tensor | None = None
    out_norm: Norm | None = None
    v_norm: Norm | None = None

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
    joint_norms: bool = False  # RMSNorm of all the query heads as one row, and likewise of the key heads
    sinks: bool = False
    temperature: TemperatureSpec | None = None
    gated: bool = False  # each query head is followed by a gate, whose sigmoid weighs that head's output
    value_norms: bool = False  # RMSNorm of each value head, with weights of 1
    values_from_keys: bool = False  # the projection has no value rows, and its key rows serve as both
    owner: int | None = None  # the earlier layer whose keys and values it reads, in place of projecting any
    lends: bool = False  # it is such an owner
    state: ClassVar[None] = None

    @property
    def query_columns(self) -> int:
        """Of the projection, with any gates."""
        return (1 + self.gated) * self.heads * self.head_dim

    @property
    def kv_parts(self) -> int:
        """How many of the keys and the values the projection has."""
        return 0 if self.owner is not None else 2 - self.values_from_keys

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(
            self.kv_heads, self.head_dim, self.head_dim, False, self.window, self.chunk, self.owner
        )

    @property
    def needs_positions(self) -> bool:
        return self.temperature is not None

    def make_rope(self, weights: AttentionWeights, table: torch.Tensor) -> Rope:
        assert self.rope is not None
        if self.joint_norms:
            return Rope(table, self.rope.style)
        return Rope(table, self.rope.style, weights.q_norm, None if self.lends else weights.k_norm)

    def activation_bytes(self, hidden: int) -> int:
        return 2 * ((3 + 2 * self.gated) * self.heads + 2 * self.kv_heads) * self.head_dim

    def forward(
        self, weights: AttentionWeights, hidden: torch.Tensor, norm: Norm | None, context: Context, layer: int
    ) -> torch.Tensor:
        temperature = self.temperature and self.temperature.operand(context, self.heads * self.head_dim)
        qkv = context.project(hidden, weights.qkv, norm=norm, temperature=temperature)
        counts = [self.query_columns // self.head_dim] + [self.kv_heads] * self.kv_parts
        q, *projected = qkv.view(-1, sum(counts), self.head_dim).split_with_sizes(counts, 1)
        k, v = self._keys_and_values(weights, projected, context, layer)
        if self.gated:
            q, gate = q.unflatten(1, (self.heads, 2)).unbind(2)
        if self.joint_norms:
            assert weights.q_norm and weights.k_norm
            q = context.normalize_scratch(q.flatten(1), weights.q_norm).view(q.shape)
            k = context.normalize_scratch(k.flatten(1), weights.k_norm).view(k.shape)
        attended = context.attend(layer, q, k, v, self.scale, weights.sinks)
        if self.gated:
            attended = sigmoid_gate(attended, gate, context.pdl)
        return context.add_output(hidden, attended.flatten(1), weights.out, weights.out_norm)

    def _keys_and_values(
        self, weights: AttentionWeights, projected: list[torch.Tensor], context: Context, layer: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer with an owner appends that one's again, with the same bits, as it rotates its queries."""
        if self.owner is not None:
            return context.lent[self.owner]
        k, v = projected[0], projected[-1]
        if weights.v_norm:
            v = context.normalize(v, weights.v_norm)
        if self.lends:
            k = context.normalize(k, weights.k_norm) if weights.k_norm else k
            context.lent[layer] = k, v
        return k, v
