"""The element-wise steps that the backward passes share. Only those call them, so they check nothing."""

import functools
from typing import Any

import torch

from samebits.cpu import gradients as cpu
from samebits.kernels.gradients import (
    BLOCK,
    GateArgs,
    GateGradientArgs,
    GradientConfig,
    LogitsGradientArgs,
    NormGradientArgs,
    gate_gradient_kernel,
    gate_kernel,
    logits_gradient_kernel,
    norm_gradient_kernel,
)
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, cdiv, next_power_of_2

# The elements of a norm's tile, the widest row that fits a block's registers, and the blocks for each SM.
NORM_TILE, WIDEST_NORM, NORM_BLOCKS = 4096, 16384, 4


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """x [..., K] as a matrix whose rows are contiguous."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(PLANS_KEPT)
def _plan(kernel: Any, record: Any, key: tuple[Any, ...], grid: Any, warps: int, *constants: Any) -> Launch:
    metas = record(*restore(key))
    device = metas[0].device
    target = launch.target_of(device)
    assert target is not None
    return Launch(kernel, grid, (strides_of(metas), *constants), device, target, warps=warps)


def _launch_by_row(kernel: Any, args: Any, columns: int, *constants: Any) -> bool:
    """Whether there was a kernel to launch. If not, the step is left to torch."""
    if not args[0].numel() or launch.target_of(args[0].device) is None:
        return False
    grid = len(args[0]), cdiv(columns, BLOCK.value)
    record: Any = type(args)
    _plan(kernel, record, describe(args), grid, 4, *constants)(args)
    return True


def gate(
    sums: torch.Tensor, activation: str, dtype: torch.dtype, kept: torch.Tensor | None = None
) -> torch.Tensor:
    """The gated activation of sums [..., 2I], which are also copied to the contiguous `kept`."""
    columns = sums.shape[-1] // 2
    out = sums.new_empty(*sums.shape[:-1], columns, dtype=dtype)
    args = GateArgs(as_rows(sums), as_rows(out), None if kept is None else as_rows(kept))
    if not _launch_by_row(gate_kernel, args, columns, GradientConfig(columns, activation)):
        cpu.gate(args, activation)
    return out


def gate_gradient(d_out: torch.Tensor, sums: torch.Tensor, activation: str) -> torch.Tensor:
    columns, d_sums = d_out.shape[-1], sums.new_empty(sums.shape)
    args = GateGradientArgs(as_rows(sums), as_rows(d_out), as_rows(d_sums))
    if not _launch_by_row(gate_gradient_kernel, args, columns, GradientConfig(columns, activation)):
        cpu.gate_gradient(args, activation)
    return d_sums


def norm_gradient(
    d_out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of x and, in float32, of the weight."""
    d_x, rows, columns = x.new_empty(x.shape), x.shape[:-1].numel(), x.shape[-1]
    target = launch.target_of(x.device) if rows and columns <= WIDEST_NORM else None
    width = next_power_of_2(columns)
    block_m = max(NORM_TILE // width, 1)
    blocks = min(cdiv(rows, block_m), NORM_BLOCKS * target.sms) if target else 1
    d_weights = x.new_empty(blocks, columns, dtype=torch.float32)
    args = NormGradientArgs(as_rows(x), weight.contiguous(), as_rows(d_out), as_rows(d_x), d_weights)
    if target is None:
        cpu.norm_gradient(args, eps)
    else:
        config, warps = GradientConfig(columns, eps=eps, block_m=block_m), 8 if width <= NORM_TILE else 16
        _plan(norm_gradient_kernel, NormGradientArgs, describe(args), (blocks,), warps, rows, config)(args)
    return d_x, d_weights.sum(0)


def logits_gradient(
    logits: torch.Tensor, tokens: torch.Tensor, terms: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The gradient of logits [R, V], which may be only some of the vocabulary. `terms` are the kernel's."""
    columns, d_logits = logits.shape[1], logits.new_empty(logits.shape, dtype=dtype)
    args = LogitsGradientArgs(as_rows(logits), tokens.contiguous(), terms, d_logits)
    if not _launch_by_row(logits_gradient_kernel, args, columns, columns, GradientConfig()):
        cpu.logits_gradient(args)
    return d_logits
