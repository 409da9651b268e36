"""How `linear` is cut up on a GPU.

The number of K segments is numerics, and follows from the weight's shape alone. All else is schedule:
`choice` picks a tiling, and `fit` adapts it to the problem and the card.
"""

from bisect import bisect_left
from typing import NamedTuple

from samebits.formats.base import Loader
from samebits.formats.plain import PlainLoader
from samebits.ops.launch import Target, cdiv, next_power_of_2

# The widest N of each class, with the segments that give it a whole number of waves of 64-row blocks.
SEGMENTS_BY_WIDTH = {1024: 8, 3583: 4, 4224: 2, 7167: 4, 8448: 1, 12800: 2, 1 << 31: 1}
# Decoding 4-bit weights as fast as they arrive takes more warps, and a segment is what gives a row more.
FOUR_BIT_SEGMENTS = {2048: 8, 8448: 4, 16384: 2, 1 << 31: 1}
# Row counts of one class share a tiling, and so a compiled kernel, or two if only some can use TMA.
# The classes are narrow where one more tile of tokens can add a large share to the waves of blocks.
ROW_CLASSES = (8, 16, 32, 64, 128, 192, *range(256, 1537, 128), 2048, 4096)
# Quantised dots give other bits on smaller tiles than these, which Hopper runs by another instruction.
MIN_HEIGHT, MIN_COLUMNS = 64, 16
# The columns of an FP8 dot are numerics. A stage of the pipeline holds up to MOST_DOTS of them.
QUANTIZED_COLUMNS, MOST_DOTS = 128, 4
# The splits of the many-row kernel. The few-row kernel has "stacked" and "resident".
UNSTACKED = ("serial", "spread")
# A tile with more sums than this to a warp leaves no registers for a second set of them.
SUMS_A_WARP = 2048


class Problem(NamedTuple):
    rows: int
    n: int
    k: int
    loader: Loader = PlainLoader()
    x_scaling: str | None = None  # an FP8 x has a scale for each "row", or for each "group" of columns
    gated: bool = False
    prologue: bool = False  # x is normalised or quantised first
    tma: bool = False  # the copy engine can address both operands
    early: bool = False  # the weights may load ahead of the PDL wait
    routed: bool = False  # a projection of `experts`
    rounds: bool = False  # the output has 16 bits, and no residual is added to it

    @property
    def x_bits(self) -> int:
        return 8 if self.x_scaling else 16

    @property
    def scale_span(self) -> int | None:
        """The columns of a dot whose sums share a scale, where scales change along K."""
        if self.loader.scale_block is not None:
            return min(self.loader.scale_block[1], QUANTIZED_COLUMNS)
        return QUANTIZED_COLUMNS if self.x_scaling == "group" else None

    @property
    def tuning_key(self) -> str:
        return "blocks" if self.scale_span else self.loader.tuning_key(self.x_bits)

    @property
    def segments(self) -> int:
        if self.routed:
            return 1
        by_width = FOUR_BIT_SEGMENTS if self.loader.four_bit else SEGMENTS_BY_WIDTH
        wanted = next(segments for widest, segments in by_width.items() if self.n <= widest)
        return min(wanted, next_power_of_2(self.k // 256 + 1))

    @property
    def segment(self) -> int:
        """The columns of each."""
        return self.k if self.segments == 1 else cdiv(self.k, self.segments * 128) * 128


class Tiling(NamedTuple):
    split: str
    height: int  # rows of the dot: weight rows, times segments where they are stacked
    tokens: int
    depth: int  # bytes of a row that one stage takes
    warps: int
    stages: int
    prefetch: int = 0  # KiB of weights that a block asks L2 for ahead of the wait
    tma: bool = False


class Schedule(NamedTuple):
    """A tiling as the kernel takes it."""

    split: str
    block_n: int
    block_m: int
    block_k: int
    unroll: int
    warps: int
    stages: int
    prefetch: int  # columns of each segment
    tma: bool
    late: bool


def width_class(n: int) -> int:
    return next(widest for widest in SEGMENTS_BY_WIDTH if n <= widest)


def row_class(rows: int) -> int:
    return ROW_CLASSES[min(bisect_left(ROW_CLASSES, rows), len(ROW_CLASSES) - 1)]


def warm_up_rows(most: int) -> list[int]:
    """Row counts that between them need every kernel that any count up to `most` does: each class's ends."""
    return sorted({min(rows, most) for last in (0, *ROW_CLASSES) for rows in (last, last + 1) if rows})


def _dot_columns(p: Problem) -> int | None:
    """None where any number gives the same bits."""
    return p.scale_span or (QUANTIZED_COLUMNS if p.x_bits == 8 else None)


def _stage_columns(t: Tiling, p: Problem) -> int:
    columns = min(t.depth * 8 // p.loader.bits, max(next_power_of_2(p.segment), 32))
    if (dot := _dot_columns(p)) is None:
        return columns
    return dot if p.loader.paired else min(max(columns, dot), MOST_DOTS * dot)


def _room(p: Problem, height: int, tokens: int, columns: int, target: Target) -> int:
    """The stages that shared memory holds, beside the epilogue and an operand that is widened or turned."""
    direct = p.loader.bits == p.x_bits and (p.loader.k_major or p.loader.paired or p.x_bits == 16)
    copied = 0 if direct else height
    stage = columns * (height * p.loader.bits + tokens * p.x_bits) // 8
    return (target.shared_bytes - 4096 - 2 * copied * columns) // stage


def uses_tma(t: Tiling, p: Problem) -> bool:
    """The copy engine is slow to fill rows that do not exist, so x must fill a tile."""
    return t.tma and p.tma and p.rows >= t.tokens


def fit(t: Tiling, p: Problem, target: Target, late: bool = False) -> Schedule:
    split = "serial" if t.split == "spread" and p.segments == 1 else t.split
    stack = 1 if split in UNSTACKED else p.segments
    walk = p.k if split == "serial" else p.segment
    block_n = max(max(t.height, MIN_HEIGHT << p.loader.paired) // stack, 16 if p.gated else 1)
    block_m = max(min(t.tokens, next_power_of_2(p.rows)), MIN_COLUMNS // stack)
    height, tokens = stack * block_n, stack * block_m

    columns = wanted = _stage_columns(t, p)
    while columns > 128 and (
        (stack < p.segments and p.segment % columns) or _room(p, height, tokens, columns, target) < 2
    ):
        columns //= 2
    stages = min(t.stages * wanted // columns, _room(p, height, tokens, columns, target))
    block_k = _dot_columns(p) or columns
    unroll = columns // block_k
    while cdiv(walk, block_k) % unroll or cdiv(p.segment, block_k) % unroll:
        unroll, stages = unroll // 2, 2 * stages
    stages = max(min(stages, cdiv(walk, unroll * block_k) + 1), 1)

    prefetch = min(t.prefetch * 8192 // (height * p.loader.bits) // 64 * 64, walk)
    tma = uses_tma(t._replace(tokens=block_m), p)
    return Schedule(split, block_n, block_m, block_k, unroll, t.warps, stages, prefetch, tma, late)
