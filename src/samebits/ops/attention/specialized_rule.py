"""When a call's last pass takes the specialised kernel, and how. All of it is schedule, timed on an H200."""

import triton

from samebits.kernels.attention.key_lanes import TILE
from samebits.kernels.attention.specialized.ring import GROUP_ROWS, NARROW
from samebits.ops.attention.rule import (
    FEW_ROWS,
    MAX_SCRATCH_BYTES,
    SHORT_CONTEXT,
    AttentionProblem,
    Pass,
    count_blocks,
    count_slots,
    scratch_bytes,
)
from samebits.ops.launch import Target, cdiv

HEIGHT = GROUP_ROWS.value
# A block takes about as long to start and to finish as it does for this many tiles of keys.
OVERHEAD_TILES = 3
# With 16-bit heads of up to 128 columns, that time is won back only where queries see this many keys.
LONG_KEYS = 1024
# From this many keys on, all the KV heads together no longer fit in L2.
BY_HEAD_TOKENS = 8192


def _can_run(p: AttentionProblem, step: Pass, resumes: bool, target: Target) -> bool:
    if target.arch != 90 or triton.knobs.runtime.interpret or step.scope == "token" or not p.copyable:
        return False
    if max(p.d, p.dv) <= NARROW:
        return min(p.d, p.dv) > 32
    return not resumes and p.dv > 64 and (p.itemsize == 2 if p.reads_once else not p.wide)


def _even_splits(p: AttentionProblem, blocks: int, keys: int, target: Target) -> int:
    """Return the power of two that leaves the busiest SM the least work."""
    tiles = cdiv(keys, TILE.value)
    choices = [1 << n for n in range(min(count_slots(p), tiles).bit_length())]
    return min(choices, key=lambda n: cdiv(blocks * n, target.sms) * (cdiv(tiles, n) + OVERHEAD_TILES))


def _ring(p: AttentionProblem, height: int) -> tuple[int, int]:
    """Return the stages and the lag. An 8-bit tile lands beside the ring, and is widened into it."""
    if max(p.d, p.dv) > NARROW:
        return 2, 1
    if p.itemsize == 1:
        return 4, 2
    return (6, 4) if height == HEIGHT else (5, 2)


def choose(p: AttentionProblem, usual: Pass, resumes: bool, target: Target) -> Pass | None:
    """Return what replaces `usual`, the last pass as `attention_kernel` would run it, if anything does."""
    owners, rows, keys = p.extent(usual.scope)
    if not _can_run(p, usual, resumes, target) or rows <= (2 * FEW_ROWS if p.reads_once else FEW_ROWS):
        return None
    narrow, long = max(p.d, p.dv) <= NARROW, min(keys, p.reach) > SHORT_CONTEXT
    crowded = count_blocks(p, owners, rows, 2 * HEIGHT) >= target.sms
    height = 2 * HEIGHT if narrow and rows > HEIGHT and (crowded or usual.block_m > HEIGHT) else HEIGHT
    blocks, splits = count_blocks(p, owners, rows, height), 0
    if p.reads_once:
        # MLA's total does not fit in the registers, so every lane's state must be stored.
        if scratch_bytes(p) > MAX_SCRATCH_BYTES or p.tokens * p.group <= 2 * HEIGHT:
            return None
        splits = _even_splits(p, blocks, keys, target)
    elif usual.splits and 2 * blocks <= target.sms:
        splits = min(target.sms // blocks, count_slots(p), cdiv(keys, TILE.value))
    if narrow and p.itemsize == 2:
        prompts = p.tokens >= LONG_KEYS * p.sequences and p.reach >= LONG_KEYS
        if not (long or prompts if height > HEIGHT else rows <= HEIGHT and (long or resumes)):
            return None
    stages, lag = _ring(p, height)
    by_head = not splits and p.tokens >= BY_HEAD_TOKENS and long
    return Pass(usual.scope, height, splits, 4, stages, False, False, by_head=by_head, lag=lag)
