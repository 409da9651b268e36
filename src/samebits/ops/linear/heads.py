"""A product with a matrix for each head. Only the decoder calls it, so it checks nothing."""

import functools
from typing import Any

import torch

from samebits.cpu.linear import product
from samebits.kernels.linear.heads import BLOCK_N, HeadsArgs, HeadsConfig, heads_kernel
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, cdiv


def project_heads(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[T, H, N] from x [T, H, K] and a contiguous weight [H, N, K] of its type."""
    args = HeadsArgs(x, weight, x.new_empty(*x.shape[:2], weight.shape[1]))
    if planned := _plan(describe(args)):
        planned(args)
    else:
        for head, matrix in enumerate(weight):
            args.out[:, head] = product(x[:, head], None, matrix)
    return args.out


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...]) -> Launch | None:
    m = HeadsArgs(*restore(key))
    if (target := launch.target_of(m.x.device)) is None:
        return None
    tokens, (heads, n, k) = m.x.shape[0], m.weight.shape
    config = HeadsConfig(n, k, 16 if tokens <= 16 else 64, target.overlaps("safe"))
    grid = cdiv(n, BLOCK_N.value) * cdiv(tokens, config.block_m), heads
    return Launch(heads_kernel, grid, (strides_of(m), tokens, config), m.x.device, target, stages=4)
