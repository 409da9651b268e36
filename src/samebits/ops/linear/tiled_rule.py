"""Which kernel and tiles a tiled weight gets. All of it is schedule."""

from typing import NamedTuple

import triton

from samebits.kernels.experts.jobs import Routing
from samebits.kernels.linear.fragments import RUN
from samebits.kernels.linear.tiled_many_rows import GROUP_ROWS
from samebits.ops.launch import Target, cdiv, next_power_of_2
from samebits.ops.linear.rule import Problem, row_class

FEW_ROWS = 32


class FewRows(NamedTuple):
    block_n: int
    row_warps: int
    block_m: int
    unroll: int
    stages: int
    prefetch: int = 0
    release_lead: int = 0


class ManyRows(NamedTuple):
    groups: int
    block_m: int
    stages: int
    spread: bool = False


def run_bytes(p: Problem, weight_rows: int, tokens: int) -> int:
    """What one run of a tile takes in shared memory."""
    return RUN.value * (weight_rows * p.loader.bits // 8 + tokens * 2)


def few_rows(p: Problem, block_m: int, target: Target) -> FewRows:
    block_n = 32
    row_warps = 2 if p.segments <= 4 else 1
    stage = p.segments * run_bytes(p, block_n, block_m)
    stages = min(max(48 * 1024 // stage, 3), (target.shared_bytes - 8192) // stage, 8)
    return FewRows(block_n, row_warps, block_m, 1, stages, 4, 4)


def many_rows(p: Problem, block_m: int, groups: int, spread: bool, target: Target) -> ManyRows:
    # Each warp group turns its tile of the output round in shared memory.
    room = target.shared_bytes - 1024 - groups * 16384
    return ManyRows(groups, block_m, min(room // run_bytes(p, groups * GROUP_ROWS.value, block_m), 6), spread)


def has_many_rows_kernel(p: Problem, target: Target) -> bool:
    """It needs Hopper, and gate rows and up rows that each fill whole units."""
    return target.arch == 90 and not (p.gated and p.n % 16)


def can_run(p: Problem, x_aligned: bool) -> bool:
    """The Gluon kernels copy x 16 bytes at a time, and Triton's interpreter does not run them."""
    return x_aligned and p.k % 8 == 0 and not triton.knobs.runtime.interpret


def choose(p: Problem, target: Target) -> FewRows | ManyRows | None:
    """None if the weight is to be unpacked for the plain kernels."""
    rows = row_class(p.rows)
    if rows <= FEW_ROWS:
        block_m = rows
        while (schedule := few_rows(p, block_m, target)).stages < 2:
            block_m //= 2
        return schedule
    if not has_many_rows_kernel(p, target):
        return None
    block_m = min(next_power_of_2(rows), 128)
    tiles = cdiv(p.n, 2 * GROUP_ROWS.value) * cdiv(rows, block_m)
    return many_rows(p, block_m, 2, p.segments > 1 and tiles < target.sms * 3 // 4, target)


def for_experts(p: Problem, routing: Routing, target: Target) -> FewRows | ManyRows:
    if routing.block_m > FEW_ROWS and has_many_rows_kernel(p, target):
        return many_rows(p, routing.block_m, 2, False, target)
    return FewRows(64, 4, routing.block_m, 1, 4 if routing.block_m <= FEW_ROWS else 2, 4, 0)
