"""How `experts` is cut up on a GPU.

All of it is schedule. K is never cut into segments: even one token's experts give the GPU enough blocks.
"""

from typing import NamedTuple

from samebits.ops.launch import cdiv, next_power_of_2
from samebits.ops.linear_rule import MIN_COLUMNS, Problem, Tiling, row_class

# By the pairs of a job, for `gate_up` and for `down`.
TILINGS = {
    16: (Tiling("serial", 64, 16, 256, 4, 4), Tiling("serial", 64, 16, 128, 4, 5)),
    32: (Tiling("serial", 64, 32, 256, 4, 4), Tiling("serial", 64, 32, 128, 4, 5)),
    64: (Tiling("serial", 128, 64, 128, 4, 4),) * 2,
    128: (Tiling("serial", 128, 128, 128, 4, 3),) * 2,
}


class Schedule(NamedTuple):
    lookup: str  # "own", "scan" or "table"
    gate_up: Tiling
    down: Tiling  # its `tokens` are taken from gate_up's, since the two share their jobs


def _tilings(pairs: int, projections: tuple[Problem, Problem]) -> tuple[Tiling, Tiling]:
    bits = min(p.weight_bits for p in projections)
    gate_up, down = TILINGS[pairs]
    if bits < 16 and pairs == 128:
        # Quantised dots need registers for a second accumulator, or for widened weights.
        return (gate_up._replace(warps=8, stages=5),) * 2
    # Unpacking MXFP4 takes longer than reading it, so there several blocks on an SM beat long steps.
    return gate_up._replace(depth=128) if bits == 4 else gate_up, down


def choose(tokens: int, slots: int, experts: int, projections: tuple[Problem, Problem]) -> Schedule:
    """The same for all of one of `linear`'s row classes, apart from a single token."""
    if tokens <= MIN_COLUMNS:
        gate_up, down = _tilings(MIN_COLUMNS, projections)
        if tokens > 1:
            return Schedule("scan", gate_up, down)
        # `down` knows its experts ahead of the wait. With more stages or fewer, its blocks spread unevenly.
        stages = 3 if projections[1].weight_bits == 4 else 4
        return Schedule("own", gate_up, gate_up._replace(stages=stages, prefetch=32))
    # A job holds twice an expert's average, so that few experts are read twice.
    wanted = next_power_of_2(cdiv(2 * row_class(tokens) * slots, experts))
    largest = 64 if any(p.scale_span or p.paired for p in projections) else 128
    return Schedule("table", *_tilings(min(max(wanted, MIN_COLUMNS), largest), projections))
