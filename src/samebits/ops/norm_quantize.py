"""The plan that `rms_norm` and `quantize` share: one kernel normalises each row, quantises it, or does both.

`linear` and `experts` use the same plan for an input that they do not prepare in their own kernel.
"""

import functools
from typing import Any, NamedTuple

import torch

from samebits.cpu.norm import rms_norm
from samebits.cpu.quantize import quantize_rows
from samebits.kernels.norm import GROUP, PARTIAL_SUMS, NormArgs, NormConfig, norm_kernel
from samebits.operands import FLOATS, FP8
from samebits.ops import launch
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import (
    Meta,
    describe,
    need_choice,
    need_one_scale,
    need_rows,
    need_tensor,
    plan_output,
    restore,
)
from samebits.ops.launch import (
    LATENCY_REGISTERS,
    PDL_MODES,
    PLANS_KEPT,
    Launch,
    allocate,
    cdiv,
    next_power_of_2,
)

DYNAMIC_SCALES = ("token", "group")


class Options(NamedTuple):
    eps: float | None  # None for no norm
    mode: str | None  # how to quantise: "static", "token", "group", or None for not at all
    pdl: str


def run(args: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[torch.Tensor, Any]:
    """Return the output and its scale. `args` and `options` are in the order of `NormArgs` and `Options`."""
    return _plan(describe(args), options).run(*args)


def plan_norm_quantize(x: Meta, weight: Any, scale: Any, options: tuple[Any, ...]) -> "NormQuantizePlan":
    """Return the plan for an op that normalises or quantises its own input."""
    return _plan((x, weight, scale, None), options)


class NormQuantizePlan(NamedTuple):
    options: Options
    out: Meta
    scales: Meta | None
    launch: Launch | None = None
    uneven: bool = False  # the rows of x or out are not evenly spaced

    def run(self, x: torch.Tensor, weight: Any, scale: Any, out: Any) -> tuple[torch.Tensor, Any]:
        if out is None:
            out = allocate(self.out)
        if self.launch is not None:
            if self.scales is not None:
                scale = allocate(self.scales)
            self.launch((x, weight, scale, out))
            return out, scale
        if self.uneven:
            result, scale = run((x.contiguous(), weight, scale, None), self.options)
        else:
            normed = x if self.options.eps is None else rms_norm(x, weight, self.options.eps)
            result, scale = quantize_rows(normed, self.options.mode, scale)
        return out.copy_(result), scale


def run_traceable(args: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[torch.Tensor, Any]:
    """Like `run`, but return None for a static scale, since a torch operator may not return its argument."""
    x, weight, static_scale, out = args
    out, scale = _plan(describe(args), options).run(x, weight, static_scale, out)
    return out, scale if static_scale is None else None


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    plan, x = _plan(describe_example(args), example(options)), args[0]
    return (x.shape, plan.out), plan.scales and (_scale_shape(x.shape, plan.options.mode), plan.scales)


BRIDGE = Bridge("rows", run_traceable, _results, 2)
OPTION_NAMES = ("norm.eps", "scale", "pdl")


def _scale_shape(shape: torch.Size, mode: str | None) -> tuple[int, ...]:
    return *shape[:-1], cdiv(shape[-1], GROUP.value) if mode == "group" else 1


def _scale_layout(x: Meta, mode: str | None) -> Meta | None:
    """Describe the scales that quantising x computes, or return None if it computes none."""
    return (
        Meta.fresh(_scale_shape(x.shape, mode), torch.float32, x.device) if mode in DYNAMIC_SCALES else None
    )


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], options: tuple[Any, ...]) -> NormQuantizePlan:
    (x, weight, scale, out), options = restore(key), Options(*options)
    _, mode, pdl = options
    need_choice("pdl", pdl, PDL_MODES)
    need_rows("x", x, FLOATS)
    k, leading, device = x.shape[-1], len(x.shape) - 1, x.device
    if weight is not None:
        need_tensor("norm.weight", weight, FLOATS, [k], device)
    if mode == "static":
        need_one_scale("scale", scale, device)
    dtype = FP8 if mode else x.dtype
    out = plan_output(out, None, dtype, [dtype], x.shape, device)

    target = launch.target_of(device)
    rows, scales = x.shape[:-1].numel(), _scale_layout(x, mode)
    if target is None or not rows:
        return NormQuantizePlan(options, out, scales)
    x_stride, out_stride = x.row_stride(leading), out.row_stride(leading)
    if x_stride is None or out_stride is None:
        return NormQuantizePlan(options, out, scales, uneven=True)
    strides = NormArgs(
        (x_stride, x.strides[-1]),
        weight and weight.strides,
        (scales.shape[-1], 1) if scales else (0, 0),
        (out_stride, out.strides[-1]),
    )
    return NormQuantizePlan(options, out, scales, plan_rows(norm_kernel, strides, x, options, target))


def plan_rows(kernel: Any, strides: Any, x: Meta, options: Options, target: launch.Target) -> Launch:
    """The launch of a kernel that takes x's rows as `norm_kernel` does."""
    rows, k, (eps, mode, pdl) = x.shape[:-1].numel(), x.shape[-1], options
    config = NormConfig(
        k, eps, mode, max(PARTIAL_SUMS.value // max(next_power_of_2(k), GROUP.value), 1), target.overlaps(pdl)
    )
    grid = (cdiv(rows, config.block_m),)
    # A few rows are spread over many threads, for latency. Many rows keep their loads 16 bytes wide.
    warps = min(max(next_power_of_2(k) // 512, 4), 16) if rows <= 128 else 4 if k <= 8192 else 8
    registers = min(LATENCY_REGISTERS, 2048 // warps)
    constants = (strides, rows, config)
    return Launch(kernel, grid, constants, x.device, target, warps=warps, registers=registers)
