"""`linear`, or a projection of `experts`, on many rows of x.

The sums are those of `product.py`. A block stays for many tiles, and its loading warps keep a ring in shared
memory full. Each of its other warp groups multiplies 64 weight rows by all the tile's tokens.
"""

import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.experts.jobs import NO_EXPERT, pair_weight
from samebits.kernels.gluon import gl, gluon, mbarrier
from samebits.kernels.linear.config import LinearArgs
from samebits.kernels.linear.epilogue import load_output_terms, store, weight_row
from samebits.kernels.linear.fragments import find_rows, split_gates
from samebits.kernels.linear.persistent.loading import load, prefetch_start
from samebits.kernels.linear.persistent.sums import (
    await_turn,
    own_rows,
    pass_turn,
    sum_fp8,
    sum_plain,
    sum_tiled,
)
from samebits.kernels.linear.persistent.work import BAND, GROUP_ROWS, Ring, count_work, find_tokens, find_work
from samebits.kernels.linear.side import load_side, prefetch_side
from samebits.kernels.linear.tiled_epilogue import activated, load_sum_terms
from samebits.kernels.norm import given_scale


@gluon.constexpr_function
def input_layout(bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, bits, 2)


@gluon.constexpr_function
def _worker_registers(groups: int, gathers: bool) -> list[int]:
    """For each group but the first, and for the loading warps. All must fit in what the block starts with."""
    loading, each = 88 if gathers else 24, 512 // (groups + 1) // 8 * 8
    return [min((each * (groups + 1) - loading) // groups // 8 * 8, 240)] * (groups - 1) + [loading]


@gluon.constexpr_function
def _worker_warps(groups: int, loaders: int) -> list[int]:
    return [4] * (groups - 1) + [loaders]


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
    token = gl.arange(0, c.block_m, gl.SliceLayout(0, output))[None, :]
    m, live = find_tokens(work, token, rows, routes, c)
    if c.spread:
        n, column = weight_row(tile, index, c)
        at = sums + (work.segment * rows + m).to(gl.int64) * c.n + n
        gl.store(at, gl.convert_layout(acc, output), live & (column < c.columns))
    else:
        parts = split_gates(acc, c)
        layout: gl.constexpr = parts[0].type.layout
        column = tile * width + gl.arange(0, width, gl.SliceLayout(1, layout))[:, None]
        own = gl.arange(0, c.block_m, gl.SliceLayout(0, layout))[None, :]
        tokens, exist = find_tokens(work, own, rows, routes, c)
        if c.routing is not None and routes.weights is not None:
            slots: gl.constexpr = c.routing.slots
            share = pair_weight(routes, tokens // slots, tokens % slots, exist, gl.constexpr(c.routing))
        else:
            share = given_scale(p, s, tokens, exist) if c.x_scaling == "row" else None
        sum_terms = load_sum_terms(p, s, routes, work.expert, column, tokens, exist, c)
        y = activated(p, parts, sum_terms, share, column, c)
        if p.residual is None and p.out.dtype.element_ty.primitive_bitwidth == 16:
            # Nothing but the rounding is left, and it halves what goes through shared memory.
            y = y.to(p.out.dtype.element_ty)
        terms = load_output_terms(p, s, tile * width + index, m, live, c)
        store(p, s, gl.convert_layout(y, output), terms, tile * width + index, m, live, c)


@gluon.jit
def _prefetch_terms(
    p: tl.tuple,
    s: tl.tuple,
    tile: gl.tensor,
    work: tl.tuple,
    rows: gl.tensor,
    routes: tl.tuple,
    c: gl.constexpr,
) -> None:
    """Ask L2 for what the group will load itself: the residual, and a tiled weight's side words."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    if p.residual is not None and not c.spread:
        m, live = find_tokens(work, gl.arange(0, c.block_m, layout), rows, routes, c)
        column = tile * (GROUP_ROWS * c.columns // c.n)
        at = p.residual + m.to(gl.int64) * s.residual[0] + column.to(gl.int64) * s.residual[1]
        pdl.prefetch_line(at, live & (column < c.columns))
    if c.loader.tiled and c.loader.entries > 1 and (c.routing is not None or work.job % BAND == 0):
        thread = gl.arange(0, 2 * GROUP_ROWS, layout)
        unit, row = find_rows(tile, thread // 2, work.expert, c)
        prefetch_side(p, unit, row, thread % 2 == 0, c)


@gluon.jit
def _load_first_side(
    p: tl.tuple, index: gl.tensor, jobs: gl.tensor, routes: tl.tuple, group: gl.constexpr, c: gl.constexpr
) -> tl.tuple:
    """The side words that a piece of work starts with. They arrive while the piece before it is finished."""
    if c.loader.tiled:
        work = find_work(index, jobs, routes, c)
        unit, row = own_rows(work, group, c)
        return load_side(p, unit, row, work.first_run, c)
    else:
        return ()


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
    if group == c.groups - 1:
        pass_turn(group, c)
    stage, phase = 0, 0
    count = count_work(jobs, c)
    side = _load_first_side(p, gl.program_id(0), jobs, routes, group, c)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        # Triton 3.6 would drop the updates of a carried `work.runs`, which only bounds the loops within.
        work, later = find_work(index, jobs, routes, c), gl.minimum(index + gl.num_programs(0), count - 1)
        if c.routing is None or work.expert != NO_EXPERT:
            _prefetch_terms(p, s, work.tile + group, work, rows, routes, c)
            if c.loader.tiled:
                acc, stage, phase = sum_tiled(p, work, side, ring, stage, phase, group, c)
            elif c.x_scaling is None:
                acc, stage, phase = sum_plain(work, ring, stage, phase, group, c)
            else:
                acc, stage, phase = sum_fp8(work, ring, stage, phase, group, c)
            side = _load_first_side(p, later, jobs, routes, group, c)
            _finish(p, s, acc, work.tile + group, work, rows, routes, sums, c)
        else:
            side = _load_first_side(p, later, jobs, routes, group, c)
    if group == 0:
        await_turn(group, c)


@gluon.jit(do_not_specialize=["rows", "jobs", "prefetch"])
def persistent_kernel(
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
    dtype: gl.constexpr = p.x.dtype.element_ty
    tiles: gl.constexpr = [c.stages * c.groups * c.weight_tiles] + weight_tiles.block_type.shape
    ring = Ring(
        gl.allocate_shared_memory(weight_tiles.dtype, tiles, weight_tiles.layout),
        gl.allocate_shared_memory(
            dtype, [c.stages, c.block_m, c.run], input_layout(dtype.primitive_bitwidth)
        ),
        gl.allocate_shared_memory(gl.int64, [c.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [c.stages, 1], mbarrier.MBarrierLayout()),
    )
    loaders: gl.constexpr = 4 if c.gathers else 1
    for stage in gl.static_range(gl.constexpr(c.stages)):
        mbarrier.init(ring.filled.index(stage), 1 + (32 * loaders if c.gathers else 0))
        mbarrier.init(ring.emptied.index(stage), c.groups)
    if c.routing is None:
        work = find_work(gl.program_id(0), jobs, routes, c)
        prefetch_start(p, s, work, gl.where(work.job == 0, prefetch, 0), c)
    pdl.wait(c)
    pdl.release(c)
    gl.warp_specialize(
        [
            (_multiply, (p, s, rows, jobs, routes, ring, sums, group, c))
            if group < c.groups
            else (load, (p, s, rows, jobs, routes, ring, weight_tiles, x_tiles, c))
            for group in (0, 1, 2, 3)[: c.groups + 1]
        ],
        _worker_warps(c.groups, loaders),
        _worker_registers(c.groups, c.gathers),
    )
