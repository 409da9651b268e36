"""Multi-head latent attention (MLA), in the absorbed form.

The cache has one head: `rank` columns of latent, and then the columns that RoPE rotates. Every query head
reads it as its key, and reads the latent as its value.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from samebits.models.layers.context import Context
from samebits.models.spec import CacheSpec, Projection, RopeSpec
from samebits.operands import Norm, Rope


class AbsorbedHeads(NamedTuple):
    """Each head's matrix from its query to the cache's width, and from the latent to its value."""

    keys: torch.Tensor  # [heads, rank + rope_dim, key_dim + rope_dim]
    values: torch.Tensor  # [heads, value_dim, rank]


@dataclass(frozen=True, eq=False)
class LatentWeights:
    compress: Projection  # the rows of the queries' bottleneck, if there is one, then those of the cache
    latent_norm: Norm
    query: Projection  # from the bottleneck, or else from the layer's input
    absorbed: AbsorbedHeads
    out: Projection
    query_norm: Norm | None = None  # of the bottleneck

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.compress, self.query, self.out


@dataclass(frozen=True)
class LatentSpec:
    heads: int
    rank: int
    query_rank: int | None  # of the bottleneck that queries pass through, if there is one
    key_dim: int  # the columns of a head's key that come from the latent
    rope_dim: int
    value_dim: int
    rope: RopeSpec
    scale: float
    norm_eps: float  # of the norms on the latent and the bottleneck
    bias: bool = False  # in `compress` and `out`
    state: ClassVar[None] = None

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(1, self.rank + self.rope_dim, self.rank, values_in_keys=True)

    @property
    def needs_positions(self) -> bool:
        return False

    def make_rope(self, weights: LatentWeights, table: torch.Tensor) -> Rope:
        return Rope(table, self.rope.style, start=self.rank)

    def activation_bytes(self, hidden: int) -> int:
        return 2 * (3 * self.heads + 2) * (self.rank + self.rope_dim) + 4 * (self.query_rank or 0)

    def forward(
        self, weights: LatentWeights, hidden: torch.Tensor, norm: Norm | None, context: Context, layer: int
    ) -> torch.Tensor:
        compressed = context.project(hidden, weights.compress, norm=norm)
        k = compressed[:, None, self.query_rank or 0 :]
        v = k[..., : self.rank]
        if context.in_place:
            context.normalize(v, weights.latent_norm, out=v)
        else:
            k = torch.cat([context.normalize(v, weights.latent_norm), k[..., self.rank :]], 2)
            v = k[..., : self.rank]
        if self.query_rank:
            q = context.project(compressed[:, : self.query_rank], weights.query, norm=weights.query_norm)
        else:
            q = context.project(hidden, weights.query, norm=norm)
        q = context.project_heads(q.view(-1, self.heads, self.key_dim + self.rope_dim), weights.absorbed.keys)
        attended = context.project_heads(
            context.attend(layer, q, k, v, self.scale, None), weights.absorbed.values
        )
        return context.add_projection(hidden, attended.flatten(1), weights.out)
