"""`linear`, or a projection of `experts`, on tiled weights and many rows of x, for Hopper.

The sums are those of `product.py`. A block stays on its SM and takes one tile after another. Its loading warps
fill a ring in shared memory. Each of its one or two other warp groups decodes 64 weight rows into the register
operand of `wgmma`, so one group decodes while the other's instructions run.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.experts.jobs import HEADER, NO_EXPERT, pair_weight
from samebits.kernels.gluon import (
    async_copy,
    copy_async,
    copy_tile,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from samebits.kernels.linear.config import LinearArgs
from samebits.kernels.linear.epilogue import load_output_terms, store, weight_row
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
from samebits.kernels.linear.side import load_side, load_table_plane, prefetch_side
from samebits.kernels.linear.tiled_epilogue import activated, load_sum_terms
from samebits.kernels.linear.tiled_few_rows import TiledConfig

GROUP_ROWS = tl.constexpr(64)
# Token tiles that sweep the weight together, so that it comes from L2 for all but the first.
BAND = tl.constexpr(16)
# The copy engine's view of the weights is [experts, pairs of units, 2, words]. A pair is a gate and an up unit.
WEIGHT_BLOCK = (1, GROUP_ROWS.value // UNIT.value // 2, 2, UNIT.value * PLANE_WORDS.value)
WEIGHT_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(0, 32, 4))
INPUT_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))


@dataclass(frozen=True, kw_only=True)
class TiledManyRowsConfig(TiledConfig):
    """`block_n` is the height of one warp group's tile."""

    groups: int
    spread: bool  # each segment is a piece of work of its own, whose sums `fold_kernel` adds
    gathers: bool  # x's rows come one by one, and not by the copy engine


class Ring(NamedTuple):
    weights: Any
    inputs: Any
    filled: Any
    emptied: Any


class Work(NamedTuple):
    tile: Any  # of the first warp group
    job: Any  # a tile of tokens, or a row of the routing's table
    segment: Any
    expert: Any
    first_run: Any
    runs: Any  # 0 for an empty job


@gluon.jit
def _count_work(jobs: gl.tensor, c: gl.constexpr) -> gl.tensor:
    return jobs * (triton.cdiv(c.n, c.groups * GROUP_ROWS) * (c.segments if c.spread else 1))


@gluon.jit
def _find_work(index: gl.tensor, jobs: gl.tensor, routes: tl.tuple, c: gl.constexpr) -> tl.tuple:
    tiles: gl.constexpr = triton.cdiv(c.n, c.groups * GROUP_ROWS)
    segment, first_run, runs = index * 0, index * 0, index * 0 + c.runs
    if c.spread:
        segment, index = index % c.segments, index // c.segments
        first_run = segment * c.steps
        runs = gl.maximum(gl.minimum(c.runs - first_run, c.steps), 0)
    first, within = index // (BAND * tiles) * BAND, index % (BAND * tiles)
    height = gl.minimum(jobs - first, BAND)
    job, expert = first + within % height, index * 0
    if c.routing is not None:
        expert = gl.load(routes.table + job * (HEADER + c.block_m))
        runs = gl.where(expert == NO_EXPERT, 0, runs)
    return Work(within // height * c.groups, job, segment, expert, first_run, runs)


@gluon.jit
def _find_tokens(
    work: tl.tuple, index: gl.tensor, rows: gl.tensor, routes: tl.tuple, c: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Returns a tile's rows of the output, and which of them are this tile's to store."""
    if c.routing is not None:
        entry = routes.table + work.job * (HEADER + c.block_m)
        live = index < gl.load(entry + 1)
        return gl.where(live, gl.load(entry + HEADER + index), 0), live
    elif c.gathers:
        return work.job * c.block_m + index, work.job * c.block_m + index < rows
    else:
        m = _first_row(work, rows, c) + index
        return m, m >= work.job * c.block_m


@gluon.jit
def _first_row(work: tl.tuple, rows: gl.tensor, c: gl.constexpr) -> gl.tensor:
    """The copy engine is slow to fill rows that do not exist, so the last two tiles overlap."""
    return gl.minimum(work.job * c.block_m, rows - c.block_m)


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, c: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == c.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _load(
    p: tl.tuple,
    s: tl.tuple,
    rows: gl.tensor,
    jobs: gl.tensor,
    routes: tl.tuple,
    ring: tl.tuple,
    weight_tiles: tl.tensor_descriptor,
    x_tiles: tl.tensor_descriptor,
    c: gl.constexpr,
) -> None:
    planes: gl.constexpr = c.loader.planes
    weight_bytes: gl.constexpr = c.groups * planes * GROUP_ROWS * PLANE_WORDS * 4
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    stage, phase = 0, 1
    for index in range(gl.program_id(0), _count_work(jobs, c), gl.num_programs(0)):
        work = _find_work(index, jobs, routes, c)
        if c.gathers:
            m, live = _find_tokens(
                work, gl.arange(0, c.block_m, gl.SliceLayout(1, layout))[:, None], rows, routes, c
            )
            if c.routing is not None and c.activation is not None:
                m //= c.routing.slots
            k = gl.arange(0, RUN, gl.SliceLayout(0, layout))[None, :]
            inputs = input_rows(p, s, m) + k
        for run in range(work.first_run, work.first_run + work.runs):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.emptied.index(stage), phase)
            mbarrier.expect(filled, weight_bytes + (0 if c.gathers else 2 * c.block_m * RUN))
            for group in gl.static_range(gl.constexpr(c.groups)):
                for plane in gl.static_range(planes):
                    at = [
                        work.expert,
                        (work.tile + group) * 4,
                        0,
                        (run * planes + plane) * (UNIT * PLANE_WORDS),
                    ]
                    copy_tile(
                        weight_tiles,
                        at,
                        filled,
                        ring.weights.index((stage * c.groups + group) * planes + plane),
                    )
            if c.gathers:
                wanted = live if c.k % RUN == 0 else live & (k + run * RUN < c.k)
                copy_async(ring.inputs.index(stage), inputs + run * RUN, wanted)
                async_copy.mbarrier_arrive(filled, increment_count=False)
            else:
                copy_tile(x_tiles, [_first_row(work, rows, c), run * RUN], filled, ring.inputs.index(stage))
            stage, phase = _advance(stage, phase, c)
    if c.gathers:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _finish(
    p: tl.tuple,
    s: tl.tuple,
    acc: gl.tensor,
    tile: gl.tensor,
    work: tl.tuple,
    rows: gl.tensor,
    routes: tl.tuple,
    sums: gl.tensor,
    c: gl.constexpr,
) -> None:
    width: gl.constexpr = GROUP_ROWS * (c.n if c.spread else c.columns) // c.n
    output: gl.constexpr = gl.BlockedLayout([8, 1], [width // 8, 256 // width], [1, 4], [0, 1])
    index = gl.arange(0, width, gl.SliceLayout(1, output))[:, None]
    m, live = _find_tokens(work, gl.arange(0, c.block_m, gl.SliceLayout(0, output))[None, :], rows, routes, c)
    if c.spread:
        n, column = weight_row(tile, index, c)
        at = sums + (work.segment * rows + m).to(gl.int64) * c.n + n
        gl.store(at, gl.convert_layout(acc, output), live & (column < c.columns))
    else:
        parts = split_gates(acc, c)
        layout: gl.constexpr = parts[0].type.layout
        column = tile * width + gl.arange(0, width, gl.SliceLayout(1, layout))[:, None]
        pairs, exist = _find_tokens(
            work, gl.arange(0, c.block_m, gl.SliceLayout(0, layout))[None, :], rows, routes, c
        )
        weighs: gl.constexpr = c.routing is not None and routes.weights is not None
        share = (
            pair_weight(
                routes, pairs // c.routing.slots, pairs % c.routing.slots, exist, gl.constexpr(c.routing)
            )
            if weighs
            else None
        )
        y = activated(
            p, parts, load_sum_terms(p, s, routes, work.expert, column, pairs, exist, c), share, column, c
        )
        if p.residual is None and p.out.dtype.element_ty.primitive_bitwidth == 16:
            # Nothing but the rounding is left, and it halves what goes through shared memory.
            y = y.to(p.out.dtype.element_ty)
        terms = load_output_terms(p, s, tile * width + index, m, live, c)
        store(p, s, gl.convert_layout(y, output), terms, tile * width + index, m, live, c)


@gluon.jit
def _multiply(
    p: tl.tuple,
    s: tl.tuple,
    rows: gl.tensor,
    jobs: gl.tensor,
    routes: tl.tuple,
    ring: tl.tuple,
    sums: gl.tensor,
    group: gl.constexpr,
    c: gl.constexpr,
) -> None:
    dtype: gl.constexpr = p.x.dtype.element_ty
    folds: gl.constexpr = c.segments > 1 and not c.spread
    summed: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, c.block_m, 16])
    stored: gl.constexpr = plane_layout(0, GROUP_ROWS, 4)
    word = gl.arange(0, PLANE_WORDS, gl.SliceLayout(0, stored))[None, :]
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    stage, phase = 0, 0
    for index in range(gl.program_id(0), _count_work(jobs, c), gl.num_programs(0)):
        work = _find_work(index, jobs, routes, c)
        if work.expert != NO_EXPERT:
            tile, end = work.tile + group, work.first_run + work.runs
            asked_unit, asked_row = find_rows(tile, thread // 2, work.expert, c)
            prefetch_side(p, asked_unit, asked_row, thread % 2 == 0, c)
            if c.loader.has_table:
                c.loader.prefetch_table(p, asked_unit, asked_row, thread % 2 == 0, c)
            unit, row = find_rows(
                tile, gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, stored))[:, None], work.expert, c
            )
            side = load_side(p, unit, row, work.first_run, c)
            listed = load_table_plane(p, side, work.first_run, word, c)
            next_side = load_side(p, unit, row, work.first_run + 1, c)
            acc = gl.full([GROUP_ROWS, c.block_m], 0.0, gl.float32, summed)
            total = acc
            for start in range(work.first_run, end, c.steps):
                for run in range(start, gl.minimum(start + c.steps, end)):
                    mbarrier.wait(ring.filled.index(stage), phase)
                    if c.gathers:
                        fence_async_shared()
                    planes: tl.tuple = ()
                    for plane in gl.static_range(gl.constexpr(c.loader.planes)):
                        words = ring.weights.index((stage * c.groups + group) * c.loader.planes + plane)
                        planes += (words.reshape([GROUP_ROWS, PLANE_WORDS]).load(stored),)
                    values = as_operand(
                        c.loader.decode(planes + listed, side, word, dtype, c),
                        dtype,
                        gl.DotOperandLayout(0, summed, 2),
                    )
                    x = ring.inputs.index(stage).permute([1, 0])
                    running = warpgroup_mma(values, x, acc, use_acc=run > start, is_async=True)
                    side, next_side = next_side, load_side(p, unit, row, run + 2, c)
                    listed = load_table_plane(p, side, run + 1, word, c)
                    acc, _ = warpgroup_mma_wait(0, [running, values])
                    mbarrier.arrive(ring.emptied.index(stage))
                    stage, phase = _advance(stage, phase, c)
                if folds:
                    total += acc
            _finish(p, s, total if folds else acc, tile, work, rows, routes, sums, c)


@gluon.jit(do_not_specialize=["rows", "jobs"])
def tiled_many_rows_kernel(
    p: LinearArgs,
    s: tl.tuple,
    rows: tl.int32,
    jobs: tl.int32,
    c: gl.constexpr,
    weight_tiles: tl.tensor_descriptor,
    x_tiles: tl.tensor_descriptor,
    sums: tl.tensor | None,
    routes: tl.tuple,
) -> None:
    """`jobs` counts the tiles of tokens, or with `routes` the rows of their table."""
    ring = Ring(
        gl.allocate_shared_memory(
            gl.int32, [c.stages * c.groups * c.loader.planes, 1, 4, 2, 128], WEIGHT_LAYOUT
        ),
        gl.allocate_shared_memory(p.x.dtype.element_ty, [c.stages, c.block_m, RUN], INPUT_LAYOUT),
        gl.allocate_shared_memory(gl.int64, [c.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [c.stages, 1], mbarrier.MBarrierLayout()),
    )
    loaders: gl.constexpr = 4 if c.gathers else 1
    for stage in gl.static_range(gl.constexpr(c.stages)):
        mbarrier.init(ring.filled.index(stage), 1 + (32 * loaders if c.gathers else 0))
        mbarrier.init(ring.emptied.index(stage), c.groups)
    pdl.wait(c)
    pdl.release(c)
    loader_registers: gl.constexpr = 88 if c.gathers else 40
    if c.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (p, s, rows, jobs, routes, ring, sums, gl.constexpr(0), c)),
                (_load, (p, s, rows, jobs, routes, ring, weight_tiles, x_tiles, c)),
            ],
            [loaders],
            [loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (p, s, rows, jobs, routes, ring, sums, gl.constexpr(0), c)),
                (_multiply, (p, s, rows, jobs, routes, ring, sums, gl.constexpr(1), c)),
                (_load, (p, s, rows, jobs, routes, ring, weight_tiles, x_tiles, c)),
            ],
            [4, loaders],
            [208 if c.gathers else 232, loader_registers],
        )
