"""The warp groups for 64 queries of more than 128 columns.

One has the queries in shared memory and makes each tile's weights. Two others each sum half of the values.
"""

from typing import Any, NamedTuple

import triton.language as tl

from samebits.kernels.attention.key_lanes import TILE, begins_lane, ends_lane
from samebits.kernels.attention.key_tiles import find_tile, keep_ahead, look_ahead
from samebits.kernels.attention.query_tiles import query_rows
from samebits.kernels.attention.softmax_state import SoftmaxState, flag_broken
from samebits.kernels.attention.specialized.lanes import (
    end_lane,
    group_offsets,
    no_keys,
    weigh_tile,
    write_output,
)
from samebits.kernels.attention.specialized.queries import load_queries, start_dots
from samebits.kernels.attention.specialized.ring import (
    allocate_barriers,
    allocate_tiles,
    allocate_vectors,
    announce,
    await_step,
    operand_layout,
    release,
    stage_of,
)
from samebits.kernels.gluon import block_barrier, gl, gluon, warpgroup_mma, warpgroup_mma_wait

# For each row: the factor for the old acc, the lane's maximum and denominator, and the unit of the dot.
VECTORS = tl.constexpr(4)


class Handover(NamedTuple):
    """What the first group gives the others, for each stage of the ring."""

    weights: Any
    vectors: Any
    weighed: Any  # a barrier


@gluon.jit
def allocate_handover(ring: tl.tuple, c: gl.constexpr) -> tl.tuple:
    """MLA leaves no room, so its weights take the place of the keys' last part once that has been read."""
    weights = ring.k[2] if c.reads_once else allocate_tiles(ring.k[0].dtype, c.stages, TILE)
    return Handover(weights, allocate_vectors(VECTORS * c.stages), allocate_barriers(c))


@gluon.jit
def make_weights(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    queries: tl.tuple,
    reader: tl.tuple,
    walk: tl.tuple,
    ring: tl.tuple,
    handover: tl.tuple,
    c: gl.constexpr,
) -> None:
    rows = query_rows(p, s, b, queries, group_offsets(0, TILE), False, c)
    ahead = look_ahead(p, s, b, reader, walk, 0, c)
    q, factor = load_queries(p, s, b, queries, 0, c)
    row_max, row_sum = no_keys(TILE)[:2]
    broken = reader.broken
    for step in range(walk.steps):
        ahead = keep_ahead(p, s, b, reader, walk, ahead, step, c)
        tile, _, missing = find_tile(p, s, b, reader, ahead, step, c)
        stage, broken = stage_of(step, c), broken | missing
        await_step(ring.filled, step, c)
        dots = warpgroup_mma_wait(0, [start_dots(q, ring, stage)])
        row_max = gl.where(begins_lane(walk, tile, c), float("-inf"), row_max)
        row_max, row_sum, weights, kept, unit = weigh_tile(
            dots, row_max, row_sum, factor, rows, reader, tile, ring, stage, c
        )
        if c.reads_once:
            # Every warp must have read the keys that the weights replace.
            block_barrier()
        handover.weights.index(stage).store(weights.to(handover.weights.dtype))
        vectors = kept, row_max, flag_broken(row_sum, broken), unit
        for i in gl.static_range(VECTORS if c.v_by_token else VECTORS - 1):
            handover.vectors.index(VECTORS * stage + i).store(vectors[i])
        announce(handover.weighed, step, c)


@gluon.jit
def sum_half(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    queries: tl.tuple,
    reader: tl.tuple,
    walk: tl.tuple,
    ring: tl.tuple,
    handover: tl.tuple,
    half: gl.constexpr,
    c: gl.constexpr,
) -> None:
    first: gl.constexpr = c.values[half][0]
    offset, total = group_offsets(0, c.values[half][1]), no_keys(c.values[half][1])
    by_row: gl.constexpr = offset.type.layout
    rows = query_rows(p, s, b, queries, offset, False, c)
    ahead = look_ahead(p, s, b, reader, walk, 0, c)
    acc = total.acc[0]
    for step in range(walk.steps):
        ahead = keep_ahead(p, s, b, reader, walk, ahead, step, c)
        tile = find_tile(p, s, b, reader, ahead, step, c)[0]
        stage, goes_on = stage_of(step, c), ~begins_lane(walk, tile, c)
        await_step(handover.weighed, step, c)
        if goes_on:
            acc *= handover.vectors.index(VECTORS * stage).load(by_row)[:, None]
        weights = handover.weights.index(stage).load(operand_layout(acc.shape[1]))
        summing = warpgroup_mma(weights, ring.v[half].index(stage), acc, use_acc=goes_on, is_async=True)
        row_max = handover.vectors.index(VECTORS * stage + 1).load(by_row)
        row_sum = handover.vectors.index(VECTORS * stage + 2).load(by_row)
        acc = warpgroup_mma_wait(0, [summing])
        if c.v_by_token:
            acc *= handover.vectors.index(VECTORS * stage + 3).load(by_row)[:, None]
        release(walk, step, c)
        if ends_lane(walk, tile, c):
            total = end_lane(
                p, b, total, SoftmaxState(row_max, row_sum, (acc,)), offset, rows.live, reader, tile, first, c
            )
    write_output(p, s, total, rows, first, c)
