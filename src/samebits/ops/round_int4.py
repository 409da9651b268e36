"""`Int4Weight.quantize` in one kernel, for drafts. Near ties may fall either way, so no result may use it."""

import functools
from typing import Any

import torch

from samebits.formats.int4 import SPANS, Int4Weight
from samebits.kernels.drafts import rounding
from samebits.kernels.drafts.rounding import RoundingArgs, RoundingConfig, rounding_kernel
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, Target, cdiv

GROUP_SIZE = rounding.GROUP_SIZE.value


def round_int4(weight: torch.Tensor) -> Int4Weight:
    """A 16-bit matrix [N, K], or a stack of them."""
    if (target := launch.target_of(weight.device)) is None:
        return Int4Weight.quantize(weight, GROUP_SIZE)
    grid = (*weight.shape[:-1], cdiv(weight.shape[-1], GROUP_SIZE))
    codes, zeros = (weight.new_empty(shape, dtype=torch.uint8) for shape in (weight.shape, grid))
    args = RoundingArgs(weight.contiguous().flatten(0, -2), codes, weight.new_empty(grid), zeros)
    _plan(describe(args), target)(args)
    return Int4Weight(codes, args.scales, zeros, GROUP_SIZE)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], target: Target) -> Launch:
    m = RoundingArgs(*restore(key))
    n, k = m.weight.shape
    config = RoundingConfig(SPANS, torch.finfo(m.weight.dtype).tiny)
    constants = (strides_of(RoundingArgs(m.weight, None, None, None)), n, k, config)
    grid = (cdiv(n, rounding.ROWS.value) * cdiv(k, GROUP_SIZE),)
    return Launch(rounding_kernel, grid, constants, m.weight.device, target)
