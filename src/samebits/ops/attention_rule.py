"""How `attention` is cut up on a GPU.

The number of lanes is numerics, and follows from the cache's heads alone. The passes are schedule.
"""

from typing import NamedTuple

from samebits.kernels.key_lanes import TILE
from samebits.kernels.merge import STATE_EXTRA
from samebits.ops.launch import Target, cdiv, next_power_of_2

MAX_SCRATCH_BYTES = 256 << 20
# Sharing keys between sequences or drafts saves so much that it may take more.
MAX_SHARING_BYTES = 1 << 30
# Up to this many rows, a tile's queries go on the narrow side of the dots.
FEW_ROWS = 32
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
    tile_bytes: int  # of keys and values, as loaded
    quantized: bool


class Pass(NamedTuple):
    scope: str
    block_m: int
    splits: int  # blocks that share out a tile's lanes; 0 for one that folds them and finishes
    warps: int
    stages: int
    prefetch: int  # tiles that a block asks L2 for ahead of the wait
    keys_as_rows: bool
    registers: int | None = None


def count_lanes(kv_heads: int, d: int) -> int:
    """Enough for one sequence to fill the GPU. A wide latent head is shared out by its queries instead."""
    return 16 if d > 256 else min(max(256 // next_power_of_2(kv_heads), 8), 64)


def count_slots(p: Problem) -> int:
    """The lanes that a query can reach."""
    return max(min(count_lanes(p.kv_heads, p.d), cdiv(p.capacity, TILE.value)), 1)


def scratch_bytes(p: Problem) -> int:
    return 4 * p.tokens * p.kv_heads * p.group * count_slots(p) * (p.dv + STATE_EXTRA.value)


def _shape(p: Problem, scope: str, owners: int, rows: int, keys: int, last: bool, target: Target) -> Pass:
    """The pass for `owners` of up to `rows` rows, which read up to `keys` keys."""
    if p.d > 256:
        block_m, warps = (32, 8) if p.tokens * p.group >= 1024 and target.shared_bytes > 200_000 else (16, 4)
    elif rows <= FEW_ROWS:
        block_m, warps = max(next_power_of_2(rows), 8), 4
    else:
        block_m, warps = (128, 8) if max(p.d, p.dv) <= 128 and rows > 64 else (64, 4)
    few = block_m <= FEW_ROWS
    spare = 8192 + 2 * block_m * next_power_of_2(p.d) + (2 * p.tile_bytes if p.quantized and not few else 0)
    stages = max(min(4 if block_m == 8 else 3, (target.shared_bytes - spare) // p.tile_bytes), 1)

    blocks = p.kv_heads * min(owners * cdiv(rows, block_m), p.tokens * p.group // block_m + owners)
    places = target.sms * (2 if few and p.d <= 256 else 1)
    splits = max(min(places // max(blocks, 1), count_slots(p), cdiv(keys, TILE.value)), 1)
    worthwhile = blocks < 0.75 * places if few else splits > 1 and keys > SHORT_CONTEXT
    if last and not (worthwhile and scratch_bytes(p) <= MAX_SCRATCH_BYTES):
        splits = 0
    if scope == "token" and splits:
        stages = 1
    return Pass(scope, block_m, splits, warps, stages, int(few and 0 < splits * blocks <= places), few)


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
