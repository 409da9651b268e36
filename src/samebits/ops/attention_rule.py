"""How `attention` is cut up on a GPU.

The number of lanes is numerics, and follows from the cache's heads alone. The passes are schedule.
"""

from typing import NamedTuple

from samebits.kernels.key_lanes import TILE
from samebits.kernels.merge import STATE_EXTRA
from samebits.ops.cache import MAX_HEAD_SIZE
from samebits.ops.launch import Target, cdiv, next_power_of_2

MAX_SCRATCH_BYTES = 256 << 20
# Sharing keys between sequences or drafts saves so much that it may take more.
MAX_SHARING_BYTES = 1 << 30
# Up to this many rows, a tile's queries go on the narrow side of the dots.
FEW_ROWS = 16
# With more rows, a merge is worth its launch only for contexts longer than this.
SHORT_CONTEXT = 2048


class Problem(NamedTuple):
    tokens: int
    sequences: int
    longest: int  # the most tokens of one sequence
    capacity: int
    reach: int  # the most keys that one query sees
    groups: int  # with a shared prefix, or 0
    drafts: bool
    kv_heads: int
    group: int
    d: int
    dv: int
    itemsize: int  # of the cache

    @property
    def wide(self) -> bool:
        """MLA's head, which is read once as key and value."""
        return self.d > MAX_HEAD_SIZE

    @property
    def tile_bytes(self) -> int:
        return (
            TILE.value
            * self.itemsize
            * (self.d if self.wide else next_power_of_2(self.d) + next_power_of_2(self.dv))
        )


class Pass(NamedTuple):
    scope: str
    block_m: int
    splits: int  # blocks that share out a tile's lanes; 0 for one that folds them and finishes
    warps: int
    stages: int
    prefetch: int  # tiles that a block asks L2 for ahead of the wait
    keys_as_rows: bool
    registers: int | None = None


def count_lanes(p: Problem) -> int:
    """Enough for one sequence to reach the bandwidth, which takes two blocks an SM with an 8-bit cache."""
    return 16 if p.wide else min(max(256 // p.itemsize // next_power_of_2(p.kv_heads), 8), 64)


def count_slots(p: Problem) -> int:
    """The lanes that a query can reach."""
    return max(min(count_lanes(p), cdiv(p.capacity, TILE.value)), 1)


def scratch_bytes(p: Problem) -> int:
    return 4 * p.tokens * p.kv_heads * p.group * count_slots(p) * (p.dv + STATE_EXTRA.value)


def _height(p: Problem, scope: str, rows: int, keys: int, target: Target) -> int:
    if p.wide:
        # Any taller, and Hopper would use dots that ptxas 12.8 miscompiles where two read one tile.
        return 32 if p.tokens * p.group >= 1024 and target.shared_bytes > 200_000 else 16
    if scope == "group" and keys <= SHORT_CONTEXT and p.tokens * p.group * p.kv_heads <= 32 * target.sms:
        return FEW_ROWS
    if (
        scope == "group"
        and rows >= 128
        and keys > SHORT_CONTEXT
        and max(p.d, p.dv) <= 128
        and p.itemsize == 2
    ):
        return 128
    return 64 if rows > FEW_ROWS else max(next_power_of_2(rows), 8)


def _stages(p: Problem, height: int, target: Target) -> int:
    """As deep as lets two blocks share an SM. If more fitted, those that start early would crowd some SMs."""
    spare = (
        4096
        + 2 * height * next_power_of_2(p.d)
        + 2 * p.tile_bytes * (p.itemsize == 1 and (height >= 64 or p.wide))
    )
    fitting = (target.shared_bytes - spare) // p.tile_bytes
    buffers = min(max(3 * 32768 // p.tile_bytes, 2), 3 if height >= 64 else 5, fitting)
    # Only Hopper's dots on shared memory hold a buffer for every stage.
    return max(buffers + (height == 8 or p.wide or (p.itemsize == 1 and height < 64)), 1)


def _shape(p: Problem, scope: str, owners: int, rows: int, keys: int, last: bool, target: Target) -> Pass:
    """The pass for `owners` of up to `rows` rows, which read up to `keys` keys."""
    height = _height(p, scope, rows, keys, target)
    few = height <= FEW_ROWS and not p.wide
    blocks = p.kv_heads * min(
        owners * cdiv(rows, height), p.tokens * p.group // height + owners, p.tokens * cdiv(p.group, height)
    )
    places = target.sms * (1 if p.wide or height == 128 else 2)
    splits = max(min(places // max(blocks, 1), count_slots(p), cdiv(keys, TILE.value)), 1)
    if height >= 64:
        worthwhile = keys > SHORT_CONTEXT
    else:
        worthwhile = p.wide or blocks * p.tile_bytes < 30_000 * target.sms
    if last and not (splits > 1 and worthwhile and scratch_bytes(p) <= MAX_SCRATCH_BYTES):
        splits = 0

    stages, registers = _stages(p, height, target), None
    if not last and few and (scope == "token" or blocks > places):
        # These blocks have a tile or two each, so it is their number on an SM that counts.
        stages, registers = min(stages, 2), 128 if height == 8 and p.tile_bytes <= 32768 else None
    elif not splits and height == 8 and p.itemsize == 1 and blocks > places:
        stages = min(stages, 4)
    elif (
        height == 64
        and (splits or p.drafts or p.groups or p.itemsize == 1)
        and blocks * max(splits, 1) > target.sms
    ):
        # States and widened keys pass through shared memory too, and two blocks must still fit.
        stages = min(stages, 2)
    prefetch = int(0 < splits * blocks <= places)
    return Pass(scope, height, splits, 8 if height in (32, 128) else 4, stages, prefetch, few, registers)


def choose(p: Problem, target: Target) -> list[Pass]:
    """The passes in order. If the last one has splits, a merge follows."""
    affordable = scratch_bytes(p) <= MAX_SHARING_BYTES
    if p.drafts and not affordable:
        return [_shape(p, "token", p.tokens, p.group, p.reach, True, target)]
    shares = p.groups > 0 and affordable
    keys = min(p.capacity, p.reach + p.longest + TILE.value)
    passes = [_shape(p, "sequence", p.sequences, p.longest * p.group, keys, not shares, target)]
    if p.drafts:
        passes.insert(0, _shape(p, "token", p.tokens, p.group, p.longest + TILE.value, False, target))
    if shares:
        passes.append(_shape(p, "group", p.groups, cdiv(p.tokens, p.groups) * p.group, keys, True, target))
    return passes
