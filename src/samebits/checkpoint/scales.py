"""The scales of FP8 modules that run as one matrix. Values are stacked as stored, never requantised."""

import math
from collections.abc import Sequence

import torch

from samebits.checkpoint.names import FusedSource, ProjectionSource
from samebits.checkpoint.schemes import FINE_GRAINED_SCALE, Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.formats import Fp8Weight
from samebits.models.spec import Projection
from samebits.ops.launch import cdiv


def take_scale(tensors: Tensors, name: str, *shape: int, divides: bool = False) -> torch.Tensor:
    scale = tensors.take(name, shape, torch.float32).float()
    # A block of zeros may have a scale of 0, but a scale that something is divided by may not be 0.
    in_range = scale > 0 if divides else scale >= 0
    if not (in_range & scale.isfinite()).all():
        raise ValueError(f"tensor {name} has a scale that is not a positive finite number")
    return scale


def _stacked_block(scheme: Scheme, parts: Sequence[int]) -> tuple[int, int] | None:
    """The stack's blocks must end where each part does, so they may have to be lower than the stored ones."""
    if not isinstance(scheme.weights, tuple):
        return None
    return math.gcd(scheme.weights[0], *parts[:-1]), scheme.weights[1]


def _stored_block(scheme: Scheme, rows: int, columns: int) -> tuple[int, int]:
    if isinstance(scheme.weights, tuple):
        return scheme.weights
    return rows if scheme.weights == "tensor" else 1, columns


def _lowered(grid: torch.Tensor, tall: int, rows: int, block: tuple[int, int] | None) -> torch.Tensor:
    """A grid of blocks that are `tall`, for those of `block`, or for single rows."""
    height = block[0] if block else 1
    return grid.repeat_interleave(tall // height, -2)[..., : cdiv(rows, height), :]


def scaled_projection(
    data: torch.Tensor, bias: torch.Tensor | None, source: ProjectionSource, scheme: Scheme, tensors: Tensors
) -> Projection:
    """The projection whose stacked FP8 values are `data`."""
    block, grids = _stacked_block(scheme, list(source.parts.values())), []
    for module, rows in source.parts.items():
        tall, wide = _stored_block(scheme, rows, source.columns)
        grid = take_scale(
            tensors, f"{module}.{scheme.weight_scale}", cdiv(rows, tall), cdiv(source.columns, wide)
        )
        grids.append(_lowered(grid, tall, rows, block))
    weight = Fp8Weight(data, torch.cat(grids).to(data.device), block)
    if scheme.inputs != "static":
        return Projection(weight, bias, scheme.inputs)
    # The parts read one input, and the largest scale clips none of what they were calibrated on.
    scales = [take_scale(tensors, f"{module}.{scheme.input_scale}", divides=True) for module in source.parts]
    return Projection(weight, bias, torch.stack(scales).max().to(data.device))


def fused_scale_name(source: FusedSource, scheme: Scheme) -> str:
    if source.name.endswith(".weight") or scheme.weight_scale == FINE_GRAINED_SCALE:
        return source.name + scheme.weight_scale.removeprefix("weight")
    return f"{source.name}_{scheme.weight_scale}"


def fused_scales(
    source: FusedSource, scheme: Scheme, tensors: Tensors
) -> tuple[torch.Tensor, tuple[int, int] | None]:
    """A grid for each expert, and its block, in the form that `scaled_projection` gives."""
    name, rows = fused_scale_name(source, scheme), sum(source.parts)
    if scheme.weights == "tensor" and scheme.weight_scale != FINE_GRAINED_SCALE:
        # The fine-grained format has a scale for each part of each expert, and the others one for all.
        return take_scale(tensors, name).expand(source.experts, rows, 1), None
    tall, wide = _stored_block(scheme, source.parts[0], source.columns)
    shape = cdiv(rows, tall), cdiv(source.columns, wide)
    if source.transposed:
        grids = take_scale(tensors, name, source.experts, *reversed(shape)).mT
    else:
        grids = take_scale(tensors, name, source.experts, *shape)
    block = _stacked_block(scheme, [1] * rows if source.interleaved else source.parts)
    return _lowered(grids, tall, rows, block), block
