"""What sets one decoder apart from another: its sizes and options, and its weights.

A layer is a mixer, which lets tokens see each other, and then an MLP. Each kind of either has a module in
`layers/` that defines its spec, its weights and its forward pass.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from samebits.delta_args import Heads
from samebits.formats import PackedWeight, Weight, stored_bytes
from samebits.operands import Norm, Rope, Scale

if TYPE_CHECKING:
    from samebits.models.layers.context import Context
    from samebits.models.layers.mixture import MixtureSpec, MixtureWeights


class CacheSpec(NamedTuple):
    """What a layer keeps for each token, and for how long its queries need it."""

    heads: int  # 0 in a recurrent layer
    width: int  # of one head's key
    value_width: int
    values_in_keys: bool = False  # a value is the first columns of its key, and is not stored again
    window: int | None = None
    chunk: int | None = None  # a query sees only the keys in its own block of this many positions
    owner: int | None = None  # the earlier layer whose keys and values it reads, if it keeps none of its own


class RopeSpec(NamedTuple):
    frequencies: tuple[float, ...]  # one for each rotated pair of columns
    factor: float = 1.0  # on the cosines and sines
    style: str = "neox"
    limit: int | None = None  # the model has other frequencies for sequences that are longer than this

    def table(self, positions: int, device: torch.device) -> torch.Tensor:
        return Rope.make_table(torch.tensor(self.frequencies, device=device), positions, self.factor)


class SublayerSpec(Protocol):
    """The sizes and options of a mixer or an MLP. It is hashable, and equal specs run the same kernels."""

    def forward(
        self, weights: Any, hidden: torch.Tensor, norm: Norm | None, context: "Context", layer: int
    ) -> torch.Tensor:
        """The residual stream `hidden` [T, hidden], plus this sublayer's output for `norm(hidden)`."""

    def activation_bytes(self, hidden: int) -> int:
        """A bound on what `forward` allocates for each token, with an FP8 copy of a projection's input."""


class MixerSpec(SublayerSpec, Protocol):
    @property
    def cache(self) -> CacheSpec: ...

    @property
    def state(self) -> Heads | None:
        """The sizes of what a recurrent layer keeps of a whole sequence."""

    @property
    def rope(self) -> RopeSpec | None: ...

    @property
    def needs_positions(self) -> bool:
        """Whether `forward` reads `Context.positions`."""

    def make_rope(self, weights: Any, table: torch.Tensor) -> Rope:
        """The `rope` argument of `attention`, given a table of `self.rope`'s cosines and sines."""


class FeedForwardSpec(SublayerSpec, Protocol):
    @property
    def mixture(self) -> "MixtureSpec | None":
        """The mixture of experts that it is, or has."""

    def experts_of(self, weights: Any) -> "MixtureWeights | None":
        """That mixture's share of its weights."""


class LayerSpec(NamedTuple):
    mixer: MixerSpec
    mlp: FeedForwardSpec


@dataclass(frozen=True)
class Spec:
    vocabulary: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    context: int  # the most positions that the model was made for
    norm_eps: float = 1e-5
    norm_offset: float = 0.0  # added to the stored weights of norms
    input_norms: bool = True  # each sublayer's input is normalised
    output_norms: bool = False  # each sublayer's output is normalised before it joins the residual stream
    lookup_scale: float = 1.0  # on the embedding's rows, once it is rounded to their type
    embedding_scale: float = 1.0  # on the decoder's input, whether it was looked up or given as embeddings
    residual_scale: float = 1.0  # the model's own hidden states are the residual stream times this
    logit_scale: float = 1.0  # `Weights.norm` includes it
    logit_cap: float | None = None
    per_layer_width: int = 0  # of the embedding that a token has for each layer
    tied: bool = False  # the embedding is also the output head

    @property
    def routed(self) -> bool:
        """Whether any layer has a mixture of experts."""
        return any(layer.mlp.mixture for layer in self.layers)

    @property
    def per_layer_eps(self) -> float:
        """Of the norm in the per-layer embeddings. It stands for dividing its input by sqrt(hidden)."""
        return self.norm_eps * self.hidden

    @property
    def recurrent(self) -> dict[int, Heads]:
        """The sizes of each recurrent layer's state, by its index."""
        return {index: mixer.state for index, (mixer, _) in enumerate(self.layers) if mixer.state}


@dataclass(frozen=True, eq=False)
class Projection:
    """The operands of one `linear`, or with a leading dimension on each tensor, of one for each expert."""

    weight: Weight
    bias: torch.Tensor | None = None
    x_scale: Scale | str | None = None  # how its input is quantised, if it is


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer's weights. Those of its mixer and its MLP have the types that their specs' modules define."""

    mixer_norm: Norm | None
    mixer: Any
    mlp_norm: Norm | None
    mlp: Any

    @property
    def projections(self) -> tuple[Projection, ...]:
        """Those that every token goes through, which is all but the experts'."""
        return (*self.mixer.projections, *self.mlp.projections)


@dataclass(frozen=True, eq=False)
class PerLayerEmbedding:
    table: torch.Tensor  # [vocabulary, layers x width]
    projection: Projection  # from the usual embedding to as many columns
    norm: Norm


@dataclass(frozen=True, eq=False)
class Weights:
    embedding: torch.Tensor | PackedWeight
    layers: tuple[Layer, ...]
    norm: Norm
    head: Projection
    per_layer: PerLayerEmbedding | None = None

    @property
    def step_bytes(self) -> int:
        """What every step reads, which is all matrices but the embedding and the experts'."""
        projections = (self.head, *(p for layer in self.layers for p in layer.projections))
        return sum(stored_bytes(projection.weight) for projection in projections)
