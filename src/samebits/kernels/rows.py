"""RMSNorm and FP8 quantisation of rows: alone in `rows_kernel`, or as the prologue of `linear`.

Both call the same helpers, which is what makes fusing them a matter of schedule. The helpers read
`x`, `norm_weight` and `x_scale` from the kernel's pointers `p` and strides `s`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.formats import narrow, read_scale, scale_for, unscale
from samebits.kernels.reductions import tree_sum

GROUP = tl.constexpr(128)
LANES = tl.constexpr(1024)


class RowsArgs(NamedTuple):
    x: Any
    norm_weight: Any
    x_scale: Any
    out: Any


@dataclass(frozen=True)
class RowsConfig:
    k: int
    eps: float | None
    quantize: str | None  # "static", "token" or "group"
    block_m: int
    block_k: int
    pdl: bool


@triton.jit
def inverse_rms(squares: tl.tensor, width: tl.constexpr, eps: tl.constexpr) -> tl.tensor:
    """1 / sqrt(mean + eps) of each row of [R, lanes] sums of squares."""
    return tl.rsqrt(tl.fma(tree_sum(squares), 1.0 / width, eps))


@triton.jit
def normalize(x: tl.tensor, rstd: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * rstd[:, None] * weight.to(tl.float32)).to(x.dtype)


@triton.jit
def load_rows(
    p: tl.tuple,
    s: tl.tuple,
    m: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
    rstd: tl.tensor | None,
    c: tl.constexpr,
) -> tl.tensor:
    """The tile of x at rows m [R] and columns k [R or 1, C], normalised if `rstd` [R] is given."""
    x = tl.load(p.x + m.to(tl.int64)[:, None] * s.x[0] + k.to(tl.int64) * s.x[1], mask, 0.0)
    if rstd is not None:
        x = normalize(x, rstd, tl.load(p.norm_weight + k * s.norm_weight[0], k < c.k, 0.0))
    return x


@triton.jit
def row_rstd(p: tl.tuple, s: tl.tuple, m: tl.tensor, live: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Each row's inverse RMS. Lane j adds the squares of columns j, j + 1024, ...; then a tree."""
    lanes: tl.constexpr = min(LANES, triton.next_power_of_2(c.k))
    squares = tl.zeros([m.shape[0], lanes], tl.float32)
    for start in tl.range(0, c.k, lanes, num_stages=1, loop_unroll_factor=min(16, triton.cdiv(c.k, lanes))):
        k = start + tl.arange(0, lanes)[None, :]
        x = load_rows(p, s, m, k, live[:, None] & (k < c.k), None, c).to(tl.float32)
        squares = tl.fma(x, x, squares)
    return inverse_rms(squares, c.k, c.eps)


@triton.jit
def row_scale(
    p: tl.tuple, s: tl.tuple, m: tl.tensor, live: tl.tensor, rstd: tl.tensor | None, c: tl.constexpr
) -> tl.tensor:
    """Each row's FP8 scale: found from its largest value for "token", else given."""
    if c.quantize == "token":
        lanes: tl.constexpr = min(LANES, triton.next_power_of_2(c.k))
        steps: tl.constexpr = triton.cdiv(c.k, lanes)
        peak = tl.zeros([m.shape[0], lanes], tl.float32)
        for start in tl.range(0, c.k, lanes, num_stages=1, loop_unroll_factor=min(16, steps)):
            k = start + tl.arange(0, lanes)[None, :]
            x = load_rows(p, s, m, k, live[:, None] & (k < c.k), rstd, c)
            peak = tl.maximum(peak, tl.abs(x.to(tl.float32)))
        return scale_for(tl.max(peak, 1))
    else:
        return read_scale(p.x_scale, m.to(tl.int64) * s.x_scale[0], live)


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[R, C] values as e4m3 under scales [R]."""
    return narrow(unscale(x.to(tl.float32), scale[:, None]), dtype)


@triton.jit
def prefetch_norm(p: tl.tuple, s: tl.tuple, c: tl.constexpr) -> None:
    if c.eps is not None:
        if tl.program_id(0) == 0:
            pdl.prefetch(p.norm_weight, c.k * s.norm_weight[0], c)


@triton.jit(do_not_specialize=["rows"])
def rows_kernel(p: RowsArgs, s: tl.tuple, rows: tl.int32, c: tl.constexpr) -> None:
    """out [rows, K] = x, normalised and then quantised as `c` says. Found scales go to `x_scale`."""
    pdl.release(c)
    prefetch_norm(p, s, c)
    pdl.wait(c)
    m = tl.program_id(0).to(tl.int64) * c.block_m + tl.arange(0, c.block_m)
    live = m < rows
    rstd = row_rstd(p, s, m, live, c) if c.eps is not None else None
    if c.quantize == "static" or c.quantize == "token":
        scale = row_scale(p, s, m, live, rstd, c)
        if c.quantize == "token":
            tl.store(p.x_scale + m * s.x_scale[0], scale, live)

    for start in range(0, c.k, c.block_k):
        k = start + tl.arange(0, c.block_k)[None, :]
        mask = live[:, None] & (k < c.k)
        x = load_rows(p, s, m, k, mask, rstd, c)
        if c.quantize == "group":
            groups: tl.constexpr = c.block_k // GROUP
            x = tl.reshape(x, [c.block_m * groups, GROUP])
            scales = scale_for(tl.max(tl.abs(x.to(tl.float32)), 1))
            x = tl.reshape(encode(x, scales, p.out.dtype.element_ty), [c.block_m, c.block_k])
            g = start // GROUP + tl.arange(0, groups)[None, :]
            at = m[:, None] * s.x_scale[0] + g * s.x_scale[1]
            tl.store(
                p.x_scale + at, tl.reshape(scales, [c.block_m, groups]), live[:, None] & (g * GROUP < c.k)
            )
        elif c.quantize is not None:
            x = encode(x, scale, p.out.dtype.element_ty)
        tl.store(p.out + m[:, None] * s.out[0] + k.to(tl.int64) * s.out[1], x, mask)
