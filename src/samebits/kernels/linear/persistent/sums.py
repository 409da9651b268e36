"""A warp group's sums for one piece of work, in the order of `product.py`. Each kind of weight has a loop."""

import triton
import triton.language as tl

from samebits.kernels.gluon import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from samebits.kernels.linear.fragments import PLANE_WORDS, as_operand, find_rows, plane_layout
from samebits.kernels.linear.persistent.work import GROUP_ROWS, advance
from samebits.kernels.linear.side import load_side, load_table_plane

# Triton gives each of its partitions one of the hardware's 16 barriers, from the lowest up.
FIRST_BARRIER = 8


@triton.constexpr_function
def _barrier_code(action: str, group: int) -> str:
    return f"bar.{action} {FIRST_BARRIER + group}, 256; mov.b32 $0, 0;"


@gluon.jit
def await_turn(group: gl.constexpr, c: gl.constexpr) -> None:
    """Groups that shared the tensor cores evenly would finish together, and then all leave them idle."""
    if c.turns:
        gl.inline_asm_elementwise(_barrier_code("sync", group), "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(group: gl.constexpr, c: gl.constexpr) -> None:
    if c.turns:
        gl.inline_asm_elementwise(
            _barrier_code("arrive", (group + 1) % c.groups), "=r", [], gl.int32, False, 1
        )


@gluon.jit
def _zeros(tokens: gl.constexpr, columns: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, columns])
    return gl.full([GROUP_ROWS, tokens], 0.0, gl.float32, layout)


@gluon.jit
def _await_stage(
    ring: tl.tuple, stage: gl.tensor, phase: gl.tensor, c: gl.constexpr, wanted: gl.tensor = True
) -> None:
    mbarrier.wait(ring.filled.index(stage), phase, wanted)
    if c.gathers:
        fence_async_shared()


@gluon.jit
def _release_previous(ring: tl.tuple, stage: gl.tensor, c: gl.constexpr, wanted: gl.tensor = True) -> None:
    mbarrier.arrive(ring.emptied.index(gl.where(stage == 0, c.stages, stage) - 1), pred=wanted)


@gluon.jit
def _weight_tile(
    ring: tl.tuple, stage: gl.tensor, group: gl.constexpr, c: gl.constexpr
) -> gl.shared_memory_descriptor:
    tile = ring.weights.index(stage * c.groups + group)
    return tile if c.activation is None else tile.reshape([GROUP_ROWS, c.run])


@gluon.jit
def sum_plain(
    work: tl.tuple, ring: tl.tuple, stage: gl.tensor, phase: gl.tensor, group: gl.constexpr, c: gl.constexpr
) -> tl.tuple:
    """Returns the sums, and the next stage and phase.

    A run's instructions are issued while those of the run before still go on.
    """
    acc, end = _zeros(c.block_m, 16), work.first_run + work.runs
    total = acc
    for start in range(work.first_run, end, c.steps):
        running = warpgroup_mma_init(acc)
        for run in range(start, gl.minimum(start + c.steps, end)):
            _await_stage(ring, stage, phase, c)
            x = ring.inputs.index(stage).permute([1, 0])
            running = warpgroup_mma(
                _weight_tile(ring, stage, group, c), x, running, use_acc=run > start, is_async=True
            )
            running = warpgroup_mma_init(warpgroup_mma_wait(1, [running]))
            _release_previous(ring, stage, c, run > start)
            stage, phase = advance(stage, phase, c)
        acc = warpgroup_mma_wait(0, [running])
        _release_previous(ring, stage, c)
        if c.folds:
            total += acc
    return total if c.folds else acc, stage, phase


@gluon.jit
def sum_fp8(
    work: tl.tuple, ring: tl.tuple, stage: gl.tensor, phase: gl.tensor, group: gl.constexpr, c: gl.constexpr
) -> tl.tuple:
    """As `sum_plain`. One group adds a run's sums in float32 while another's instructions go on."""
    zeros, end = _zeros(c.block_m, 32), work.first_run + work.runs
    total = zeros
    for start in range(work.first_run, end, c.steps):
        acc = zeros
        for _ in range(start, gl.minimum(start + c.steps, end)):
            _await_stage(ring, stage, phase, c)
            weights, x = _weight_tile(ring, stage, group, c), ring.inputs.index(stage).permute([1, 0])
            await_turn(group, c)
            running = warpgroup_mma(weights, x, zeros, use_acc=False, is_async=True)
            pass_turn(group, c)
            found = warpgroup_mma_wait(0, [running])
            mbarrier.arrive(ring.emptied.index(stage))
            acc += found
            stage, phase = advance(stage, phase, c)
        total = total + acc if c.folds else acc
    return total, stage, phase


@gluon.jit
def own_rows(work: tl.tuple, group: gl.constexpr, c: gl.constexpr) -> tl.tuple:
    index = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, plane_layout(0, GROUP_ROWS, 4)))[:, None]
    return find_rows(work.tile + group, index, gl.maximum(work.expert, 0), c)


@gluon.jit
def _read_planes(ring: tl.tuple, stage: gl.tensor, group: gl.constexpr, c: gl.constexpr) -> tl.tuple:
    planes: tl.tuple = ()
    for plane in gl.static_range(gl.constexpr(c.loader.planes)):
        words = ring.weights.index((stage * c.groups + group) * c.loader.planes + plane)
        planes += (words.reshape([GROUP_ROWS, PLANE_WORDS]).load(plane_layout(0, GROUP_ROWS, 4)),)
    return planes


@gluon.jit
def sum_tiled(
    p: tl.tuple,
    work: tl.tuple,
    side: tl.tuple,
    ring: tl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    group: gl.constexpr,
    c: gl.constexpr,
) -> tl.tuple:
    """As `sum_plain`. One group decodes a run into registers while another's instructions go on."""
    dtype: gl.constexpr = p.x.dtype.element_ty
    word = gl.arange(0, PLANE_WORDS, gl.SliceLayout(0, plane_layout(0, GROUP_ROWS, 4)))[None, :]
    unit, row = own_rows(work, group, c)
    if c.loader.has_table:
        c.loader.prefetch_table(p, side, word)
    listed = load_table_plane(p, side, work.first_run, word, c)
    next_side = load_side(p, unit, row, work.first_run + 1, c)
    acc, end = _zeros(c.block_m, 16), work.first_run + work.runs
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    total = acc
    if c.ahead:
        _await_stage(ring, stage, phase, c, work.runs > 0)
        planes = _read_planes(ring, stage, group, c)
    for start in range(work.first_run, end, c.steps):
        for run in range(start, gl.minimum(start + c.steps, end)):
            next_listed = load_table_plane(p, next_side, run + 1, word, c)
            later_side = load_side(p, unit, row, run + 2, c)
            if not c.ahead:
                _await_stage(ring, stage, phase, c)
                planes = _read_planes(ring, stage, group, c)
            values = as_operand(c.loader.decode(planes + listed, side, word, dtype, c), dtype, layout)
            x = ring.inputs.index(stage).permute([1, 0])
            await_turn(group, c)
            running = warpgroup_mma(values, x, acc, use_acc=run > start, is_async=True)
            pass_turn(group, c)
            stage, phase = advance(stage, phase, c)
            if c.ahead:
                _await_stage(ring, stage, phase, c, run + 1 < end)
                planes = _read_planes(ring, stage, group, c)
            acc = warpgroup_mma_wait(0, [running])
            _release_previous(ring, stage, c)
            side, next_side, listed = next_side, later_side, next_listed
        if c.folds:
            total += acc
    return total if c.folds else acc, stage, phase
