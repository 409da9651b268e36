"""`linear` for many rows of x, in tiles that are large both ways and come by TMA where they can.

A block walks the segments of K one after another, adding each to a second accumulator. If that leaves the GPU
short of blocks, the segments are *spread*: each has its own blocks, whose sums `fold_kernel` adds.
"""

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.linear.config import LinearArgs
from samebits.kernels.linear.epilogue import finish, load_terms, weight_rows
from samebits.kernels.linear.product import (
    locate,
    prefetch_weight,
    release_unless_late,
    sum_tile,
    token_tile_rows,
    weight_tile_rows,
)
from samebits.kernels.norm import given_scale


@triton.jit
def _segment_sums(
    sums: tl.tensor, segment: tl.tensor, rows: tl.tensor, tile: tl.tensor, m: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's pointers into `sums` [segments, M, N], and their mask."""
    n, exists = weight_rows(tile, tl.arange(0, c.block_n), c)
    pointers = sums + (segment * rows + m).to(tl.int64)[None, :] * c.n + n[:, None]
    return pointers, exists[:, None] & (m < rows)[None, :]


@triton.jit(do_not_specialize=["rows", "prefetch"])
def many_rows_kernel(
    p: LinearArgs,
    s: tl.tuple,
    rows: tl.int32,
    prefetch: tl.int32,
    c: tl.constexpr,
    weight_tiles: tl.tensor_descriptor | None,
    x_tiles: tl.tensor_descriptor | None,
    sums: tl.tensor | None,
) -> None:
    """`prefetch` columns go to L2 ahead of the wait. With `sums`, axis 1 of the grid counts segments."""
    tile, own_row = locate(rows, True, c)
    first = 0 if sums is None else tl.program_id(1) * c.segment
    # The copy engine is slow to fill rows that do not exist, so the last two tiles overlap.
    first_row = own_row if x_tiles is None else tl.minimum(own_row, rows - c.block_m)
    weights, tokens = weight_tile_rows(tile, first, c), token_tile_rows(first_row, rows, first, c)
    m = first_row + tl.arange(0, c.block_m)
    live = m < rows if x_tiles is None else m >= own_row

    if prefetch > 0:
        prefetch_weight(p.weight, s, tile, first, prefetch, c)
    pdl.wait(c)
    release_unless_late(c)

    terms = load_terms(p, s, tile, m, live, c) if c.small and sums is None else None
    x_scale = given_scale(p, s, m, live) if c.x_scaling == "row" else None
    y = sum_tile(
        p, s, weights, tokens, None if x_tiles is None else (weight_tiles, x_tiles, tile, first_row, first), c
    )
    if sums is None:
        finish(p, s, y, terms if c.small else load_terms(p, s, tile, m, live, c), x_scale, tile, m, live, c)
    else:
        pointers, mask = _segment_sums(sums, tl.program_id(1), rows, tile, m, c)
        tl.store(pointers, y, mask)


@triton.jit(do_not_specialize=["rows"])
def fold_kernel(p: LinearArgs, s: tl.tuple, rows: tl.int32, c: tl.constexpr, sums: tl.tensor) -> None:
    """Add up the sums of spread segments, and finish them."""
    pdl.release(c)
    pdl.wait(c)
    tile, first_row = locate(rows, True, c)
    m = first_row + tl.arange(0, c.block_m)
    terms = load_terms(p, s, tile, m, m < rows, c)
    x_scale = given_scale(p, s, m, m < rows) if c.x_scaling == "row" else None
    y = tl.full([c.block_n, c.block_m], 0.0, tl.float32)
    for segment in tl.static_range(tl.constexpr(c.segments)):
        pointers, mask = _segment_sums(sums, segment, rows, tile, m, c)
        y += tl.load(pointers, mask, 0.0)
    finish(p, s, y, terms, x_scale, tile, m, m < rows, c)
