"""How `experts` is cut up on a GPU.

All of it is schedule. K is never cut into segments: even one token's experts give the GPU enough blocks.
"""

from typing import NamedTuple

from samebits.ops.launch import cdiv, next_power_of_2
from samebits.ops.linear.rule import MIN_COLUMNS, Problem, Tiling, row_class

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
    late: bool = False  # each lets the next kernel start only near its own end


def _tilings(pairs: int, bits: int) -> tuple[Tiling, Tiling]:
    gate_up, down = TILINGS[pairs]
    if bits == 8 and pairs == 128:
        # Quantised dots need registers for a second accumulator, or for widened weights.
        return (gate_up._replace(warps=8, stages=5),) * 2
    return gate_up, down


def choose(tokens: int, slots: int, experts: int, projections: tuple[Problem, Problem]) -> Schedule:
    """The same for all of one of `linear`'s row classes, apart from a single token."""
    bits = min(p.loader.bits for p in projections)
    if tokens <= MIN_COLUMNS:
        gate_up, down = _tilings(MIN_COLUMNS, bits)
        if tokens <= 8 and all(p.loader.tiled for p in projections):
            gate_up = gate_up._replace(tokens=8)
        if tokens > 1:
            return Schedule("scan", gate_up, down)
        # `down` knows its experts ahead of the wait. With more stages or fewer, its blocks spread unevenly.
        return Schedule("own", gate_up, gate_up._replace(prefetch=32), late=True)
    # A job holds twice an expert's average, so that few experts are read twice.
    wanted = next_power_of_2(cdiv(2 * row_class(tokens) * slots, experts))
    largest = 64 if any(p.scale_span or p.loader.paired for p in projections) else 128
    return Schedule("table", *_tilings(min(max(wanted, MIN_COLUMNS), largest), bits))
