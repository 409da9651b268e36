"""The arguments and compile-time constants that the kernels of `linear` and `experts` share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

# A late kernel lets the next one start this many iterations before the end of its loop.
LATE_LEAD = 4


class LinearArgs(NamedTuple):
    """None stands for an argument not in use. A scale may be a float."""

    x: Any
    x_scale: Any
    norm_weight: Any
    weight: Any
    weight_scale: Any
    weight_side: Any  # these two are the further parts of a tiled format
    weight_table: Any
    bias: Any
    positions: Any
    residual: Any
    out_scale: Any
    out: Any


class TemperatureOptions(NamedTuple):
    """The parts of a `Temperature` that are not tensors."""

    columns: int = 0
    floor_scale: int = 1
    attn_scale: float = 0.0


@dataclass(frozen=True, kw_only=True)
class EpilogueConfig:
    """What it takes to finish a tile of `block_n` weight rows and `block_m` tokens."""

    n: int
    columns: int  # of the output: n, or half of it under a gated activation
    segments: int
    loader: Any  # the weight format's `Loader`
    x_scaling: str | None  # "row" or "group"
    activation: str | None
    temperature_columns: int
    floor_scale: int
    attn_scale: float
    block_n: int
    block_m: int
    pdl: bool


@dataclass(frozen=True, kw_only=True)
class ProductConfig(EpilogueConfig):
    """What it takes to sum a tile along K, in steps of `block_k` columns."""

    k: int
    segment: int  # the columns of each
    stack: int  # segments that are multiplied side by side, in one taller dot
    folds: bool  # a block sums several segments, one after another
    block_k: int
    unroll: int  # steps to an iteration of the loop, which is a stage of its pipeline
    stages: int
    threads: int
    tokens_as_rows: bool  # the dot and its accumulator are transposed
    lean_sums: bool  # the tile leaves no registers for a second set of sums
    late: bool  # the next kernel may start only near the end of the loop

    @property
    def steps(self) -> int:
        return -(-(self.k if self.folds else self.segment) // self.block_k)

    @property
    def release_at(self) -> int:
        """The iteration that lets the next kernel start, or 0 if that happens ahead of the loop."""
        return max(self.steps // self.unroll - LATE_LEAD, 0) if self.late else 0

    @property
    def small(self) -> bool:
        """Whether the epilogue's operands fit in registers throughout the loop, and so are loaded first."""
        return self.block_n * self.block_m <= 16 * self.threads
