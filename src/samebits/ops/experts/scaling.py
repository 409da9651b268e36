"""Routing weights times their experts' own scales. Only layers call it, so it checks nothing."""

import functools
from typing import Any

import torch

from samebits.kernels.experts.scaling import BLOCK, ScalingArgs, ScalingConfig, scaling_kernel
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, cdiv


def scale_routes(
    weights: torch.Tensor, ids: torch.Tensor, scales: torch.Tensor, pdl: str, in_place: bool
) -> torch.Tensor:
    """`weights * scales[ids]`, for float32 weights. With `in_place` it may overwrite them."""
    args = (weights, ids, scales)
    if in_place and (kernel := _plan(describe(args), pdl)) is not None:
        kernel(args)
        return weights
    # While kernels compile ahead, the ids are whatever memory holds.
    return weights * scales[ids.clamp(0, len(scales) - 1)]


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], pdl: str) -> Launch | None:
    m = ScalingArgs(*restore(key))
    pairs, target = m.ids.shape.numel(), launch.target_of(m.ids.device)
    if target is None or not pairs:
        return None
    constants = (strides_of(m), pairs, ScalingConfig(m.scales.shape[0], m.ids.shape[1], target.overlaps(pdl)))
    return Launch(scaling_kernel, (cdiv(pairs, BLOCK.value),), constants, m.ids.device, target)
