"""`rms_norm` and `quantize`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.kernels.rows import GROUP, LANES, RowsArgs, RowsConfig, rows_kernel
from samebits.operands import FLOATS, FP8, Norm, Scale
from samebits.ops import launch
from samebits.ops.checks import (
    Meta,
    as_scale,
    describe,
    need_choice,
    need_one_scale,
    need_rows,
    need_tensor,
    plan_output,
    restore,
)
from samebits.ops.launch import LATENCY_REGISTERS, PDL_MODES, PLANS_KEPT, Launch, cdiv, next_power_of_2
from samebits.reference import rows as reference

DYNAMIC_SCALES = ("token", "group")


def rms_norm(
    x: torch.Tensor, norm: Norm, *, out: torch.Tensor | None = None, pdl: str = "safe"
) -> torch.Tensor:
    """RMSNorm over the last dimension of x [..., K], in float32 and rounded once. `out` may be x."""
    if not isinstance(norm, Norm):
        raise TypeError(f"norm is a {type(norm).__name__}; it must be a samebits.Norm")
    return transform(RowsArgs(x, norm.weight, None, out), norm.eps, None, pdl)[0]


def quantize(
    x: torch.Tensor,
    scale: Scale | str = "token",
    *,
    norm: Norm | None = None,
    out: torch.Tensor | None = None,
    pdl: str = "safe",
) -> tuple[torch.Tensor, Scale]:
    """x [..., K] as e4m3, after `norm` if given. Returns (stored, scale), with real = stored * scale.

    `scale` is one static number, "token" for float32 scales [..., 1], or "group" for
    [..., ceil(K / 128)]. Values past the range saturate.
    """
    weight, eps = norm_parts(norm)
    if isinstance(scale, str):
        need_choice("scale", scale, DYNAMIC_SCALES)
        return transform(RowsArgs(x, weight, None, out), eps, scale, pdl)
    return transform(RowsArgs(x, weight, as_scale(scale), out), eps, "static", pdl)


def norm_parts(norm: Norm | None, name: str = "norm") -> tuple[torch.Tensor | None, float | None]:
    if norm is None:
        return None, None
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} is a {type(norm).__name__}; it must be a samebits.Norm")
    return norm.weight, norm.eps


def transform(args: RowsArgs, eps: float | None, mode: str | None, pdl: str) -> tuple[torch.Tensor, Any]:
    """Normalise if there is an `eps`, then quantise if there is a `mode`."""
    plan = _plan(describe(args), eps, mode, pdl)
    x, weight, scale, out = args
    if out is None:
        out = plan.out.empty()
    if plan.launch is not None:
        if plan.scales is not None:
            scale = plan.scales.empty()
        plan.launch(RowsArgs(x, weight, scale, out))
    elif plan.uneven:
        result, scale = transform(RowsArgs(x.contiguous(), weight, scale, None), eps, mode, pdl)
        out.copy_(result)
    else:
        result, scale = reference.transform(x, weight, eps, mode, scale)
        out.copy_(result)
    return out, scale


class _Plan(NamedTuple):
    out: Meta
    scales: Meta | None = None
    launch: Launch | None = None
    uneven: bool = False  # the rows of x or out are not evenly spaced


def scale_layout(x: Meta, mode: str | None) -> Meta | None:
    """The scales that quantising x finds, if it finds any."""
    if mode not in DYNAMIC_SCALES:
        return None
    count = cdiv(x.shape[-1], GROUP.value) if mode == "group" else 1
    return Meta.fresh((*x.shape[:-1], count), torch.float32, x.device)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], eps: float | None, mode: str | None, pdl: str) -> _Plan:
    x, weight, scale, out = restore(key)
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
    rows = x.shape[:-1].numel()
    if target is None or not rows:
        return _Plan(out)
    x_stride, out_stride = x.row_stride(leading), out.row_stride(leading)
    if x_stride is None or out_stride is None:
        return _Plan(out, uneven=True)
    scales = scale_layout(x, mode)
    strides = RowsArgs(
        (x_stride, x.strides[-1]),
        weight and weight.strides,
        (scales.shape[-1], 1) if scales else (0, 0),
        (out_stride, out.strides[-1]),
    )
    config = RowsConfig(
        k, eps, mode, max(LANES.value // max(next_power_of_2(k), GROUP.value), 1), target.overlaps(pdl)
    )
    grid = (cdiv(rows, config.block_m),)
    # A few rows are spread over many threads, for latency. Many rows keep their loads 16 bytes wide.
    warps = min(max(next_power_of_2(k) // 512, 4), 16) if rows <= 128 else 4 if k <= 8192 else 8
    registers = min(LATENCY_REGISTERS, 2048 // warps)
    constants = (strides, rows, config)
    return _Plan(
        out, scales, Launch(rows_kernel, grid, constants, device, target, warps=warps, registers=registers)
    )
