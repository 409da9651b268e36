"""Which kernel and tiles a tiled weight gets. All of it is schedule, and its constants are from an H200."""

from typing import NamedTuple

import triton

from samebits.formats.plain import UnpackedLoader
from samebits.formats.tiled import TiledLoader
from samebits.kernels.experts.jobs import Routing
from samebits.kernels.linear.fragments import PLANE_WORDS, RUN
from samebits.ops.launch import Target, cdiv
from samebits.ops.linear import persistent_rule
from samebits.ops.linear.persistent_rule import ManyRows
from samebits.ops.linear.rule import Problem, row_class

FEW_ROWS = 32
# An SM with more weights than this on their way reads no faster, and leaves no room for the next kernel.
BYTES_IN_FLIGHT = 112 << 10
# What a block's ring must leave of shared memory, for the epilogue and the driver.
SPARE_BYTES = 2 << 10


class FewRows(NamedTuple):
    block_n: int
    row_warps: int  # that share a segment
    block_m: int
    unroll: int  # runs to a stage
    stages: int
    prefetch: int = 0  # runs of each segment that go to L2 ahead of the PDL wait
    release_lead: int = 0  # the next kernel may start this many iterations before the end, or with 0 at once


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
    if p.loader.four_bit and block_n == 16 and 6 * size <= room // resident:
        least = 6
    # Many blocks end at different times, and the next kernel can start in the room that they leave.
    share = target.shared_bytes // resident if resident <= 2 else target.shared_bytes * 3 // 4 // resident
    most = min((share - SPARE_BYTES) // size, BYTES_IN_FLIGHT // resident // weights)
    runs = min(max(most, least), 8) // 2 * 2
    # Warps with 32 rows read x half as often, but an SM needs 8 warps to hide their latencies.
    tall = (
        block_n >= 32
        and (block_m > 8 or (p.loader.four_bit and block_n == 32))
        and resident * p.segments * block_n // 32 >= 8
    )
    row_warps = min(block_n // (32 if tall else 16), 16 // p.segments)
    return FewRows(block_n, row_warps, block_m, min(runs // 2, 2), max(runs // 2, 2))


def few_rows(p: Problem, block_m: int, target: Target) -> FewRows | None:
    """Tall tiles share each read of x among more weights, and short ones spread evenly over the SMs."""
    if block_m == 8:
        block_n = 64 if p.n >= 96 * target.sms else 32 if p.segments == 1 else 16
        # Where rows are this short, three blocks an SM take too long to start.
        if p.loader.four_bit and p.segments == 4 and p.k <= 4096 and p.n > 40 * target.sms:
            block_n = 32
    else:
        block_n = next((n for n in (4 * block_m, 64, 32) if p.n >= 0.7 * n * target.sms), 16)
    while True:
        resident = cdiv(cdiv(p.n, block_n), target.sms)
        if schedule := _fill(p, block_n, block_m, resident, target):
            prefetch = 4 if not p.early else 8 if resident <= 2 else 0
            late = resident <= 2 or not p.early or p.loader.four_bit
            return schedule._replace(prefetch=prefetch, release_lead=2 if late else 0)
        if block_n == 16:
            return few_rows(p, block_m // 2, target) if block_m > 8 else None
        block_n //= 2


def can_run(p: Problem, x_aligned: bool) -> bool:
    """The Gluon kernels copy x 16 bytes at a time, and Triton's interpreter does not run them."""
    return x_aligned and p.k % 8 == 0 and not triton.knobs.runtime.interpret


def choose(p: Problem, target: Target) -> FewRows | ManyRows | None:
    """The same for all of a row class. With None, the weight is to be unpacked for the plain kernels."""
    rows = row_class(p.rows)
    if rows <= FEW_ROWS:
        return few_rows(p, rows, target)
    if not persistent_rule.can_run(p, target):
        return None
    return persistent_rule.for_tiled(p, p._replace(loader=UnpackedLoader(four_bit=p.loader.four_bit)), target)


def for_experts(p: Problem, routing: Routing, target: Target) -> FewRows | ManyRows:
    if routing.block_m > FEW_ROWS and persistent_rule.can_run(p, target):
        return persistent_rule.many_rows(p, 2, routing.block_m, False, target)
    if p.loader.four_bit and routing.block_m == 16:
        return FewRows(128, 4, 16, 1, 3, 4)
    if not p.loader.four_bit and routing.block_m == 8 and routing.lookup == "own":
        # One token's experts make few blocks, so the shortest tiles spread them best.
        return FewRows(16, 1, 8, 2, 2, 32, 2) if p.gated else FewRows(16, 1, 8, 1, 6)
    if not p.loader.four_bit and routing.block_m == 8 and p.gated:
        return FewRows(32, 2, 8, 2, 2, 4)
    unroll = 2 if p.loader.four_bit and routing.block_m <= FEW_ROWS else 1
    return FewRows(64, 4, routing.block_m, unroll, 2, 4)
