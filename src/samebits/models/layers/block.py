"""A decoder as three functions: the embedding, a block for each layer, and the head."""

import functools

import torch

from samebits.formats import PackedWeight
from samebits.models.layers.context import Context, Ops
from samebits.models.spec import Layer, LayerSpec, Projection, Spec
from samebits.operands import Norm
from samebits.ops.unpack import unpack


def embed(spec: Spec, embedding: torch.Tensor | PackedWeight, tokens: torch.Tensor) -> torch.Tensor:
    """The residual stream [T, hidden] that tokens [T] start with."""
    # On a GPU, `index_select` would take a few tokens one after another.
    rows = unpack(embedding, tokens) if isinstance(embedding, PackedWeight) else embedding[tokens]
    return scale_embeddings(spec, scale_lookup(spec.lookup_scale, rows))


@functools.cache
def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype, device="cpu").item()


def scale_lookup(scale: float, rows: torch.Tensor) -> torch.Tensor:
    """The tokens' embeddings, from their 16-bit rows of the embedding matrix."""
    return rows if scale == 1 else rows * _rounded(scale, rows.dtype)


def scale_embeddings(spec: Spec, embeddings: torch.Tensor) -> torch.Tensor:
    return embeddings if spec.embedding_scale == 1 else embeddings * spec.embedding_scale


def block(
    spec: LayerSpec, weights: Layer, hidden: torch.Tensor, context: Context, layer: int
) -> torch.Tensor:
    """The residual stream [T, hidden] after layer number `layer`. With `context.in_place` it is `hidden`."""
    hidden = spec.mixer.forward(weights.mixer, hidden, weights.mixer_norm, context, layer)
    return spec.mlp.forward(weights.mlp, hidden, weights.mlp_norm, context, layer)


def head_norm(spec: Spec, norm: Norm) -> Norm:
    """The model's final norm with its logit scale folded in, as `head` takes it."""
    # A norm rounds once, after its weights, so a factor that they hold in float32 costs no accuracy.
    return norm if spec.logit_scale == 1 else Norm(norm.weight.float() * spec.logit_scale, norm.eps)


def head(
    hidden: torch.Tensor, norm: Norm | None, projection: Projection, ops: Ops, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Float32 logits from the residual stream, or with no `norm`, from states that are normalised already."""
    return ops.project(hidden, projection, norm=norm, out=out, out_dtype=torch.float32)
