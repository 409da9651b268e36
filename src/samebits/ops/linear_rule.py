"""How `linear` is cut up on a GPU.

The number of K segments is numerics, and follows from the weight's shape alone. All else is schedule, and
comes from a table with one entry for each class of format, width and row count. `samebits tune` measures
the alternatives and writes that table; `fit` adapts an entry to any problem of its class.
"""

import functools
import json
from bisect import bisect_left
from importlib import resources
from typing import NamedTuple

from samebits.ops.launch import Target, cdiv, next_power_of_2

# The widest N of each class, with the segments that give it a whole number of waves of 64-row blocks.
SEGMENTS_BY_WIDTH = {1024: 8, 3583: 4, 4224: 2, 7167: 4, 8448: 1, 12800: 2, 1 << 31: 1}
ROW_CLASSES = (8, 16, 32, 64, 128, 256, 512, 1024, 4096)
# Quantised dots give other bits on smaller tiles than these, which Hopper runs by another instruction.
MIN_HEIGHT, MIN_COLUMNS = 64, 16
UNSTACKED = ("serial", "spread")
# With few rows, a segment whose rows have at most this many bytes is in a class of its own.
FEW_ROWS, SHORT_BYTES = 64, 1024
# Every block repeats a fused norm or quantising. That beats a kernel of its own only for so few rows, and
# for segments so short that a block can hold its weights in registers on their way in.
FUSED_ROWS, FUSED_SEGMENT = 2, 512
# With nothing fused, holding them still pays up to these sizes, if they may load early.
EARLY_ROWS, EARLY_SEGMENTS = 8, 4
# A weight of up to this many bytes can load in the gap ahead of its kernel, which is over so soon that the
# next must start at once. Beside a larger one, the next's prefetch only competes, until near the end.
SMALL_BYTES = 8 << 20
# The most rows for which that holds. A model gains at more rows than a chain of lone products does.
LATE_ROWS = {False: 8, True: 32}


class Problem(NamedTuple):
    rows: int
    n: int
    k: int
    weight_bits: int = 16
    x_bits: int = 16  # as multiplied
    gated: bool = False
    k_major: bool = True
    scale_span: int | None = None  # columns that share a scale, where it changes along K
    paired: bool = False  # FP8 [K, N] weights, whose even and odd rows make a dot each
    prologue: bool = False  # x is normalised or quantised first
    tma: bool = False  # the copy engine can address both operands
    early: bool = False  # the weights may load ahead of the PDL wait
    routed: bool = False  # a projection of `experts`, which has one segment


class Tiling(NamedTuple):
    """An entry of the table."""

    split: str
    height: int  # rows of the dot: weight rows, times segments where they are stacked
    tokens: int
    depth: int  # bytes of a row that one step takes, at the width of a weight or of FP8 if that is more
    warps: int
    stages: int
    prefetch: int = 0  # KiB of weights that a block asks L2 for ahead of the wait
    tma: bool = False


class Schedule(NamedTuple):
    segments: int  # the only field that touches bits
    split: str
    block_n: int
    block_m: int
    block_k: int
    warps: int
    stages: int
    prefetch: int  # columns of each segment
    tma: bool
    late: bool


def width_class(n: int) -> int:
    return next(widest for widest in SEGMENTS_BY_WIDTH if n <= widest)


def row_class(rows: int) -> int:
    return ROW_CLASSES[min(bisect_left(ROW_CLASSES, rows), len(ROW_CLASSES) - 1)]


def count_segments(n: int, k: int) -> int:
    return min(SEGMENTS_BY_WIDTH[width_class(n)], next_power_of_2(k // 256 + 1))


def segment_length(k: int, segments: int) -> int:
    return k if segments == 1 else cdiv(k, segments * 128) * 128


def _segment(p: Problem) -> int:
    return segment_length(p.k, count_segments(p.n, p.k))


def _weight_bytes(p: Problem) -> int:
    return p.n * p.k * p.weight_bits // 8


def class_of(p: Problem) -> str:
    """The table's key for a problem."""
    form = f"w{p.weight_bits}x{p.x_bits}"
    if p.scale_span:
        form = "blocks"
    elif not p.k_major:
        form = "kn16" if p.weight_bits == 16 else "kn8"
    rows = row_class(p.rows)
    short = rows <= FEW_ROWS and _segment(p) * p.weight_bits <= 8 * SHORT_BYTES
    return f"{form} n<={width_class(p.n)} m<={rows}" + " short" * short


def stage_bytes(p: Problem, height: int, columns: int, block_k: int) -> int:
    return block_k * (height * p.weight_bits + columns * p.x_bits) // 8


def fit(t: Tiling, p: Problem, target: Target) -> Schedule:
    segments = 1 if p.routed else count_segments(p.n, p.k)
    segment = segment_length(p.k, segments)
    split = "serial" if t.split == "spread" and segments == 1 else t.split
    stack = 1 if split in UNSTACKED else segments
    walk = p.k if split == "serial" else segment
    block_n = max(max(t.height, MIN_HEIGHT << p.paired) // stack, 16 if p.gated else 1)
    block_m = max(min(t.tokens, next_power_of_2(p.rows)), MIN_COLUMNS // stack)
    height, columns = stack * block_n, stack * block_m

    block_k = p.scale_span or min(t.depth * 8 // max(p.weight_bits, 8), max(next_power_of_2(segment), 32))
    if p.x_bits == 8:
        block_k = p.scale_span or (max(block_k, 128) if not p.paired else 128)
    # Room is left for the epilogue, and for a quantised tile once it is widened or turned.
    spare = (
        4096
        if p.weight_bits == p.x_bits and (p.k_major or p.paired or p.x_bits == 16)
        else 4096 + 2 * height * block_k
    )
    while block_k > 128 and (
        (stack < segments and segment % block_k)
        or 2 * stage_bytes(p, height, columns, block_k) > target.shared_bytes - spare
    ):
        block_k //= 2
    stages = min(t.stages, (target.shared_bytes - spare) // stage_bytes(p, height, columns, block_k))
    stages = max(min(stages, cdiv(walk, block_k) + 1), 1)

    prefetch = min(t.prefetch * 8192 // (height * p.weight_bits) // 64 * 64, walk)
    late = _weight_bytes(p) > SMALL_BYTES and p.k_major and p.rows <= LATE_ROWS[p.early]
    return Schedule(
        segments, split, block_n, block_m, block_k, t.warps, stages, prefetch, t.tma and p.tma, late
    )


@functools.cache
def table() -> dict[str, Tiling]:
    entries = json.loads(resources.files(__package__).joinpath("linear_table.json").read_text())
    return {key: Tiling(*entry) for key, entry in entries.items()}


def choose(p: Problem, target: Target) -> Schedule:
    small = _segment(p) <= FUSED_SEGMENT and _weight_bytes(p) <= SMALL_BYTES and not p.scale_span
    roomy = p.weight_bits == 16 and p.k_major and target.shared_bytes > 200_000
    early = p.early and roomy and p.rows <= EARLY_ROWS and count_segments(p.n, p.k) <= EARLY_SEGMENTS
    if small and (p.rows <= FUSED_ROWS if p.prologue else early):
        return fit(Tiling("resident", MIN_HEIGHT, EARLY_ROWS, 256, 4, 1, 64), p, target)
    key = class_of(p)
    return fit(table().get(key) or table()[key.removesuffix(" short")], p, target)
