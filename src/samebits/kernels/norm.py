"""RMSNorm and FP8 quantisation of rows: alone in `norm_kernel`, or as the prologue of `linear`.

Both call the same helpers, which is what makes fusing them a matter of schedule. The helpers read
`x`, `norm_weight` and `x_scale` from the kernel's pointers `p` and strides `s`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.conversions import narrow, read_scale, scale_for, unscale
from samebits.kernels.reductions import tree_sum

GROUP = tl.constexpr(128)
PARTIAL_SUMS = tl.constexpr(1024)
# A row of up to this many columns is read once, and stays in registers.
SPAN = tl.constexpr(16384)


class NormArgs(NamedTuple):
    x: Any
    norm_weight: Any
    x_scale: Any
    out: Any


@dataclass(frozen=True)
class NormConfig:
    k: int
    eps: float | None
    quantize: str | None  # "static", "token" or "group"
    block_m: int
    pdl: bool


@triton.jit
def inverse_rms(squares: tl.tensor, width: tl.constexpr, eps: tl.constexpr) -> tl.tensor:
    """1 / sqrt(mean + eps) of each row of [R, partials] sums of squares."""
    return tl.rsqrt(tl.fma(tree_sum(squares), 1.0 / width, eps))


@triton.jit
def normalize(x: tl.tensor, rstd: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * rstd[:, None] * weight.to(tl.float32)).to(x.dtype)


@triton.jit
def _load_norm(p: tl.tuple, s: tl.tuple, k: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.load(p.norm_weight + k * s.norm_weight[0], k < c.k, 0.0)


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
        x = normalize(x, rstd, _load_norm(p, s, k, c))
    return x


@triton.jit
def _load_span(
    p: tl.tuple, s: tl.tuple, m: tl.tensor, live: tl.tensor, start: tl.tensor, c: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """SPAN columns of x and of the norm's weight, as tiles whose loads are all in flight at once."""
    partials: tl.constexpr = min(PARTIAL_SUMS, max(triton.next_power_of_2(c.k), GROUP))
    tiles: tl.tuple = ()
    weights: tl.tuple = ()
    for i in tl.static_range(triton.cdiv(min(c.k, SPAN), partials)):
        k = start + i * partials + tl.arange(0, partials)[None, :]
        tiles += (load_rows(p, s, m, k, live[:, None] & (k < c.k), None, c),)
        if c.eps is not None:
            weights += (_load_norm(p, s, k, c),)
    return tiles, weights


@triton.jit
def _normalize_span(span: tl.tuple, rstd: tl.tensor) -> tl.tuple:
    tiles: tl.tuple = ()
    for i in tl.static_range(len(span[0])):
        tiles += (span[0][i] if len(span[1]) == 0 else normalize(span[0][i], rstd, span[1][i]),)
    return tiles


@triton.jit
def _add_squares(squares: tl.tensor, tiles: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(tiles)):
        squares = tl.fma(tiles[i].to(tl.float32), tiles[i].to(tl.float32), squares)
    return squares


@triton.jit
def _raise_peak(peak: tl.tensor, tiles: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(tiles)):
        peak = tl.maximum(peak, tl.abs(tiles[i].to(tl.float32)))
    return peak


@triton.jit
def row_statistics(p: tl.tuple, s: tl.tuple, m: tl.tensor, live: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Each row's inverse RMS and per-token scale, or 0 where not in use, and its first span, normalised.

    Partial sum j has the squares of columns j, j + 1024, ...; then a tree adds the partial sums.
    """
    rstd, scale = 0.0, 0.0
    span = _load_span(p, s, m, live, 0, c)
    zeros = tl.zeros(span[0][0].shape, tl.float32)
    if c.eps is not None:
        squares = _add_squares(zeros, span[0])
        for start in range(SPAN, c.k, SPAN):
            squares = _add_squares(squares, _load_span(p, s, m, live, start, c)[0])
        rstd = inverse_rms(squares, c.k, c.eps)
    tiles = _normalize_span(span, rstd)
    if c.quantize == "token":
        peak = _raise_peak(zeros, tiles)
        for start in range(SPAN, c.k, SPAN):
            peak = _raise_peak(peak, _normalize_span(_load_span(p, s, m, live, start, c), rstd))
        scale = scale_for(tl.max(peak, 1))
    return rstd, scale, tiles


@triton.jit
def given_scale(p: tl.tuple, s: tl.tuple, m: tl.tensor, live: tl.tensor) -> tl.tensor:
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


@triton.jit
def _store_span(
    p: tl.tuple,
    s: tl.tuple,
    tiles: tl.tuple,
    scale: tl.tensor,
    m: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    c: tl.constexpr,
) -> None:
    partials: tl.constexpr = tiles[0].shape[1]
    groups: tl.constexpr = partials // GROUP
    for i in tl.static_range(len(tiles)):
        x, first = tiles[i], start + i * partials
        if c.quantize == "group":
            x = tl.reshape(x, [c.block_m * groups, GROUP])
            scales = scale_for(tl.max(tl.abs(x.to(tl.float32)), 1))
            x = tl.reshape(encode(x, scales, p.out.dtype.element_ty), [c.block_m, partials])
            g = first // GROUP + tl.arange(0, groups)[None, :]
            at = p.x_scale + m[:, None] * s.x_scale[0] + g * s.x_scale[1]
            tl.store(at, tl.reshape(scales, [c.block_m, groups]), live[:, None] & (g * GROUP < c.k))
        elif c.quantize is not None:
            x = encode(x, scale, p.out.dtype.element_ty)
        k = first + tl.arange(0, partials)[None, :]
        tl.store(p.out + m[:, None] * s.out[0] + k.to(tl.int64) * s.out[1], x, live[:, None] & (k < c.k))


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(p: NormArgs, s: tl.tuple, rows: tl.int32, c: tl.constexpr) -> None:
    """out [rows, K] = x, normalised and then quantised as `c` says. Found scales go to `x_scale`."""
    pdl.release(c)
    prefetch_norm(p, s, c)
    pdl.wait(c)
    m = tl.program_id(0).to(tl.int64) * c.block_m + tl.arange(0, c.block_m)
    live = m < rows
    rstd, scale, tiles = row_statistics(p, s, m, live, c)
    if c.quantize == "static":
        scale = given_scale(p, s, m, live)
    elif c.quantize == "token":
        tl.store(p.x_scale + m * s.x_scale[0], scale, live)
    _store_span(p, s, tiles, scale, m, live, 0, c)
    for start in range(SPAN, c.k, SPAN):
        _store_span(
            p, s, _normalize_span(_load_span(p, s, m, live, start, c), rstd), scale, m, live, start, c
        )
