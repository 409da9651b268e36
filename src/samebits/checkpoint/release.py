"""Giving up a checkpoint's weights, and building them again from a full set of tensors."""

from collections.abc import Sequence

import torch

from samebits.checkpoint.assembly import Assembly
from samebits.checkpoint.live_tensors import Given, ReadOnDemand, as_stored
from samebits.checkpoint.loader import Checkpoint, check_leftovers
from samebits.checkpoint.packing import pack_layer, pack_weights
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.tensors import GivenTensors
from samebits.models.spec import Projection


class _EveryTensor(GivenTensors):
    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"tensor {name} is missing; after release_weights, every weight must be given")
        return super().take(name, shape, dtype)


def release(checkpoint: Checkpoint) -> None:
    """The record itself is emptied, so that whoever else holds it does not keep the tensors alive."""
    weights = checkpoint.weights
    nothing = torch.empty(0, dtype=weights.embedding.dtype, device=weights.embedding.device)
    checkpoint.state.released, checkpoint.state.revision = True, None
    vars(weights).update(embedding=nothing, layers=(), head=Projection(nothing), per_layer=None)


def restore(checkpoint: Checkpoint, given: Given, pack: bool) -> None:
    """Undo `release` with new values. If any tensor is missing or wrong, the weights stay released."""
    (names, schemes, quantize), like = checkpoint.recipe, checkpoint.weights.embedding
    tensors = _EveryTensor(ReadOnDemand(as_stored(names, given), like.device, like.dtype), {})
    assembly = Assembly(names, schemes, Reader(tensors, like.device, like.dtype, quantize))
    weights = assembly.weights(pack_layer) if pack else assembly.weights()
    check_leftovers(names, tensors)
    if checkpoint.spec.tied and weights.head.weight is not weights.embedding:
        raise ValueError(
            f"{names.head_module} differs from {names.embedding_module}, to which this model ties it"
        )
    if pack:
        pack_weights(weights)
    vars(checkpoint.weights).update(vars(weights))
    checkpoint.state.unwritten.clear()
    checkpoint.state.released = False
