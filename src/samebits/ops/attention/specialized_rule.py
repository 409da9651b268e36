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
# Under a shorter window, 16-bit heads of up to 128 columns do not win that time back.
LEAST_REACH = 512
# In a prompt of more tokens than this, the keys of all the KV heads no longer stay in L2 together.
BY_HEAD_TOKENS = 4096


def _can_run(p: AttentionProblem, step: Pass, resumes: bool, target: Target) -> bool:
    if target.arch != 90 or triton.knobs.runtime.interpret or step.scope == "token" or not p.copyable:
        return False
    if max(p.d, p.dv) <= NARROW:
        return min(p.d, p.dv) > 32
    return not resumes and p.dv > 64 and (p.itemsize == 2 if p.reads_once else not p.wide)


def _pays(p: AttentionProblem, usual: Pass, resumes: bool) -> bool:
    _, rows, keys = p.extent(usual.scope)
    if p.reads_once:
        # MLA's total does not fit in the registers, so every lane's state must be stored.
        return (
            rows > HEIGHT // 2 and p.tokens * p.group > 2 * HEIGHT and scratch_bytes(p) <= MAX_SCRATCH_BYTES
        )
    if usual.block_m <= FEW_ROWS:
        return False
    if p.itemsize == 1 or max(p.d, p.dv) > NARROW:
        return True
    return p.reach >= LEAST_REACH and (rows > HEIGHT or resumes or keys > SHORT_CONTEXT)


def _even_splits(p: AttentionProblem, blocks: int, keys: int, target: Target) -> int:
    """Return the power of two that leaves the busiest SM the least work."""
    tiles = cdiv(keys, TILE.value)
    choices = [1 << n for n in range(min(count_slots(p), tiles).bit_length())]
    return min(choices, key=lambda n: cdiv(blocks * n, target.sms) * (cdiv(tiles, n) + OVERHEAD_TILES))


def _with_ring(p: AttentionProblem, step: Pass, resumes: bool) -> Pass:
    """Whole heads hold two tiles beside those on their way. An 8-bit tile lands outside the ring."""
    if max(p.d, p.dv) > NARROW:
        return step._replace(stages=2, lag=1)
    if p.itemsize == 1:
        return step._replace(stages=4, lag=2)
    if step.block_m > HEIGHT:
        return step._replace(stages=5, lag=2)
    if resumes and step.splits:
        # This leaves half of the SM to the pass before, so that the two overlap.
        return step._replace(stages=3, lag=1, registers=128)
    return step._replace(stages=6, lag=4)


def choose(p: AttentionProblem, usual: Pass, resumes: bool, target: Target) -> Pass | None:
    """Return what replaces `usual`, the last pass as `attention_kernel` would run it, if anything does."""
    owners, rows, keys = p.extent(usual.scope)
    if not (_can_run(p, usual, resumes, target) and _pays(p, usual, resumes)):
        return None
    # The taller tile halves the reads of the keys, if there are enough blocks or splits to fill the GPU.
    full = keys > SHORT_CONTEXT or 2 * count_blocks(p, owners, rows, 2 * HEIGHT) > target.sms
    height = 2 * HEIGHT if max(p.d, p.dv) <= NARROW and rows > HEIGHT and full else HEIGHT
    blocks, splits = count_blocks(p, owners, rows, height), 0
    if p.reads_once:
        splits = _even_splits(p, blocks, keys, target)
    elif usual.splits and 2 * blocks <= target.sms:
        splits = min(target.sms // blocks, count_slots(p), cdiv(keys, TILE.value))
    by_head = not splits and p.tokens > BY_HEAD_TOKENS and keys > SHORT_CONTEXT
    return _with_ring(p, Pass(usual.scope, height, splits, 4, 0, False, False, by_head=by_head), resumes)
