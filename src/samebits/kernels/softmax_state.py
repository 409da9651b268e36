"""The running state of a softmax over keys, and the fixed segments that keys are cut into.

A state is (top, mass, acc): the largest base-2 score [R], the sum of 2^(score - top) [R], and the same
sum over the values [R, Dv]. (-inf, 0, 0) is empty, and folding it in changes no bit.

Segments are 64 keys long up to position 2,048. From there each doubling of the position is cut into
16, so that a short context fills the GPU and a long one has few states: 128 at 128k.
"""

import triton
import triton.language as tl

from samebits.kernels.reductions import exponent_base, larger

TILE_BITS = tl.constexpr(6)
TILE = tl.constexpr(1 << TILE_BITS.value)
OCTAVE_BITS = tl.constexpr(4)


def count_segments(length: int) -> int:
    """On the host: how many segments hold the first `length` keys."""
    last = max(length - 1, 0) >> TILE_BITS.value
    growth = max(last.bit_length() - 1 - OCTAVE_BITS.value, 0)
    return (growth << OCTAVE_BITS.value) + (last >> growth) + 1


@triton.jit
def _growth(tile: tl.tensor) -> tl.tensor:
    """log2 of the tiles in the segment that holds `tile`."""
    log2 = (tl.cast(tile, tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return tl.maximum(log2 - OCTAVE_BITS, 0)


@triton.jit
def segment_of(tile: tl.tensor) -> tl.tensor:
    growth = _growth(tile)
    return (growth << OCTAVE_BITS) + (tile >> growth)


@triton.jit
def segment_start(tile: tl.tensor) -> tl.tensor:
    """The first tile of the segment that holds `tile`."""
    growth = _growth(tile)
    return tile >> growth << growth


@triton.jit
def empty(rows: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    top = tl.full([rows], float("-inf"), tl.float32)
    return top, tl.full([rows], 0.0, tl.float32), tl.full([rows, width], 0.0, tl.float32)


@triton.jit
def fold(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """The state of two runs of keys, one after the other."""
    top = larger(earlier[0], later[0])
    base = exponent_base(top)
    kept, added = tl.exp2(earlier[0] - base), tl.exp2(later[0] - base)
    mass = tl.fma(earlier[1], kept, later[1] * added)
    return top, mass, tl.fma(earlier[2], kept[:, None], later[2] * added[:, None])


@triton.jit
def resolve(state: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The output [R, Dv] and natural lse [R] of a finished state."""
    top, mass, acc = state
    # Adding zero gives an underflowed sum one sign, however many empty states were folded after it.
    out = tl.fma(acc, tl.div_rn(1.0, tl.where(mass == 0, 1.0, mass))[:, None], 0.0)
    return out, (top + tl.log2(mass)) * 0.6931471805599453
