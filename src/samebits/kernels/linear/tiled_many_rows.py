"""`linear`, or a projection of `experts`, on tiled weights and many rows of x. It needs Hopper.

The sums are those of `product.py`. A block stays for many tiles, and its loading warps keep a ring in shared
memory full. Each of its one or two other warp groups decodes 64 weight rows into the register operand of
`wgmma`, so one group decodes while the other's instructions run.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pairs, pdl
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
    piece_of,
    plane_layout,
    split_gates,
)
from samebits.kernels.linear.prefetch import prefetch_runs
from samebits.kernels.linear.side import load_side, load_table_plane, prefetch_side
from samebits.kernels.linear.tiled_epilogue import activated, load_sum_terms
from samebits.kernels.linear.tiled_few_rows import TiledConfig

GROUP_ROWS = tl.constexpr(64)
# Token tiles that sweep the weight together, so that it comes from L2 for all but the first.
BAND = tl.constexpr(16)
# TMA sees the weights as [experts, pairs of units, 2, words]. If gated, a pair is a gate and an up unit.
WEIGHT_BLOCK = (1, GROUP_ROWS.value // UNIT.value // 2, 2, UNIT.value * PLANE_WORDS.value)
WEIGHT_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(0, 32, 4))
INPUT_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))


@dataclass(frozen=True, kw_only=True)
class TiledManyRowsConfig(TiledConfig):
    """`block_n` is the height of one warp group's tile."""

    groups: int
    spread: bool  # each segment is a piece of work of its own, whose sums `fold_kernel` adds
    pieces: int  # of a run, which are decoded and multiplied in turn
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
        tokens, exist = _find_tokens(
            work, gl.arange(0, c.block_m, gl.SliceLayout(0, layout))[None, :], rows, routes, c
        )
        weighs: gl.constexpr = c.routing is not None and routes.weights is not None
        share = (
            pair_weight(
                routes, tokens // c.routing.slots, tokens % c.routing.slots, exist, gl.constexpr(c.routing)
            )
            if weighs
            else None
        )
        y = activated(
            p, parts, load_sum_terms(p, s, routes, work.expert, column, tokens, exist, c), share, column, c
        )
        if p.residual is None and p.out.dtype.element_ty.primitive_bitwidth == 16:
            # Nothing but the rounding is left, and it halves what goes through shared memory.
            y = y.to(p.out.dtype.element_ty)
        terms = load_output_terms(p, s, tile * width + index, m, live, c)
        store(p, s, gl.convert_layout(y, output), terms, tile * width + index, m, live, c)


@gluon.jit
def _multiply_run(
    planes: tl.tuple,
    side: tl.tuple,
    word: gl.tensor,
    x: gl.shared_memory_descriptor,
    acc: gl.tensor,
    use_acc: gl.tensor,
    filled: gl.shared_memory_descriptor,
    phase: gl.tensor,
    c: gl.constexpr,
) -> gl.tensor:
    """Each piece of the run is decoded while those before it are multiplied."""
    dtype: gl.constexpr = x.dtype
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    width: gl.constexpr = RUN // c.pieces
    for piece in gl.static_range(gl.constexpr(c.pieces)):
        if piece:
            # This wait ends at once. Its loop keeps ptxas from moving all the decoding ahead of the products.
            mbarrier.wait(filled, phase)
        # The whole run is decoded from a copy, and the compiler drops what this piece does not use.
        whole = c.loader.decode([pairs.copy(plane) for plane in planes], side, word, dtype, c)
        values = as_operand(
            [piece_of(plane, piece, gl.constexpr(c.pieces)) for plane in whole], dtype, layout
        )
        columns = x.slice(piece * width, width, 1).permute([1, 0])
        acc = warpgroup_mma(values, columns, acc, use_acc=use_acc if piece == 0 else True, is_async=True)
    return warpgroup_mma_wait(0, [acc])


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
                    next_listed = load_table_plane(p, next_side, run + 1, word, c)
                    later_side = load_side(p, unit, row, run + 2, c)
                    mbarrier.wait(ring.filled.index(stage), phase)
                    if c.gathers:
                        fence_async_shared()
                    planes: tl.tuple = ()
                    for plane in gl.static_range(gl.constexpr(c.loader.planes)):
                        words = ring.weights.index((stage * c.groups + group) * c.loader.planes + plane)
                        planes += (words.reshape([GROUP_ROWS, PLANE_WORDS]).load(stored),)
                    acc = _multiply_run(
                        planes + listed,
                        side,
                        word,
                        ring.inputs.index(stage),
                        acc,
                        run > start,
                        ring.filled.index(stage),
                        phase,
                        c,
                    )
                    mbarrier.arrive(ring.emptied.index(stage))
                    side, next_side, listed = next_side, later_side, next_listed
                    stage, phase = _advance(stage, phase, c)
                if folds:
                    total += acc
            _finish(p, s, total if folds else acc, tile, work, rows, routes, sums, c)


@gluon.jit(do_not_specialize=["rows", "jobs", "prefetch"])
def tiled_many_rows_kernel(
    p: LinearArgs,
    s: tl.tuple,
    rows: tl.int32,
    jobs: tl.int32,
    prefetch: tl.int32,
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
    if c.routing is None:
        work = _find_work(gl.program_id(0), jobs, routes, c)
        for group in gl.static_range(gl.constexpr(c.groups)):
            prefetch_runs(
                p, work.tile + group, work.expert, gl.where(work.job == 0, prefetch, 0), c, work.segment
            )
    pdl.wait(c)
    pdl.release(c)
    loader_registers: gl.constexpr = 88 if c.gathers else 24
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
            [208 if c.gathers else 240, loader_registers],
        )
