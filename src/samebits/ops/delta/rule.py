"""The schedule of `delta_rule`. None of it changes a bit."""

from typing import NamedTuple

from samebits.delta_args import Heads

# Sequences of up to this many tokens take one launch.
SHORT = 16
# The width of a tile of the state. A warp then covers 4 value columns with each 16-byte load.
LANES = 32


class Schedule(NamedTuple):
    """The fields up to `prefetched` are those of `DeltaConfig`."""

    fused: bool
    tile: int
    columns: int
    in_flight: int
    prefetched: int
    warps: int  # of the recurrence
    registers: int | None
    # Of the first and last phases, where they have launches of their own. With fewer threads than twice a
    # head's columns, Triton would move the inputs to the layout of the convolution's weights.
    tile_warps: int = 8
    tile_registers: int = 128


def choose(heads: Heads, max_q_len: int | None) -> Schedule:
    """It does not depend on the batch's size, so that one warm-up compiles for all batches."""
    if max_q_len is not None and max_q_len <= SHORT:
        # Two blocks fit an SM, so one's loads of the state overlap the other's arithmetic.
        warps = max(heads.value_dim // 16, 2)
        return Schedule(True, 1 if max_q_len == 1 else 8, heads.value_dim, 1, 0, warps, 128)
    # One sequence of 32 heads of 128 has a warp for nearly every scheduler of a Hopper GPU.
    return Schedule(False, 16, min(heads.value_dim, 32), 3, 24, 4, None)
