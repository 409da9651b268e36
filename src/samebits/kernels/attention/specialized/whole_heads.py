"""A warp group with 64 queries of up to 128 columns.

The tensor cores multiply one tile's weights and values while the group makes the next tile's weights.
"""

import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.attention.key_lanes import TILE, ends_lane
from samebits.kernels.attention.key_tiles import find_tile, keep_ahead, look_ahead
from samebits.kernels.attention.merge import resume_state, state_at
from samebits.kernels.attention.query_tiles import query_rows
from samebits.kernels.attention.softmax_state import SoftmaxState, flag_broken
from samebits.kernels.attention.specialized.lanes import (
    beside,
    end_lane,
    group_offsets,
    no_keys,
    weigh_tile,
    write_output,
)
from samebits.kernels.attention.specialized.queries import load_queries, start_dots
from samebits.kernels.attention.specialized.ring import await_step, operand_layout, release, stage_of
from samebits.kernels.dots import COPY
from samebits.kernels.gluon import gl, gluon, warpgroup_mma, warpgroup_mma_wait


@gluon.jit
def _operand(x: gl.tensor, columns: gl.constexpr) -> gl.tensor:
    """Return x as the left side of a dot. The copy makes LLVM keep each pair of columns in one register."""
    return gl.inline_asm_elementwise(
        COPY, "=r,r", [gl.convert_layout(x, operand_layout(columns))], x.dtype, False, 2
    )


@gluon.jit
def _stored(
    p: tl.tuple,
    b: tl.tuple,
    rows: tl.tuple,
    offset: gl.tensor,
    reader: tl.tuple,
    tile: gl.tensor,
    c: gl.constexpr,
) -> tl.tuple:
    """The state that an earlier pass left in `tile`'s lane."""
    lane = tile % c.lanes
    return resume_state(state_at(p, b, reader.head, lane, reader.row + offset, c), rows, lane, c)


@gluon.jit
def _lane_state(row_max: gl.tensor, row_sum: gl.tensor, acc: gl.tensor, broken: gl.tensor) -> tl.tuple:
    return SoftmaxState(beside(row_max, acc), beside(flag_broken(row_sum, broken), acc), (acc,))


@gluon.jit
def _in_true_units(acc: gl.tensor, unit: gl.tensor, c: gl.constexpr) -> gl.tensor:
    return acc * beside(unit, acc)[:, None] if c.v_by_token else acc


@gluon.jit
def attend(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    queries: tl.tuple,
    reader: tl.tuple,
    walk: tl.tuple,
    ring: tl.tuple,
    group: gl.constexpr,
    c: gl.constexpr,
) -> None:
    width: gl.constexpr = c.values[0][1]
    dtype: gl.constexpr = ring.v[0].dtype
    # The same rows are laid out once beside the scores, and once beside the accumulator.
    offset, acc_offset = group_offsets(group, TILE), group_offsets(group, width)
    rows = query_rows(p, s, b, queries, offset, False, c)
    acc_rows = query_rows(p, s, b, queries, acc_offset, False, c)
    ahead = look_ahead(p, s, b, reader, walk, 0, c)
    q, factor = load_queries(p, s, b, queries, group, c)
    total = no_keys(width)
    if c.resumes:
        pdl.wait(c)
    if walk.steps > 0:
        tile, _, broken = find_tile(p, s, b, reader, ahead, 0, c)
        broken |= reader.broken
        lane = _stored(p, b, rows, offset, reader, tile, c) if c.resumes else no_keys(TILE)
        acc = _stored(p, b, acc_rows, acc_offset, reader, tile, c).acc[0] if c.resumes else total.acc[0]
        stage = 0
        await_step(ring.filled, 0, c)
        dots = warpgroup_mma_wait(0, [start_dots(q, ring, stage)])
        row_max, row_sum, weights, kept, unit = weigh_tile(
            dots, lane.row_max, lane.row_sum, factor, rows, reader, tile, ring, stage, c
        )
        if c.resumes:
            acc *= beside(kept, acc)[:, None]
        left, goes_on = _operand(weights.to(dtype), width), c.resumes
        await_step(ring.filled, 1, c, walk.steps > 1)
        for step in range(1, walk.steps):
            before, values = tile, ring.v[0].index(stage)
            ahead = keep_ahead(p, s, b, reader, walk, ahead, step, c)
            tile, _, missing = find_tile(p, s, b, reader, ahead, step, c)
            stage = stage_of(step, c)
            scoring = start_dots(q, ring, stage)
            summing = warpgroup_mma(left, values, acc, use_acc=goes_on, is_async=True)

            ended, lane_max, lane_sum, lane_unit = ends_lane(walk, before, c), row_max, row_sum, unit
            if c.resumes:
                if ended:
                    row_max, row_sum = _stored(p, b, rows, offset, reader, tile, c)[:2]
            else:
                # With row_max at -inf, the old row_sum is multiplied by zero.
                row_max = gl.where(ended, float("-inf"), row_max)
            dots = warpgroup_mma_wait(1, [scoring])
            row_max, row_sum, weights, kept, unit = weigh_tile(
                dots, row_max, row_sum, factor, rows, reader, tile, ring, stage, c
            )
            # LLVM would make the weights after the next wait unless they are named in it, and so would ptxas
            # unless a loop stood between, as this one does.
            await_step(ring.filled, step + 1, c, step + 1 < walk.steps)
            acc, weights = warpgroup_mma_wait(0, [summing, weights])
            release(walk, step - 1, c)

            left, acc = _operand(weights.to(dtype), width), _in_true_units(acc, lane_unit, c)
            if ended:
                state = _lane_state(lane_max, lane_sum, acc, broken)
                total = end_lane(p, b, total, state, acc_offset, acc_rows.live, reader, before, 0, c)
                if c.resumes:
                    acc = _stored(p, b, acc_rows, acc_offset, reader, tile, c).acc[0]
            goes_on, broken = ~ended | c.resumes, broken | missing
            if goes_on:
                acc *= beside(kept, acc)[:, None]
        summing = warpgroup_mma(left, ring.v[0].index(stage), acc, use_acc=goes_on, is_async=True)
        state = _lane_state(
            row_max, row_sum, _in_true_units(warpgroup_mma_wait(0, [summing]), unit, c), broken
        )
        total = end_lane(p, b, total, state, acc_offset, acc_rows.live, reader, tile, 0, c)
    write_output(p, s, total, acc_rows, 0, c)
