"""Which tiling a `linear` gets, from the table that `samebits tune` measures. No choice changes a bit.

Few rows are bound by reading the weights, and the table has a tiling for each class of format, width and row
count. With more, what counts is how the blocks fall on the SMs, which changes with every shape. There the
table has the costs of each tile, and the least estimate wins.
"""

import functools
import json
import math
import operator
from collections.abc import Iterator
from importlib import resources
from typing import Any

from samebits.ops.launch import Target, cdiv
from samebits.ops.linear.rule import (
    MIN_HEIGHT,
    ROW_CLASSES,
    SUMS_A_WARP,
    Problem,
    Schedule,
    Tiling,
    fit,
    row_class,
    uses_tma,
    width_class,
)

FEW_ROWS = 32
# With few rows, a segment whose rows have at most this many bytes is in a class of its own.
SHORT_BYTES = 1024
# Every block repeats a fused norm or quantising. That beats a kernel of its own only for so few rows, and
# for segments so short that a block can hold its weights in registers on their way in.
FUSED_ROWS, FUSED_SEGMENT = 2, 512
# With nothing fused, holding them still pays up to these sizes, if they may load early.
EARLY_ROWS, EARLY_SEGMENTS = 8, 4
RESIDENT = Tiling("resident", MIN_HEIGHT, EARLY_ROWS, 256, 4, 1, 64)
# A weight of up to this many bytes can load in the gap ahead of its kernel, which is over so soon that the
# next must start at once. Beside a larger one, the next's prefetch only competes, until near the end.
SMALL_BYTES = 8 << 20
# The most rows for which that holds. A model gains at more rows than a chain of lone products does.
LATE_ROWS = {False: 8, True: 32}

# For many rows: height, tokens, depth, warps, stages, and whether by TMA.
TILES = (
    (64, 64, 128, 4, 6, False),
    (64, 64, 256, 4, 3, True),
    (64, 64, 256, 4, 6, True),
    (64, 128, 128, 4, 4, True),
    (64, 128, 256, 4, 4, True),
    (64, 256, 128, 4, 5, True),
    (128, 64, 128, 4, 4, True),
    (128, 64, 256, 8, 4, True),
    (128, 128, 128, 4, 3, True),
    (128, 128, 128, 8, 5, True),
    (128, 128, 256, 8, 3, True),
    (128, 256, 128, 8, 4, True),
    (256, 128, 128, 8, 4, True),
)
# Spreading stores every block's sums. Past this many blocks an SM it cannot pay, and would take much memory.
SPREAD_LOAD = 4.5
PREFETCHING_ROWS = 256
# A tile with more tokens than x has rows cannot use TMA, and takes this much longer, by the bits of x.
WITHOUT_TMA = {16: 1.05, 8: 1.25}


@functools.cache
def table() -> dict[str, list[Any]]:
    return json.loads(resources.files("samebits.ops").joinpath("linear_table.json").read_text())


def _is_small(p: Problem) -> bool:
    return p.n * p.k * p.loader.bits <= 8 * SMALL_BYTES


def class_key(p: Problem) -> str:
    """Where the table has the tiling of a problem with few rows."""
    short = p.segment * p.loader.bits <= 8 * SHORT_BYTES
    return f"{p.tuning_key} n<={width_class(p.n)} m<={row_class(p.rows)}" + " short" * short


def tile_key(t: Tiling, p: Problem) -> str:
    """Where the table has the costs of a tile, which are the same for either split."""
    return f"{p.tuning_key} tile={t.height}x{t.tokens}x{t.depth} warps={t.warps} stages={t.stages}"


def load_of(t: Tiling, p: Problem, target: Target) -> float:
    """Blocks for each SM, under a serial or spread tiling."""
    return (
        cdiv(p.n, t.height) * cdiv(p.rows, t.tokens) * (p.segments if t.split == "spread" else 1) / target.sms
    )


def work_of(t: Tiling, p: Problem, target: Target) -> tuple[float, ...]:
    """What a tile's costs multiply, to give microseconds.

    In order: the launch; the blocks of the busiest SM; their thousands of columns, if they run one at a time,
    and if they run in pairs; and for a spread, its second launch and its millions of stored sums.
    """
    spread, blocks = t.split == "spread", math.ceil(load_of(t, p, target))
    walk = (p.segment if spread else p.k) / 1000
    return 1, blocks, walk * blocks, walk * cdiv(blocks, 2), spread, spread * p.segments * p.rows * p.n / 1e6


def tilings_for_many(p: Problem, target: Target) -> Iterator[Tiling]:
    # The last class has no bound on its rows.
    may_spread = p.segments > 1 and p.rows < ROW_CLASSES[-1]
    for height, tokens, depth, warps, stages, tma in TILES:
        t = Tiling("serial", height, tokens, depth, warps, stages, 32 * (p.rows <= PREFETCHING_ROWS), tma)
        if tokens <= p.rows:
            if p.segments == 1 or height * tokens <= SUMS_A_WARP * warps:
                yield t
            if may_spread and load_of(spread := t._replace(split="spread"), p, target) <= SPREAD_LOAD:
                yield spread


def _estimates(p: Problem, target: Target) -> Iterator[tuple[float, Tiling]]:
    full = p._replace(rows=row_class(p.rows))
    for t in tilings_for_many(full, target):
        if costs := table().get(tile_key(t, p)):
            time = sum(map(operator.mul, costs, work_of(t, full, target)))
            yield time * WITHOUT_TMA[p.x_bits] if uses_tma(t, full) and not uses_tma(t, p) else time, t


def least_estimate(p: Problem, target: Target) -> float:
    """For a problem with many rows, in microseconds."""
    return min(time for time, _ in _estimates(p, target))


def _resides(p: Problem, target: Target) -> bool:
    if p.segment > FUSED_SEGMENT or p.scale_span or not _is_small(p):
        return False
    if p.prologue:
        return p.rows <= FUSED_ROWS
    roomy = p.loader.bits == 16 and p.loader.k_major and target.shared_bytes > 200_000
    return p.early and roomy and p.rows <= EARLY_ROWS and p.segments <= EARLY_SEGMENTS


def schedule_of(t: Tiling, p: Problem, target: Target) -> Schedule:
    return fit(t, p, target, late=not _is_small(p) and p.loader.k_major and p.rows <= LATE_ROWS[p.early])


def choose(p: Problem, target: Target) -> Schedule:
    if _resides(p, target):
        tiling = RESIDENT
    elif p.rows > FEW_ROWS:
        tiling = min(_estimates(p, target), key=operator.itemgetter(0))[1]
    else:
        key = class_key(p)
        tiling = Tiling(*(table().get(key) or table()[key.removesuffix(" short")]))
    return schedule_of(tiling, p, target)
