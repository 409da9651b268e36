"""Drafters that were trained to read a model's hidden states: what their checkpoints hold."""

from dataclasses import dataclass

import torch

from samebits.formats import PackedWeight
from samebits.models.spec import Layer, Projection, Spec
from samebits.operands import Norm


@dataclass(frozen=True, eq=False)
class Trained:
    """A few decoder layers, whose cache is filled from the model's hidden states."""

    spec: Spec
    taps: tuple[int, ...]  # the model's layers whose inputs it reads
    fuse: Projection  # from those states, side by side, to one feature
    feature_norm: Norm
    keys_values: Projection  # the key rows and then the value rows of each layer that has them computed apart
    layers: tuple[Layer, ...]
    norm: Norm
    embedding: torch.Tensor | PackedWeight | None  # without these two, it uses the model's
    head: Projection | None
    tokens: torch.Tensor | None  # the model's id for each row of a head that has only some


@dataclass(frozen=True, eq=False)
class Eagle3(Trained):
    """Its first layer reads a token's embedding beside the feature of the position before.

    That layer's `mixer_norm` is the embedding's, and `keys_values` are the last layer's.
    """

    taps_norm: Norm | None  # of all the tapped states as one
    tap_norms: tuple[Norm, ...]  # or of each
    norm_before_residual: bool  # the normalised feature starts the residual stream
    norm_output: bool  # the next draft's feature is taken after the final norm


@dataclass(frozen=True, eq=False)
class Mtp(Eagle3):
    """A multi-token prediction head, whose feature is the model's last hidden state after its final norm.

    `fuse` takes a token's embedding beside the feature of the position before, and starts the residual
    stream.
    """

    embedding_norm: Norm


@dataclass(frozen=True, eq=False)
class DFlash(Trained):
    """One pass fills in a block of mask tokens. Each layer attends to keys and values of the features."""

    block_size: int
    mask_token: int
    causal: tuple[bool, ...]  # whether a layer's queries see only the earlier tokens of their block
    from_anchor: bool  # a position predicts the next token and not its own, so the first one drafts too
