"""The specialised kernel's constants, and its ring of key tiles in shared memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.attention.key_lanes import TILE
from samebits.kernels.attention.plan import AttentionConfig
from samebits.kernels.gluon import block_barrier, gl, gluon, mbarrier

# The rows of one warp group's dots.
GROUP_ROWS = tl.constexpr(64)
# Up to this many columns, a warp group has the registers for a lane's accumulator and for the total.
NARROW = 128
# Triton gives each of its partitions one of the hardware's 16 barriers, from the lowest up.
FIRST_BARRIER = tl.constexpr(8)


@dataclass(frozen=True)
class SpecializedConfig(AttentionConfig):
    stages: int
    lag: int  # the tiles that are on their way at once

    @property
    def halves(self) -> bool:
        """Whether one warp group makes the weights, and two others each take half of the values."""
        return max(self.d, self.dv) > NARROW

    @property
    def groups(self) -> int:
        """The warp groups that read the values."""
        return 2 if self.halves else self.block_m // GROUP_ROWS.value

    @property
    def values(self) -> tuple[tuple[int, int], ...]:
        """The first column and the padded width of each piece that a value is loaded in."""
        width = triton.next_power_of_2(self.dv)
        return ((0, width // 2), (width // 2, width // 2)) if self.halves else ((0, width),)

    @property
    def keys(self) -> tuple[tuple[int, int], ...]:
        """The same for a key. MLA's is its value, and then the rest."""
        if self.reads_once:
            return (*self.values, (self.dv, self.d - self.dv))
        return ((0, triton.next_power_of_2(self.d)),)


class Ring(NamedTuple):
    """Each field has a buffer for every stage. A walk's step uses stage `step % stages`."""

    k: Any  # a tuple of parts, in the order of their dots
    v: Any  # a tuple of pieces
    scales: Any  # the keys' and then the values', where they are for each token
    filled: Any  # a barrier


@gluon.constexpr_function
def dot_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How a warp group holds a dot's result. ptxas refuses a wider instruction in a block of 16 warps."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(columns, 128), 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """How it holds the left side of a dot whose result has so many `columns`."""
    return gl.DotOperandLayout(0, dot_layout(columns), 2)


@gluon.constexpr_function
def copy_layout(columns: int, bits: int) -> gl.BlockedLayout:
    """A thread moves 16 bytes at a time, and a warp 128 bytes of each of its rows."""
    each = 128 // bits
    across = min(columns // each, 8)
    return gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def _tile_layout(columns: int, bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * bits // 8, 128), bits, 2)


@gluon.jit
def allocate_tiles(
    dtype: gl.constexpr, count: gl.constexpr, columns: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        dtype, [count, TILE, columns], _tile_layout(columns, dtype.primitive_bitwidth)
    )


@gluon.jit
def allocate_vectors(count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for float32 vectors with a value for each key of a tile, or each row of a warp group."""
    return gl.allocate_shared_memory(gl.float32, [count, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def allocate_barriers(c: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [c.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(gl.constexpr(c.stages)):
        mbarrier.init(barriers.index(stage), 1)
    return barriers


@gluon.jit
def allocate_ring(p: tl.tuple, c: gl.constexpr) -> tl.tuple:
    dtype: gl.constexpr = gl.float16 if c.parts == 2 else p.k_cache.dtype.element_ty
    keys: tl.tuple = ()
    values: tl.tuple = ()
    for i in gl.static_range(len(c.keys) * c.parts):
        keys += (allocate_tiles(dtype, c.stages, c.keys[i // c.parts][1] // c.parts),)
    for i in gl.static_range(len(c.values)):
        values += (keys[i] if c.reads_once else allocate_tiles(dtype, c.stages, c.values[i][1]),)
    scales = allocate_vectors(2 * c.stages) if c.k_by_token or c.v_by_token else 0
    return Ring(keys, values, scales, allocate_barriers(c))


@gluon.jit
def stage_of(step: gl.tensor, c: gl.constexpr) -> gl.tensor:
    return (gl.cast(step, gl.uint32) % c.stages).to(gl.int32)


@gluon.jit
def announce(barriers: gl.shared_memory_descriptor, step: gl.tensor, c: gl.constexpr) -> None:
    """Say that this warp group has written its share of a step's stage."""
    block_barrier()
    mbarrier.arrive(barriers.index(stage_of(step, c)))


@gluon.jit
def await_step(
    barriers: gl.shared_memory_descriptor, step: gl.tensor, c: gl.constexpr, wanted: gl.tensor = True
) -> None:
    phase = (gl.cast(step, gl.uint32) // c.stages & 1).to(gl.int32)
    mbarrier.wait(barriers.index(stage_of(step, c)), phase, wanted)


@gluon.constexpr_function
def _barrier_code(action: str, groups: int) -> str:
    return (
        f"{{ .reg .pred p; setp.ne.s32 p, $2, 0; @p bar.{action} $1, {128 * (groups + 1)}; mov.b32 $0, 0; }}"
    )


@gluon.jit
def _meet(action: gl.constexpr, step: gl.tensor, wanted: gl.tensor, c: gl.constexpr) -> None:
    """Each warp arrives at a named barrier by itself. At an mbarrier, Triton would gather them first."""
    arguments = [FIRST_BARRIER + stage_of(step, c), wanted.to(gl.int32)]
    gl.inline_asm_elementwise(_barrier_code(action, c.groups), "=r,r,r", arguments, gl.int32, False, 1)


@gluon.jit
def release(walk: tl.tuple, step: gl.tensor, c: gl.constexpr) -> None:
    """Let a later step's tile take the place of this one's."""
    _meet("arrive", step, step + c.stages < walk.steps, c)


@gluon.jit
def await_room(step: gl.tensor, c: gl.constexpr) -> None:
    _meet("sync", step, step >= c.stages, c)
