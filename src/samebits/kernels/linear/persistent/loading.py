"""The warps that keep the persistent kernel's ring full."""

import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.gluon import async_copy, copy_async, copy_tile, gl, gluon, mbarrier
from samebits.kernels.linear.epilogue import weight_row
from samebits.kernels.linear.fragments import PLANE_WORDS, UNIT, input_rows
from samebits.kernels.linear.persistent.work import (
    GROUP_ROWS,
    advance,
    count_work,
    find_tokens,
    find_work,
    first_row,
)
from samebits.kernels.linear.prefetch import prefetch_runs


@gluon.jit
def prefetch_start(p: tl.tuple, s: tl.tuple, work: tl.tuple, runs: gl.tensor, c: gl.constexpr) -> None:
    """Ask L2 for the first `runs` of a piece of work."""
    for group in gl.static_range(gl.constexpr(c.groups)):
        if c.loader.tiled:
            prefetch_runs(p, work.tile + group, work.expert, runs, c, work.segment)
        else:
            thread = gl.arange(0, 2 * GROUP_ROWS, gl.BlockedLayout([1], [32], [4], [0]))
            n, _ = weight_row(work.tile + group, thread // 2, c)
            first = work.first_run * c.run
            count = gl.where((n < c.n) & (thread % 2 == 0), gl.minimum(runs * c.run, c.k - first), 0)
            pdl.prefetch(p.weight + n.to(gl.int64) * s.weight[0] + first, count, c)


@gluon.jit
def _weight_coordinates(
    work: tl.tuple, tile: gl.tensor, run: gl.tensor, plane: gl.constexpr, c: gl.constexpr
) -> tl.tuple:
    if c.loader.tiled:
        return [work.expert, tile * 4, 0, (run * c.loader.planes + plane) * (UNIT * PLANE_WORDS)]
    elif c.activation is not None:
        return [tile * 4, 0, 0, run * c.run]
    else:
        return [tile * GROUP_ROWS, run * c.run]


@gluon.jit
def load(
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
    x_bits: gl.constexpr = 0 if c.gathers else c.block_m * p.x.dtype.element_ty.primitive_bitwidth
    copied_bytes: gl.constexpr = (c.block_rows * c.loader.bits + x_bits) * c.run // 8
    vector: gl.constexpr = 128 // p.x.dtype.element_ty.primitive_bitwidth
    across: gl.constexpr = c.run // vector
    layout: gl.constexpr = gl.BlockedLayout([1, vector], [32 // across, across], [gl.num_warps(), 1], [1, 0])
    stage, phase = 0, 1
    for index in range(gl.program_id(0), count_work(jobs, c), gl.num_programs(0)):
        work = find_work(index, jobs, routes, c)
        if c.gathers:
            m, live = find_tokens(
                work, gl.arange(0, c.block_m, gl.SliceLayout(1, layout))[:, None], rows, routes, c
            )
            if c.routing is not None and c.activation is not None:
                m //= c.routing.slots
            k = gl.arange(0, c.run, gl.SliceLayout(0, layout))[None, :]
            inputs = input_rows(p, s, m) + k
        for run in range(work.first_run, work.first_run + work.runs):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.emptied.index(stage), phase)
            mbarrier.expect(filled, copied_bytes)
            for group in gl.static_range(gl.constexpr(c.groups)):
                for plane in gl.static_range(gl.constexpr(c.weight_tiles)):
                    at = _weight_coordinates(work, work.tile + group, run, plane, c)
                    into = ring.weights.index((stage * c.groups + group) * c.weight_tiles + plane)
                    copy_tile(weight_tiles, at, filled, into)
            if c.gathers:
                wanted = live if c.k % c.run == 0 else live & (k + run * c.run < c.k)
                copy_async(ring.inputs.index(stage), inputs + run * c.run, wanted)
                async_copy.mbarrier_arrive(filled, increment_count=False)
            else:
                copy_tile(x_tiles, [first_row(work, rows, c), run * c.run], filled, ring.inputs.index(stage))
            stage, phase = advance(stage, phase, c)
    if c.gathers:
        async_copy.commit_group()
        async_copy.wait_group(0)
