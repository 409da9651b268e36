"""How `attention` is cut up on a GPU.

The number of lanes affects the result's bits, so it follows from the cache's heads and type alone. The passes
affect only speed, and follow the batch.
"""

from typing import NamedTuple

import triton

from samebits.kernels.attention.key_lanes import TILE
from samebits.kernels.attention.merge import STATE_EXTRA
from samebits.ops.attention.cache import MAX_HEAD_SIZE
from samebits.ops.launch import Target, cdiv, next_power_of_2

MAX_SCRATCH_BYTES = 256 << 20
# Sharing keys between sequences or drafts saves so much that it may take more.
MAX_SHARING_BYTES = 1 << 30
# Up to this many rows, a tile's queries go on the narrow side of the dots.
FEW_ROWS = 16
# Blocks that take this many bytes a step for each SM reach the bandwidth with no splits.
SATURATING_BYTES = 30_000
# With many rows, a merge is worth its launch only for contexts longer than this.
SHORT_CONTEXT = 2048
# Lengths are unknown here, and one long sequence in one block would hold up a whole batch. That outweighs
# a merge from this many possible keys for each block that an SM has, until an SM has too many to notice.
RAGGED_KEYS, RAGGED_BLOCKS = 1100, 8
# From Triton 3.8 on, Hopper's dots read their keys straight from shared memory even for 8 queries.
NARROW_WGMMA = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)


class AttentionProblem(NamedTuple):
    tokens: int
    sequences: int
    longest: int  # the most tokens of one sequence
    capacity: int
    reach: int  # the most keys that one query sees
    groups: int  # with a shared prefix, or 0
    drafts: bool
    kv_heads: int
    group: int  # query heads for each KV head
    d: int
    dv: int
    itemsize: int  # of the cache
    copyable: bool  # the kernel has only to copy the keys, 16 bytes at a time: no beams, new tokens or RoPE

    @property
    def wide(self) -> bool:
        """Whether this is MLA's head, or one of 512 columns."""
        return self.d > MAX_HEAD_SIZE

    @property
    def reads_once(self) -> bool:
        """Whether this is MLA's head, which is read once as key and value."""
        return self.wide and self.d > self.dv

    @property
    def tile_bytes(self) -> int:
        return (
            TILE.value
            * self.itemsize
            * (self.d if self.reads_once else next_power_of_2(self.d) + next_power_of_2(self.dv))
        )

    def extent(self, scope: str) -> tuple[int, int, int]:
        """Return how many drafts, sequences or groups a pass has, and the most rows and keys of one."""
        if scope == "token":
            return self.tokens, self.group, self.reach
        keys = min(self.capacity, self.reach + self.longest + TILE.value)
        if scope == "sequence":
            return self.sequences, self.longest * self.group, keys
        return self.groups, cdiv(self.tokens, self.groups) * self.group, keys


class Pass(NamedTuple):
    scope: str
    block_m: int
    splits: int  # blocks that share out a tile's lanes; 0 for one that folds them and finishes
    warps: int
    stages: int
    prefetch: bool  # a block asks L2 for its first tile ahead of the wait
    keys_as_rows: bool
    registers: int | None = None
    one_lane: bool = False
    by_head: bool = False  # the blocks of one KV head run together
    lag: int = 0  # set only for the specialised kernel: see `specialized_rule`


def count_lanes(p: AttentionProblem) -> int:
    """Return enough lanes for one sequence to reach the bandwidth. An 8-bit cache needs two blocks an SM."""
    return 16 if p.wide else min(max(256 // p.itemsize // next_power_of_2(p.kv_heads), 8), 64)


def count_slots(p: AttentionProblem) -> int:
    """Return how many lanes a query's keys can reach, and so how many states it may store."""
    return max(min(count_lanes(p), cdiv(p.capacity, TILE.value)), 1)


def scratch_bytes(p: AttentionProblem) -> int:
    return 4 * p.tokens * p.kv_heads * p.group * count_slots(p) * (p.dv + STATE_EXTRA.value)


def count_blocks(p: AttentionProblem, owners: int, rows: int, height: int) -> int:
    """Return how many blocks have queries, before any splits."""
    packed = min(p.tokens * p.group // height + owners, p.tokens * cdiv(p.group, height))
    return p.kv_heads * min(owners * cdiv(rows, height), packed)


def _height(p: AttentionProblem, scope: str, rows: int, keys: int, target: Target) -> int:
    cramped, narrow = target.shared_bytes < 128 << 10, max(p.d, p.dv) <= 128
    if p.wide:
        # Any taller, and Hopper would use dots that ptxas 12.8 miscompiles where two read one tile.
        return 8 if cramped else 32 if p.tokens * p.group >= 1024 and target.shared_bytes > 200_000 else 16
    if scope == "group" and keys <= SHORT_CONTEXT and p.tokens * p.group * p.kv_heads <= 32 * target.sms:
        return FEW_ROWS
    if scope == "group" and rows >= 128 and keys > SHORT_CONTEXT and narrow and p.itemsize == 2:
        return 128
    if rows > FEW_ROWS:
        return 32 if cramped and not narrow else 64
    return max(next_power_of_2(rows), 8)


def _has_spare_stage(p: AttentionProblem, height: int, target: Target) -> bool:
    """Whether the pipeline has a stage more than it has buffers.

    A tile that goes through registers frees its buffer a stage sooner. One that does not takes a buffer more,
    which is no loss if it is so large that a block has the SM to itself anyway.
    """
    if height == 8 and p.itemsize == 2 and p.tile_bytes <= 32768:
        return not (NARROW_WGMMA and target.arch == 90)
    return height == 8 or p.wide or (p.itemsize == 1 and height < 64)


def _stages(p: AttentionProblem, height: int, target: Target) -> int:
    """Return the deepest pipeline that lets two blocks share an SM.

    If more blocks fitted, those that start early would crowd some SMs.
    """
    widened = p.itemsize == 1 and (height >= 64 or p.wide)
    spare = 4096 + 2 * height * next_power_of_2(p.d) + 2 * p.tile_bytes * widened
    fitting = (target.shared_bytes - spare) // p.tile_bytes
    buffers = min(max(3 * 32768 // p.tile_bytes, 2), 3 if height >= 64 else 5, max(fitting, height == 8))
    if p.wide and not p.reads_once and target.shared_bytes < p.tile_bytes * 3 // 2:
        # There is no room for a buffer beside the queries and the states.
        return 1
    return max(buffers + _has_spare_stage(p, height, target), 1)


def _crowded(p: AttentionProblem, step: Pass, blocks: int, last: bool, target: Target) -> Pass:
    """Return the pass with fewer stages, if more blocks on an SM would gain more than a deep pipeline."""
    most, registers = step.stages, None
    if step.block_m == 64:
        # States and widened keys pass through shared memory too.
        if blocks > target.sms and (step.splits or p.drafts or p.groups or p.itemsize == 1):
            most = 2
    elif step.keys_as_rows and not last and (step.scope == "token" or blocks > 2 * target.sms):
        # These have a tile or two each. With one stage, two dots could read one buffer: see `_height`.
        most, registers = 2, 128 if step.block_m == 8 and p.tile_bytes <= 32768 else None
    elif step.block_m == 8 and blocks > 2 * target.sms:
        buffers = 3 if p.tile_bytes < 32768 else 2 if step.splits or blocks <= 3 * target.sms else most
        most = buffers + _has_spare_stage(p, 8, target)
        # With any more registers, only three blocks of 8-bit heads would share an SM.
        registers = 128 if p.itemsize == 1 and p.tile_bytes <= 16384 else None
    return step._replace(stages=min(step.stages, most), registers=registers)


def _ragged_splits(p: AttentionProblem, blocks: int, keys: int, target: Target) -> int:
    """Return the splits that balance uneven lengths in a decode batch that fills the GPU anyway, or 0."""
    load = blocks / target.sms
    if p.wide or not 0.5 < load <= min(keys / RAGGED_KEYS, RAGGED_BLOCKS):
        return 0
    # A block with larger tiles has its SM to itself, so nothing hides its start.
    return min(16 if load < 1.5 and p.tile_bytes <= 32768 else 8, count_slots(p))


def _shape(p: AttentionProblem, scope: str, last: bool, target: Target) -> Pass:
    owners, rows, keys = p.extent(scope)
    if scope == "token" and not last:
        keys = p.longest + TILE.value
    height = _height(p, scope, rows, keys, target)
    blocks = count_blocks(p, owners, rows, height)
    places = target.sms * (1 if p.wide or height == 128 or (height == 64 and keys <= SHORT_CONTEXT) else 2)
    splits = max(min(places // max(blocks, 1), count_slots(p), cdiv(keys, TILE.value)), 1)
    if height > FEW_ROWS and not p.wide:
        worthwhile = keys > SHORT_CONTEXT or rows <= height
    else:
        worthwhile = p.wide or blocks * p.tile_bytes < SATURATING_BYTES * target.sms
    if last and height <= FEW_ROWS and (ragged := _ragged_splits(p, blocks, keys, target)):
        splits, worthwhile = ragged, True
    elif not worthwhile and height <= FEW_ROWS and 2 * blocks <= target.sms:
        # Heads of 256 move enough bytes a step, but half of the SMs cannot reach the bandwidth.
        splits, worthwhile = min(splits, target.sms // blocks), True
    if last and not (splits > 1 and worthwhile and scratch_bytes(p) <= MAX_SCRATCH_BYTES):
        splits = 0
    few = height <= (8 if p.wide else FEW_ROWS)
    prefetch = height < 64 and 0 < splits * blocks <= places
    step = Pass(
        scope, height, splits, 8 if height in (32, 128) else 4, _stages(p, height, target), prefetch, few
    )
    return _crowded(p, step, blocks * max(splits, 1), last, target)


def _by_lane(p: AttentionProblem, step: Pass, resumes: bool) -> Pass:
    """If every lane has its own block, a pass that resumes, or has one tile a lane, needs less code."""
    if step.splits < count_slots(p) or p.wide:
        return step
    # With one stage, a taller tile's two dots could read one buffer: see `_height`.
    if p.capacity <= step.splits * TILE.value and step.block_m == 8:
        return step._replace(one_lane=True, stages=1)
    return step._replace(one_lane=resumes)


def choose(p: AttentionProblem, target: Target) -> list[Pass]:
    """The passes in order. If the last one has splits, a merge follows."""
    if p.tile_bytes > target.shared_bytes:
        raise ValueError(
            f"a tile of 16-bit heads of {p.d} does not fit this GPU's {target.shared_bytes >> 10} KiB of "
            'shared memory; use an 8-bit cache, as with kv_dtype="fp8"'
        )
    affordable = scratch_bytes(p) <= MAX_SHARING_BYTES
    if p.drafts and not affordable:
        return [_shape(p, "token", True, target)]
    shares = p.groups > 0 and affordable
    passes = [_shape(p, "sequence", not shares, target)]
    if p.drafts:
        passes.insert(0, _shape(p, "token", False, target))
    if shares:
        passes.append(_shape(p, "group", True, target))
    return [_by_lane(p, step, index > 0) for index, step in enumerate(passes)]
