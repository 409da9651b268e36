"""Packing a model's BF16 matrices one at a time, each in place of its plain tensor."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from samebits.formats import PackedWeight, pack
from samebits.models.spec import Layer, Projection, Weights
from samebits.ops import launch
from samebits.ops.linear import packing_rule


def pack_weights(weights: Weights) -> None:
    """Nothing may be running on them. A matrix that is packed already is left alone."""
    for layer in weights.layers:
        pack_layer(layer)
    tied = weights.head.weight is weights.embedding
    pack_field(weights.head, "weight")
    if tied:
        object.__setattr__(weights, "embedding", weights.head.weight)
    elif isinstance(weights.head.weight, PackedWeight):
        # A lookup is one kernel either way, so the memory is saved at no cost.
        pack_field(weights, "embedding")
    torch.cuda.empty_cache()


def pack_layer(layer: Layer) -> Layer:
    packed = [pack_field(projection, "weight", name == "gate_up") for name, projection in _projections(layer)]
    if any(packed):
        torch.cuda.empty_cache()
    return layer


def packed_matrices(weights: Weights) -> list[PackedWeight]:
    found = [projection.weight for layer in weights.layers for _, projection in _projections(layer)]
    every = dict.fromkeys([*found, weights.head.weight, weights.embedding])
    return [matrix for matrix in every if isinstance(matrix, PackedWeight)]


def table_addresses(weights: Weights) -> list[int]:
    """Of all the tensors that CUDA graphs read, these alone can move in an update."""
    return [matrix.parts().table.data_ptr() for matrix in packed_matrices(weights)]


def _projections(record: Any) -> Iterator[tuple[str, Projection]]:
    for name, value in vars(record).items():
        if isinstance(value, Projection):
            yield name, value
        elif dataclasses.is_dataclass(value):
            yield from _projections(value)


def pack_field(record: Any, field: str, gated: bool = False) -> bool:
    """The record itself is changed, so that whoever else holds it does not keep the plain tensor alive."""
    weight = getattr(record, field)
    if not isinstance(weight, torch.Tensor) or weight.dtype != torch.bfloat16:
        return False
    (*stack, n, k), target = weight.shape, launch.target_of(weight.device)
    # A mixture's kernels are fastest if both its projections are packed, or neither.
    if not packing_rule.worth_packing(n // 2 if gated and stack else n, k, target, experts=bool(stack)):
        return False
    # A tensor that was cut from a freed matrix's block would keep the rest of that block from the KV cache.
    torch.cuda.empty_cache()
    object.__setattr__(record, field, pack(weight))
    return True
