"""The residual stream plus a norm, in place. Only layers call it, so it checks nothing."""

import functools
from typing import Any

import torch

from samebits.kernels.add_norm import AddNormArgs, add_norm_kernel
from samebits.kernels.norm import SPAN
from samebits.operands import Norm
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch
from samebits.ops.norm import rms_norm
from samebits.ops.norm_quantize import Options, plan_rows


def add_norm(
    hidden: torch.Tensor, x: torch.Tensor, norm: Norm, scale: torch.Tensor | None, pdl: str
) -> torch.Tensor:
    """Set hidden [T, K] to `(hidden + rms_norm(x, norm)) * scale`, with the bits of those three steps."""
    args = (x, norm.weight, hidden, scale)
    if (kernel := _plan(describe(args), norm.eps, pdl)) is not None:
        kernel(args)
        return hidden
    hidden.add_(rms_norm(x, norm, pdl=pdl))
    return hidden if scale is None else hidden.mul_(scale)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], eps: float, pdl: str) -> Launch | None:
    m = AddNormArgs(*restore(key))
    (rows, k), target = m.x.shape, launch.target_of(m.x.device)
    if target is None or not rows or k > SPAN.value:
        return None
    return plan_rows(add_norm_kernel, strides_of(m), m.x, Options(eps, None, pdl), target)
