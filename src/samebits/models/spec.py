"""What sets one decoder apart from another: its sizes and options, and its weights."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from samebits.formats import Weight
from samebits.operands import Norm, Scale


class LayerSpec(NamedTuple):
    """The options in which a model's layers may differ."""

    window: int | None = None
    chunk: int | None = None  # a query sees only the keys in its own block of this many positions
    rope: bool = True
    routed: bool = False  # its MLP is the model's `Mixture`


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts. The fields from `score` to `weigh` are keywords of `route` and `experts`."""

    experts: int
    active: int  # how many of them a token is routed to
    width: int
    shared: int = 0  # further experts, which every token goes through
    score: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    keep_groups: int = 1
    scale: float = 1.0
    weigh: str = "output"
    bias: bool = False  # in the router and the experts
    choice_bias: bool = False  # added to the scores to choose experts, but not to weigh them


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. The cache has one head: `rank` columns of latent, then the turned ones."""

    rank: int
    query_rank: int | None  # of the bottleneck that queries pass through, if there is one
    key_dim: int  # the columns of a head's key that come from the latent
    value_dim: int
    norm_eps: float


@dataclass(frozen=True)
class Spec:
    vocabulary: int
    hidden: int
    mlp: int  # the width in layers that are not routed
    heads: int
    kv_heads: int  # as the cache holds them
    head_dim: int
    layers: tuple[LayerSpec, ...]
    context: int  # the most positions that the model was made for
    rope_frequencies: tuple[float, ...]  # one for each turned pair of columns
    rope_factor: float = 1.0  # on the cosines and sines
    rope_style: str = "neox"
    norm_eps: float = 1e-5
    activation: str = "swiglu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: str | None = None  # RMSNorm of each query and key head, with "learned" or "unit" weights
    sinks: bool = False
    temperature: tuple[int, float] | None = None  # floor_scale and attn_scale, for layers without RoPE
    attention_scale: float | None = None  # in place of 1 / sqrt(head_dim)
    embedding_scale: float = 1.0
    logit_scale: float = 1.0  # `Weights.norm` includes it
    tied: bool = False  # the embedding is also the output head
    mixture: Mixture | None = None
    latent: Latent | None = None


@dataclass(frozen=True, eq=False)
class Projection:
    """The operands of one `linear`, or with a leading dimension on each tensor, of one for each expert."""

    weight: Weight
    bias: torch.Tensor | None = None
    x_scale: Scale | str | None = None  # how its input is quantised, if it is


@dataclass(frozen=True, eq=False)
class Experts:
    router: Projection
    gate_up: Projection
    down: Projection
    shared: int = 0  # the last experts, which the router does not score
    choice_bias: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class LatentWeights:
    norm: Norm
    query: Projection  # from the bottleneck, or else from the layer's input
    query_norm: Norm  # of whichever it reads
    keys: torch.Tensor  # [heads, the cache's width, a query's width]
    values: torch.Tensor  # [heads, value_dim, rank]


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    qkv: Projection  # query, key and value rows; with `latent`, the queries' bottleneck and the cache's head
    out: Projection
    mlp_norm: Norm
    # A routed layer has these two only for shared experts that are not stored like the routed ones.
    gate_up: Projection | None = None  # gate rows, then up rows
    down: Projection | None = None
    experts: Experts | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    sinks: torch.Tensor | None = None
    latent: LatentWeights | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        """Those that every token goes through, which is all but the experts'."""
        router = self.experts.router if self.experts else None
        query = self.latent.query if self.latent else None
        return tuple(p for p in (self.qkv, query, self.out, self.gate_up, self.down, router) if p)


@dataclass(frozen=True, eq=False)
class Weights:
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    head: Projection
