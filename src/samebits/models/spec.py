"""What sets one decoder apart from another: its sizes and options, and its weights."""

from dataclasses import dataclass

import torch

from samebits.operands import Norm, Scale, Weight


@dataclass(frozen=True)
class Spec:
    vocabulary: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window, and so the number of layers
    context: int  # the most positions that the model was made for
    rope_frequencies: tuple[float, ...]  # one for each turned pair of columns
    rope_factor: float = 1.0  # on the cosines and sines
    norm_eps: float = 1e-5
    activation: str = "swiglu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # RMSNorm of each query and key head
    tied: bool = False  # the embedding is also the output head


@dataclass(frozen=True, eq=False)
class Projection:
    """The operands of one `linear`."""

    weight: Weight
    bias: torch.Tensor | None = None
    x_scale: Scale | str | None = None  # how its input is quantised, if it is


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    qkv: Projection  # query rows, then key rows, then value rows
    out: Projection
    mlp_norm: Norm
    gate_up: Projection  # gate rows, then up rows
    down: Projection
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.out, self.gate_up, self.down


@dataclass(frozen=True, eq=False)
class Weights:
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    head: Projection
