"""Which kernel and tiles a tiled weight gets. All of it is schedule, and its constants are from an H200."""

from itertools import product
from typing import NamedTuple

import triton

from samebits.formats.tiled import TiledLoader
from samebits.kernels.experts.jobs import Routing
from samebits.kernels.linear.fragments import PLANE_WORDS, RUN
from samebits.kernels.linear.tiled_many_rows import GROUP_ROWS
from samebits.ops.launch import Target, cdiv
from samebits.ops.linear.rule import Problem, row_class

FEW_ROWS = 32
# An SM with more weights than this on their way reads no faster, and leaves no room for the next kernel.
BYTES_IN_FLIGHT = 112 << 10
# What a block's ring must leave of shared memory, for the epilogue and the driver.
SPARE_BYTES = 2 << 10
# The many-row kernel's microseconds for a run of 4-bit weights, by warp groups and tokens.
RUN_TIMES = {(1, 64): 0.41, (1, 128): 0.54, (2, 64): 0.55, (2, 128): 0.74, (2, 256): 1.35}
PACKED_SLOWDOWN = 1.2
# Its microseconds to finish 64 x 128 sums, and those of `fold_kernel`: to start, and for a million sums.
FINISH_TIME, FOLD_START_TIME, FOLD_TIME = 0.45, 2.0, 2.6


class FewRows(NamedTuple):
    block_n: int
    row_warps: int  # that share a segment
    block_m: int
    unroll: int  # runs to a stage
    stages: int
    prefetch: int = 0  # runs of each segment that go to L2 ahead of the PDL wait
    release_lead: int = 0  # the next kernel may start this many iterations before the end, or with 0 at once


class ManyRows(NamedTuple):
    groups: int
    block_m: int
    stages: int
    spread: bool = False
    prefetch: int = 0


def _ring_bytes(p: Problem, block_n: int, block_m: int) -> int:
    """What one run of every segment takes in the few-row kernel's shared memory."""
    assert isinstance(p.loader, TiledLoader)
    words = PLANE_WORDS.value * (p.loader.planes + p.loader.has_table) + p.loader.side_words
    return p.segments * (4 * block_n * words + 2 * block_m * RUN.value)


def _fill(p: Problem, block_n: int, block_m: int, resident: int, target: Target) -> FewRows | None:
    """As deep a ring as lets `resident` blocks share an SM, or None if not even one block fits."""
    size, weights = _ring_bytes(p, block_n, block_m), p.segments * block_n * RUN.value * p.loader.bits // 8
    room = target.shared_bytes - SPARE_BYTES
    if 2 * size > room:
        return None
    # A run of 4-bit weights is too little work for the two barriers of an iteration.
    least = 4 if p.loader.four_bit and 4 * size <= room // min(resident, 2) else 2
    # Many blocks end at different times, and the next kernel can start in the room that they leave.
    share = target.shared_bytes // resident if resident <= 2 else target.shared_bytes * 3 // 4 // resident
    most = min((share - SPARE_BYTES) // size, BYTES_IN_FLIGHT // resident // weights)
    runs = min(max(most, least), 8) // 2 * 2
    # Warps with 32 rows read x half as often, but an SM needs 8 warps to hide their latencies.
    tall = block_n >= 32 and block_m > 8 and resident * p.segments * block_n // 32 >= 8
    row_warps = min(block_n // (32 if tall else 16), 16 // p.segments)
    return FewRows(block_n, row_warps, block_m, min(runs // 2, 2), max(runs // 2, 2))


def few_rows(p: Problem, block_m: int, target: Target) -> FewRows | None:
    """Tall tiles share each read of x among more weights, and short ones spread evenly over the SMs."""
    if block_m == 8:
        block_n = 64 if p.n >= 96 * target.sms else 32 if p.segments == 1 else 16
    else:
        block_n = next((n for n in (4 * block_m, 64, 32) if p.n >= 0.7 * n * target.sms), 16)
    while True:
        resident = cdiv(cdiv(p.n, block_n), target.sms)
        if schedule := _fill(p, block_n, block_m, resident, target):
            prefetch = 4 if not p.early else 8 if resident <= 2 else 0
            return schedule._replace(prefetch=prefetch, release_lead=2 if resident <= 2 or not p.early else 0)
        if block_n == 16:
            return few_rows(p, block_m // 2, target) if block_m > 8 else None
        block_n //= 2


def many_rows(p: Problem, groups: int, block_m: int, spread: bool, target: Target) -> ManyRows:
    # Each warp group turns its tile of the output round in shared memory.
    room = target.shared_bytes - 1024 - groups * 16384
    stage = RUN.value * (groups * GROUP_ROWS.value * p.loader.bits // 8 + 2 * block_m)
    return ManyRows(groups, block_m, min(room // stage, 6), spread, 4)


def _estimate(p: Problem, rows: int, schedule: ManyRows, target: Target) -> float:
    groups, block_m, _, spread, _ = schedule
    pieces = p.segments if spread else 1
    waves = cdiv(cdiv(p.n, groups * GROUP_ROWS.value) * cdiv(rows, block_m) * pieces, target.sms)
    run = RUN_TIMES[groups, block_m] * (1 if p.loader.four_bit else PACKED_SLOWDOWN)
    tile = run * cdiv(p.k, RUN.value * pieces) + FINISH_TIME * groups * block_m / 128
    return waves * tile + spread * (FOLD_START_TIME + FOLD_TIME * pieces * rows * p.n / 1e6)


def has_many_rows_kernel(p: Problem, target: Target) -> bool:
    """It needs Hopper, and gate rows and up rows that each fill whole units."""
    return target.arch == 90 and not (p.gated and p.n % 16)


def can_run(p: Problem, x_aligned: bool) -> bool:
    """The Gluon kernels copy x 16 bytes at a time, and Triton's interpreter does not run them."""
    return x_aligned and p.k % 8 == 0 and not triton.knobs.runtime.interpret


def choose(p: Problem, target: Target) -> FewRows | ManyRows | None:
    """The same for all of a row class. With None, the weight is to be unpacked for the plain kernels."""
    rows = row_class(p.rows)
    if rows <= FEW_ROWS:
        return few_rows(p, rows, target)
    if not has_many_rows_kernel(p, target):
        return None
    # Only a weight with one segment leaves registers for 256 tokens. Spread sums take memory for every row.
    candidates = (
        many_rows(p, groups, block_m, spread, target)
        for (groups, block_m), spread in product(RUN_TIMES, (False, True))
        if block_m <= min(rows, 256 if p.segments == 1 else 128) and not (spread and rows > 1024)
    )
    return min(candidates, key=lambda schedule: _estimate(p, rows, schedule, target))


def for_experts(p: Problem, routing: Routing, target: Target) -> FewRows | ManyRows:
    if routing.block_m > FEW_ROWS and has_many_rows_kernel(p, target):
        return many_rows(p, 2, routing.block_m, False, target)
    if p.loader.four_bit and routing.block_m == 16:
        return FewRows(128, 4, 16, 1, 3, 4)
    if not p.loader.four_bit and routing.block_m == 8 and p.gated:
        return FewRows(32, 2, 8, 2, 2, 4)
    unroll = 2 if p.loader.four_bit and routing.block_m <= FEW_ROWS else 1
    return FewRows(64, 4, routing.block_m, unroll, 2, 4)
