"""`linear` for few rows of x, where all that counts is to keep the weights streaming.

A block stacks the segments of its weight rows, and of its tokens, into one taller dot and keeps the diagonal
blocks. This gives few weight rows a full-height instruction, and the GPU many blocks.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.linear.config import LinearArgs, ProductConfig
from samebits.kernels.linear.epilogue import finish, load_terms
from samebits.kernels.linear.product import (
    accumulate,
    by_weight_row,
    locate,
    prefetch_weight,
    release_unless_late,
    sum_tile,
    token_tile_rows,
    weight_tile_rows,
    zero_sums,
)
from samebits.kernels.linear.tiles import step_columns
from samebits.kernels.norm import encode, given_scale, load_rows, prefetch_norm, row_statistics


@dataclass(frozen=True, kw_only=True)
class FewRowsConfig(ProductConfig):
    resident: bool  # the block holds all its weights at once, and can normalise or quantise x on the way in
    early: bool  # a resident block loads its weights ahead of the PDL wait
    eps: float | None  # of a fused norm
    quantize: str | None  # fused: "static" or "token"


@triton.jit
def _add_in_order(total: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """total [R, C] + parts[..., 0] + parts[..., 1] + ..."""
    if parts.shape[2] == 1:
        return total + tl.reshape(parts, total.shape)
    else:
        halves = tl.reshape(parts, [total.shape[0], total.shape[1], 2, parts.shape[2] // 2])
        first, second = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        return _add_in_order(_add_in_order(total, first), second)


@triton.jit
def _unstack(acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Add up the diagonal blocks of a stacked tile."""
    blocks = tl.reshape(acc, [c.segments, c.block_n, c.segments, c.block_m])
    index = tl.arange(0, c.segments)
    diagonal = tl.sum(tl.where(index[:, None, None, None] == index[None, None, :, None], blocks, 0.0), 2)
    return _add_in_order(tl.full([c.block_n, c.block_m], 0.0, tl.float32), tl.permute(diagonal, (1, 2, 0)))


@triton.jit
def _for_each_segment(values: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[None, :], [c.stack, c.block_m]), [c.stack * c.block_m])


@triton.jit
def _load_inputs(
    p: tl.tuple,
    s: tl.tuple,
    tokens: tl.tuple,
    step: tl.tensor,
    rstd: tl.tensor | None,
    x_scale: tl.tensor | None,
    c: tl.constexpr,
) -> tl.tensor:
    """A step's tile of x, through the fused norm and quantising."""
    k, mask = step_columns(tokens, step, c)
    x = load_rows(p, s, tokens.index, k, mask, _for_each_segment(rstd, c) if rstd is not None else None, c)
    if c.quantize is not None:
        x = encode(x, _for_each_segment(x_scale, c), p.weight.dtype.element_ty)
    return x


@triton.jit(do_not_specialize=["rows", "prefetch"])
def few_rows_kernel(p: LinearArgs, s: tl.tuple, rows: tl.int32, prefetch: tl.int32, c: tl.constexpr) -> None:
    """`prefetch` columns of each segment go to L2 ahead of the wait."""
    tile, first_row = locate(rows, True, c)
    weights, tokens = weight_tile_rows(tile, 0, c), token_tile_rows(first_row, rows, 0, c)
    m = first_row + tl.arange(0, c.block_m)
    live = m < rows

    prefetch_norm(p, s, c)
    if not c.early:
        if prefetch > 0:
            prefetch_weight(p.weight, s, tile, 0, prefetch, c)
        pdl.wait(c)
    held: tl.tuple = ()
    for step in tl.static_range(tl.constexpr(c.steps if c.resident else 0)):
        held += (c.loader.load(p, s, weights, step, c),)
    if c.early:
        pdl.wait(c)
    release_unless_late(c)

    terms = load_terms(p, s, tile, m, live, c) if c.small else None
    found: tl.tuple = row_statistics(p, s, m, live, c) if c.eps is not None or c.quantize == "token" else None
    rstd = found[0] if c.eps is not None else None
    x_scale = (
        found[1] if c.quantize == "token" else given_scale(p, s, m, live) if c.x_scaling == "row" else None
    )
    if c.resident:
        acc = zero_sums(weights, c)
        inputs: tl.tuple = ()
        for step in tl.static_range(len(held)):
            inputs += (_load_inputs(p, s, tokens, step, rstd, x_scale, c),)
        for step in tl.static_range(len(held)):
            acc = accumulate(p, s, acc, held[step], inputs[step], weights, tokens, step, c)
        y = by_weight_row(acc, c)
    else:
        y = sum_tile(p, s, weights, tokens, None, c)
    if c.stack > 1:
        y = _unstack(y, c)
    finish(p, s, y, terms if c.small else load_terms(p, s, tile, m, live, c), x_scale, tile, m, live, c)
