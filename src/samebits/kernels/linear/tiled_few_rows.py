"""`linear`, or a projection of `experts`, on tiled weights and few rows of x.

The sums are those of `product.py`. Each segment of K has its own warps, and `mma` adds 16 columns at a time
in the same order as the larger instruction does. Stored words and x come through a ring in shared memory, and
the words are decoded in the registers that the instruction reads. So do the side words and the table, since a
plain load in the loop would wait its turn behind the copies, and leave only one stage in flight.
"""

from dataclasses import dataclass

import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.experts.jobs import NO_EXPERT, Routing, find_job, pair_weight
from samebits.kernels.gluon import async_copy, block_barrier, copy_async, gl, gluon, mma_v2
from samebits.kernels.linear.config import EpilogueConfig, LinearArgs
from samebits.kernels.linear.epilogue import load_output_terms, store
from samebits.kernels.linear.fragments import (
    PLANE_WORDS,
    RUN,
    UNIT,
    as_operand,
    find_rows,
    input_rows,
    plane_layout,
    split_gates,
)
from samebits.kernels.linear.prefetch import prefetch_runs
from samebits.kernels.linear.side import load_side, side_entry
from samebits.kernels.linear.tiled_epilogue import activated, load_sum_terms

WEIGHT_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 1, [2, 1, 0]))
SIDE_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
INPUT_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0]))


@dataclass(frozen=True, kw_only=True)
class TiledConfig(EpilogueConfig):
    k: int
    segment: int  # the columns of each
    stages: int
    routing: Routing | None
    run: int = RUN.value  # the columns of each

    @property
    def block_rows(self) -> int:
        """The weight rows that a block takes at a time."""
        return self.block_n

    @property
    def runs(self) -> int:
        return -(-self.k // self.run)

    @property
    def steps(self) -> int:
        """The runs of a segment."""
        return -(-self.segment // self.run)


@dataclass(frozen=True, kw_only=True)
class TiledFewRowsConfig(TiledConfig):
    row_warps: int  # that share a segment
    unroll: int  # runs to a stage
    early: bool  # the ring is filled with weights ahead of the PDL wait

    @property
    def warps(self) -> int:
        return self.segments * self.row_warps

    @property
    def iterations(self) -> int:
        return -(-self.steps // self.unroll)


@gluon.jit
def _axis(count: gl.constexpr, axis: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """The indices along one of three axes, ready to broadcast against the others."""
    if axis == 0:
        return gl.arange(0, count, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    elif axis == 1:
        return gl.arange(0, count, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    else:
        return gl.arange(0, count, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]


@gluon.jit
def _has_run(first_run: gl.tensor, step: gl.tensor, c: gl.constexpr) -> gl.tensor:
    """Whether each segment has this step. The last may be short, or even empty."""
    if c.segments * c.steps == c.runs:
        return first_run * 0 + step < c.steps
    else:
        return (step < c.steps) & (first_run + step < c.runs)


@gluon.jit
def _allocate_rings(
    count: gl.constexpr, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr
) -> tl.tuple:
    """Triton puts a barrier between two copies into one allocation, so each tile of a stage has its own."""
    rings: tl.tuple = ()
    for _ in gl.static_range(count):
        rings += (gl.allocate_shared_memory(dtype, shape, layout),)
    return rings


@gluon.jit
def _copy_weights(
    rings: tl.tuple,
    words: gl.tensor,
    first_run: gl.tensor,
    turn: gl.tensor,
    stage: gl.tensor,
    c: gl.constexpr,
) -> None:
    planes: gl.constexpr = c.loader.planes
    for i in gl.static_range(gl.constexpr(c.unroll)):
        step = turn * c.unroll + i
        for plane in gl.static_range(planes):
            at = words + (step * planes + plane) * (UNIT * PLANE_WORDS)
            copy_async(rings[i * planes + plane].index(stage), at, _has_run(first_run, step, c))


@gluon.jit
def _copy_sides(
    p: tl.tuple,
    rings: tl.tuple,
    tile: gl.tensor,
    expert: gl.tensor,
    turn: gl.tensor,
    stage: gl.tensor,
    c: gl.constexpr,
) -> None:
    count: gl.constexpr = c.loader.side_words
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, count], [1, 32, 1], [c.segments, c.row_warps, 1], [2, 1, 0]
    )
    unit, row = find_rows(tile, _axis(c.block_n, 1, layout), expert, c)
    for i in gl.static_range(gl.constexpr(c.unroll)):
        run = _axis(c.segments, 0, layout) * c.steps + (turn * c.unroll + i)
        copy_async(rings[i].index(stage), side_entry(p, unit, row, run, c) + _axis(count, 2, layout))


@gluon.jit
def _copy_table(
    p: tl.tuple,
    rings: tl.tuple,
    sides: tl.tuple,
    first_run: gl.tensor,
    word: gl.tensor,
    turn: gl.tensor,
    stage: gl.tensor,
    c: gl.constexpr,
) -> None:
    for i in gl.static_range(len(rings)):
        step = turn * c.unroll + i
        at, stored = c.loader.find_in_table(p, sides[i], first_run + step, word)
        copy_async(rings[i].index(stage), at, stored & _has_run(first_run, step, c))


@gluon.jit
def _copy_inputs(
    rings: tl.tuple,
    inputs: gl.tensor,
    k: gl.tensor,
    live: gl.tensor,
    turn: gl.tensor,
    stage: gl.tensor,
    c: gl.constexpr,
) -> None:
    """What is masked out is filled with zeros."""
    for i in gl.static_range(gl.constexpr(c.unroll)):
        step = turn * c.unroll + i
        wanted = live & (step < c.steps)
        if c.segments * c.steps * RUN != c.k:
            wanted &= k + step * RUN < c.k
        copy_async(rings[i].index(stage), inputs + step * RUN, wanted)


@gluon.jit
def _find_job(routes: tl.tuple, tokens: gl.tensor, c: gl.constexpr) -> tl.tuple:
    """Every warp works it out for itself."""
    wide: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [1, c.warps], [1, 0])
    index = gl.arange(0, c.block_m, gl.SliceLayout(1, wide))
    slot = gl.arange(0, c.routing.slot_span, gl.SliceLayout(0, wide))
    return find_job(routes, gl.program_id(1), tokens, index, slot, gl.constexpr(c.routing))


@gluon.jit
def _multiply(
    runs: tl.tuple, sides: tl.tuple, xs: tl.tuple, word: gl.tensor, acc: gl.tensor, c: gl.constexpr
) -> gl.tensor:
    dtype: gl.constexpr = xs[0].dtype
    for i in gl.static_range(len(runs)):
        values = c.loader.decode(runs[i], sides[i], word, dtype, c)
        acc = mma_v2(as_operand(values, dtype, gl.DotOperandLayout(0, acc.type.layout, 2)), xs[i], acc)
    return acc


@gluon.jit
def _add_segments(sums: gl.tensor, layout: gl.constexpr, c: gl.constexpr) -> gl.tensor:
    each = gl.convert_layout(sums, layout)
    total = gl.sum(gl.where(_axis(c.segments, 0, layout) == 0, each, 0.0), 0)
    for segment in gl.static_range(1, gl.constexpr(c.segments)):
        total += gl.sum(gl.where(_axis(c.segments, 0, layout) == segment, each, 0.0), 0)
    return total


@gluon.jit(do_not_specialize=["rows", "prefetch", "release_at"])
def tiled_few_rows_kernel(
    p: LinearArgs,
    s: tl.tuple,
    rows: tl.int32,
    prefetch: tl.int32,
    release_at: tl.int32,
    c: gl.constexpr,
    routes: tl.tuple,
) -> None:
    """Axis 0 counts tiles of the weight. Axis 1 counts tiles of tokens, or with `routes` the jobs.

    `prefetch` runs of each segment go to L2 ahead of the PDL wait. The next kernel may start after
    `release_at` iterations.
    """
    dtype: gl.constexpr = p.x.dtype.element_ty
    width: gl.constexpr = c.block_n * c.columns // c.n
    summed: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [c.segments, c.row_warps, 1], [1, 16, 8])
    stored: gl.constexpr = plane_layout(c.segments, c.block_n, c.row_warps)
    copied: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 2, 16], [c.segments, c.row_warps, 1], [2, 1, 0])
    across: gl.constexpr = min(width, 32)
    folded: gl.constexpr = gl.BlockedLayout(
        [c.segments, 1, 1], [1, across, 32 // across], [1, 1, c.warps], [1, 2, 0]
    )
    output: gl.constexpr = gl.SliceLayout(0, folded)
    tile = gl.program_id(0)

    if c.routing is None:
        expert = tile * 0
        if not c.early:
            prefetch_runs(p, tile, expert, prefetch, c)
            pdl.wait(c)
        first = gl.program_id(1) * c.block_m
        x_row, m = (
            first + _axis(c.block_m, 1, copied),
            first + gl.arange(0, c.block_m, gl.SliceLayout(0, output)),
        )
        x_live, live = x_row < rows, m < rows
    else:
        if c.activation is None and c.routing.lookup == "own":
            # What is read ahead of the wait may be stale, so it only chooses what to prefetch.
            guess = _find_job(routes, rows, c)[0]
            if guess != NO_EXPERT:
                prefetch_runs(p, tile, guess, prefetch, c)
        pdl.wait(c)
        expert, pairs, exist = _find_job(routes, rows, c)
        if expert == NO_EXPERT:
            return
        pairs = gl.where(exist, pairs, -1)
        x_row = gl.convert_layout(pairs, gl.SliceLayout(0, gl.SliceLayout(2, copied)))[None, :][:, :, None]
        m = gl.convert_layout(pairs, gl.SliceLayout(0, output))
        x_live, live = x_row >= 0, m >= 0
        if c.activation is not None:
            x_row //= c.routing.slots

    unit, row = find_rows(tile, _axis(c.block_n, 1, stored), expert, c)
    first_run, word = _axis(c.segments, 0, stored) * c.steps, _axis(PLANE_WORDS, 2, stored)
    words = p.weight + ((unit * c.runs + first_run) * (c.loader.planes * UNIT) + row) * PLANE_WORDS + word
    k = _axis(c.segments, 0, copied) * (c.steps * RUN) + _axis(RUN, 2, copied)
    inputs = input_rows(p, s, x_row) + k
    tiles: gl.constexpr = c.unroll
    weight_tile: gl.constexpr = gl.constexpr([c.stages, c.segments, c.block_n, PLANE_WORDS])
    side_tile: gl.constexpr = gl.constexpr([c.stages, c.segments, c.block_n, c.loader.side_words])
    input_tile: gl.constexpr = gl.constexpr([c.stages, c.segments, c.block_m, RUN])
    weight_rings = _allocate_rings(tiles * c.loader.planes, gl.int32, weight_tile, WEIGHT_LAYOUT)
    table_rings = _allocate_rings(tiles * c.loader.has_table, gl.int32, weight_tile, WEIGHT_LAYOUT)
    side_rings = _allocate_rings(tiles, gl.int32, side_tile, SIDE_LAYOUT)
    input_rings = _allocate_rings(tiles, dtype, input_tile, INPUT_LAYOUT)

    ahead: gl.constexpr = c.stages
    # With a table, a stage has the side words of the stage that will replace it.
    side_lead: gl.constexpr = ahead * c.loader.has_table
    first_sides: tl.tuple = ()
    for step in gl.static_range(side_lead * tiles):
        first_sides += (load_side(p, unit, row, first_run + step, c),)
    if c.early:
        for turn in gl.static_range(ahead):
            _copy_weights(weight_rings, words, first_run, turn, turn, c)
            _copy_sides(p, side_rings, tile, expert, turn + side_lead, turn, c)
        for turn in gl.static_range(side_lead):
            _copy_table(p, table_rings, first_sides[turn * tiles :], first_run, word, turn, turn, c)
        prefetch_runs(p, tile, expert, prefetch, c)
        pdl.wait(c)
    for turn in gl.static_range(ahead):
        _copy_inputs(input_rings, inputs, k, x_live, turn, turn, c)
        if not c.early:
            _copy_weights(weight_rings, words, first_run, turn, turn, c)
            _copy_sides(p, side_rings, tile, expert, turn + side_lead, turn, c)
            if c.loader.has_table:
                _copy_table(p, table_rings, first_sides[turn * tiles :], first_run, word, turn, turn, c)
        async_copy.commit_group()
    pdl.release_if(release_at == 0, c)

    column = (tile * width + gl.arange(0, width, gl.SliceLayout(1, output)))[:, None]
    m, live = m[None, :], live[None, :]
    sum_terms = load_sum_terms(p, s, routes, expert, column, m, live, c)
    output_terms = load_output_terms(p, s, column, m, live, c)

    acc = gl.full([c.segments, c.block_n, c.block_m], 0.0, gl.float32, summed)
    stage = 0
    for turn in range(c.iterations):
        async_copy.wait_group(ahead - 1)
        block_barrier()
        runs: tl.tuple = ()
        sides: tl.tuple = ()
        xs: tl.tuple = ()
        for i in gl.static_range(tiles):
            planes: tl.tuple = ()
            side: tl.tuple = ()
            for plane in gl.static_range(gl.constexpr(c.loader.planes)):
                planes += (weight_rings[i * c.loader.planes + plane].index(stage).load(stored),)
            if c.loader.has_table:
                planes += (table_rings[i].index(stage).load(stored),)
            for index in gl.static_range(gl.constexpr(c.loader.side_words)):
                side += (side_rings[i].index(stage).slice(index, 1, 2).load(stored),)
            x = input_rings[i].index(stage).permute([0, 2, 1]).load(gl.DotOperandLayout(1, summed, 2))
            runs, sides, xs = runs + (planes,), sides + (side,), xs + (x,)
        acc = _multiply(runs, sides, xs, word, acc, c)
        if ahead < c.iterations and turn + ahead < c.iterations:
            block_barrier()
            _copy_weights(weight_rings, words, first_run, turn + ahead, stage, c)
            _copy_sides(p, side_rings, tile, expert, turn + ahead + side_lead, stage, c)
            _copy_table(p, table_rings, sides, first_run, word, turn + ahead, stage, c)
            _copy_inputs(input_rings, inputs, k, x_live, turn + ahead, stage, c)
        async_copy.commit_group()
        pdl.release_if(turn + 1 == release_at, c)
        stage = gl.where(stage == c.stages - 1, 0, stage + 1)
    async_copy.wait_group(0)

    sums = [_add_segments(part, folded, c) for part in split_gates(acc, c)]
    weighs: gl.constexpr = c.routing is not None and routes.weights is not None
    share = (
        pair_weight(routes, m // c.routing.slots, m % c.routing.slots, live, gl.constexpr(c.routing))
        if weighs
        else None
    )
    store(p, s, activated(p, sums, sum_terms, share, column, c), output_terms, column, m, live, c)
