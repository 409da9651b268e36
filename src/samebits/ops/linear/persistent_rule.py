"""The tiles of the persistent kernel, by estimated time. It is all schedule, with an H200's times."""

from itertools import product
from typing import NamedTuple

import triton

from samebits.kernels.linear.fragments import RUN
from samebits.kernels.linear.persistent.work import GROUP_ROWS
from samebits.ops.launch import Target, cdiv
from samebits.ops.linear import choice
from samebits.ops.linear.rule import ROW_CLASSES, Problem, row_class

# Microseconds for 128 columns, by warp groups and tokens, and then by the bits of a weight.
RUN_TIMES = {
    (1, 64): {4: 0.39, 12: 0.44},
    (1, 128): {4: 0.50, 12: 0.53},
    (2, 64): {4: 0.55, 8: 0.30, 12: 0.64, 16: 0.58},
    (2, 128): {4: 0.70, 8: 0.39, 12: 0.87, 16: 0.72},
    (2, 256): {4: 1.35, 12: 1.50, 16: 1.38},
    (3, 64): {4: 0.71, 8: 0.41, 12: 0.89, 16: 0.82},
    (3, 128): {4: 1.03, 8: 0.55, 12: 1.24, 16: 0.97},
}
# Three groups take this much longer on a ring of two stages, in which they cannot read ahead.
SHALLOW_RING = 1.07
# Microseconds to start, to finish 64 x 128 sums, to start `fold_kernel`, and for it to add a million sums.
START_TIME, FINISH_TIME, FOLD_START_TIME, FOLD_TIME = 3.0, 0.6, 3.3, 2.6
# The estimates of the Triton kernel only rank its own tiles. It takes about this much longer.
TRITON_EXCESS = 1.1
# The weights that `unpack_kernel` writes in a microsecond.
UNPACK_RATE = 7e5
# Spread sums take memory for every row.
SPREAD_ROWS = 1024
LONG_ROWS = 8192
# With fewer columns a tile is mostly epilogue, which the Triton kernel hides behind an SM's other block.
LEAST_COLUMNS = 2048


class ManyRows(NamedTuple):
    groups: int
    block_m: int
    stages: int
    spread: bool = False
    prefetch: int = 0  # runs that go to L2 ahead of the PDL wait


def run_columns(p: Problem) -> int:
    """What a stage holds of each row: a tiled format's run, or 128 bytes."""
    return RUN.value if p.loader.tiled else 1024 // p.loader.bits


def can_run(p: Problem, target: Target) -> bool:
    """It needs Hopper, and gate rows and up rows that each fill whole units. The interpreter lacks Gluon."""
    return target.arch == 90 and not (p.gated and p.n % 16) and not triton.knobs.runtime.interpret


def many_rows(p: Problem, groups: int, block_m: int, spread: bool, target: Target) -> ManyRows:
    # Each warp group turns its tile of the output round in shared memory, in less of it once it is rounded.
    # Three groups on tiled weights need the difference for a third stage.
    tight = groups == 3 and p.loader.tiled and p.rounds and not spread
    room = target.shared_bytes - 1024 - groups * (4096 if tight else 16384)
    stage = run_columns(p) * (groups * GROUP_ROWS.value * p.loader.bits + block_m * p.x_bits) // 8
    return ManyRows(groups, block_m, min(room // stage, 6), spread, 4)


def fits_registers(p: Problem, s: ManyRows) -> bool:
    """Adding up segments needs a second set of sums, and FP8 needs one more."""
    sets = 1 + (p.segments > 1 and not s.spread) + (p.x_bits == 8)
    return sets * s.block_m // 2 <= (192 if s.groups < 3 else 64 if p.loader.tiled else 128)


def _typical_rows(p: Problem) -> int:
    """The last row class has no bound, and most of its rows come in whole prefill steps."""
    return LONG_ROWS if p.rows > ROW_CLASSES[-2] else row_class(p.rows)


def _estimate(p: Problem, schedule: ManyRows, target: Target) -> float:
    groups, block_m, rows = schedule.groups, schedule.block_m, _typical_rows(p)
    pieces = p.segments if schedule.spread else 1
    waves = cdiv(cdiv(p.n, groups * GROUP_ROWS.value) * cdiv(rows, block_m) * pieces, target.sms)
    run = RUN_TIMES[groups, block_m][p.loader.bits] * (SHALLOW_RING if groups > schedule.stages else 1)
    tile = run * cdiv(p.k, 128 * pieces) + FINISH_TIME * groups * block_m / 128
    fold = FOLD_START_TIME + FOLD_TIME * pieces * rows * p.n / 1e6
    return START_TIME + waves * tile + schedule.spread * fold


def _fastest(p: Problem, target: Target) -> tuple[float, ManyRows | None]:
    rows = row_class(p.rows)
    spreads = (False, True) if p.loader.tiled and p.segments > 1 and rows <= SPREAD_ROWS else (False,)
    # With no decoding to hide behind, several tiles of 64 tokens would wait for L2 to give each the weights.
    least = 64 if p.loader.tiled else min(rows, 128)
    candidates = (
        many_rows(p, groups, block_m, spread, target)
        for (groups, block_m), spread in product(RUN_TIMES, spreads)
        if least <= block_m <= rows and p.loader.bits in RUN_TIMES[groups, block_m]
    )
    estimates = ((_estimate(p, s, target), s) for s in candidates if fits_registers(p, s))
    return min(estimates, default=(float("inf"), None))


def for_tiled(p: Problem, unpacked: Problem, target: Target) -> ManyRows | None:
    """The same for all of a row class. With None, it is faster to unpack the weight first.

    That is so for long prompts on a weight with several segments, whose second set of sums leaves each
    decoded weight only 128 tokens to serve.
    """
    time, schedule = _fastest(p, target)
    if p.segments > 1 and _fastest(unpacked, target)[0] + p.n * p.k / UNPACK_RATE < time:
        return None
    return schedule


def for_plain(p: Problem, target: Target) -> ManyRows | None:
    """For 16-bit or FP8 weights, or None where the Triton kernel serves better or alone."""
    direct = p.tma and p.loader.k_major and p.loader.bits == p.x_bits and p.scale_span is None
    if not (direct and can_run(p, target)) or p.prologue or p.k < LEAST_COLUMNS:
        return None
    time, schedule = _fastest(p, target)
    # Rows that do not fill a tile are gathered, 16 bytes at a time.
    if schedule is None or (p.rows < schedule.block_m and p.k * p.x_bits % 128):
        return None
    other = TRITON_EXCESS * choice.least_estimate(p, target) * _typical_rows(p) / row_class(p.rows)
    return schedule if time < other else None
