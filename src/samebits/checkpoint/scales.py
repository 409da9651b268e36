"""The scales of FP8 modules that are stacked into one projection. No weight is requantised."""

import math

import torch

from samebits.checkpoint.names import ProjectionSource
from samebits.checkpoint.schemes import Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.models.spec import Projection
from samebits.operands import Fp8Weight
from samebits.ops.launch import cdiv


def scaled_projection(
    data: torch.Tensor, bias: torch.Tensor | None, source: ProjectionSource, scheme: Scheme, tensors: Tensors
) -> Projection:
    """The projection whose stacked FP8 values are `data`."""

    def take(module: str, leaf: str, *shape: int) -> torch.Tensor:
        scale = tensors.take(f"{module}.{leaf}", shape, torch.float32).float()
        # A block of zeros may have a scale of 0, but inputs are divided by theirs.
        in_range = scale > 0 if leaf == scheme.input_scale else scale >= 0
        if not (in_range & scale.isfinite()).all():
            raise ValueError(f"tensor {module}.{leaf} has a scale that is not a positive finite number")
        return scale

    # The stack's blocks must end where each part does, so they may have to be lower than the stored ones.
    block = scheme.weights if isinstance(scheme.weights, tuple) else None
    height = math.gcd(block[0], *list(source.parts.values())[:-1]) if block else 1
    grids = []
    for module, rows in source.parts.items():
        tall, wide = block or (rows if scheme.weights == "tensor" else 1, source.columns)
        grid = take(module, scheme.weight_scale, cdiv(rows, tall), cdiv(source.columns, wide))
        grids.append(grid.repeat_interleave(tall // height, 0)[: cdiv(rows, height)])
    weight = Fp8Weight(data, torch.cat(grids).to(data.device), block and (height, block[1]))
    if scheme.inputs != "static":
        return Projection(weight, bias, scheme.inputs)
    # The parts read one input, and the largest scale clips none of what they were calibrated on.
    x_scale = torch.stack([take(module, scheme.input_scale) for module in source.parts]).max()
    return Projection(weight, bias, x_scale.to(data.device))
