"""Putting a warp group's queries in shared memory, and starting their dots with a tile of keys."""

import triton.language as tl

from samebits.kernels.attention.cache import head_start, head_tile, load_heads
from samebits.kernels.attention.key_lanes import TILE
from samebits.kernels.attention.query_tiles import query_rows
from samebits.kernels.attention.scores import query_parts, score_factor
from samebits.kernels.attention.specialized.ring import GROUP_ROWS, allocate_tiles, copy_layout, dot_layout
from samebits.kernels.gluon import (
    async_copy,
    block_barrier,
    copy_async,
    fence_async_shared,
    gl,
    gluon,
    warpgroup_mma,
)


@gluon.jit
def load_queries(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, queries: tl.tuple, group: gl.constexpr, c: gl.constexpr
) -> tl.tuple:
    """Return the group's queries, in the keys' parts, and each row's `score_factor`."""
    layout: gl.constexpr = gl.SliceLayout(1, copy_layout(c.keys[0][1], 16 // c.parts))
    rows = query_rows(p, s, b, queries, group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, layout), False, c)
    starts, factor = head_start(p.q, s.q, rows.token, rows.head), score_factor(p, s, rows, c)
    held: tl.tuple = ()
    if c.reads_once:
        # MLA's would not fit in the registers.
        for i in gl.static_range(len(c.keys)):
            held += (allocate_tiles(p.q.dtype.element_ty, 1, c.keys[i][1]).index(0),)
            pointers, mask = head_tile(starts + c.keys[i][0], 1, rows.live, c.keys[i][1], c.keys[i][1])
            copy_async(held[i], pointers, mask)
        async_copy.commit_group()
        async_copy.wait_group(0)
    else:
        parts, factor = query_parts(p, (load_heads(starts, s.q[2], rows.live, c.d),), factor, c)
        for i in gl.static_range(len(parts)):
            held += (allocate_tiles(parts[i].dtype, 1, parts[i].shape[1]).index(0),)
            held[i].store(parts[i])
    fence_async_shared()
    block_barrier()
    return held, gl.convert_layout(factor, gl.SliceLayout(1, dot_layout(TILE)))


@gluon.jit
def start_dots(q: tl.tuple, ring: tl.tuple, stage: gl.tensor) -> gl.tensor:
    dots = gl.full([GROUP_ROWS, TILE], 0.0, gl.float32, dot_layout(TILE))
    for i in gl.static_range(len(q)):
        dots = warpgroup_mma(q[i], ring.k[i].index(stage).permute([1, 0]), dots, use_acc=i > 0, is_async=True)
    return dots
