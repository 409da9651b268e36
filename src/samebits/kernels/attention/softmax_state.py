"""The running state of an online softmax over keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.reductions import larger

# A finite maximum spares every subtraction a test for -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class SoftmaxState(NamedTuple):
    """The state of R queries after some of their keys. Scores are in base 2."""

    row_max: Any  # [R], the largest score
    row_sum: Any  # [R], the sum of the weights 2^(score - row_max), which is softmax's denominator
    acc: Any  # the weighted sum of the values, as a tuple: [R, Dv] whole, or its even and its odd columns


@triton.jit
def empty(rows: tl.constexpr, width: tl.constexpr, parts: tl.constexpr = 1) -> tl.tuple:
    """Return the state of no keys. Folding it into another changes no bit."""
    zeros = tl.full([rows, width // parts], 0.0, tl.float32)
    row_max, row_sum = tl.full([rows], LOWEST, tl.float32), tl.full([rows], 0.0, tl.float32)
    return SoftmaxState(row_max, row_sum, (zeros,) if parts == 1 else (zeros, zeros))


@triton.jit
def in_parts(x: tl.tensor, parts: tl.constexpr) -> tl.tuple:
    """Return x alone in a tuple, or as two parts: its even columns and its odd ones."""
    if parts == 1:
        return (x,)
    else:
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        return even, odd


@triton.jit
def whole(parts: tl.tuple) -> tl.tensor:
    """Undo `in_parts`."""
    if len(parts) == 1:
        return parts[0]
    else:
        return tl.interleave(parts[0], parts[1])


@triton.jit
def flag_broken(row_sum: tl.tensor, broken: tl.tensor) -> tl.tensor:
    """Return the denominator, as NaN if a key's page or beam, or a length, was out of range."""
    return row_sum + tl.where(broken, float("nan"), 0.0)


@triton.jit
def fold(earlier: tl.tuple, later: tl.tuple, to_base_2: tl.constexpr = 1.0) -> tl.tuple:
    """Return the state of two sets of keys together. `to_base_2` converts maxima from another base."""
    row_max = larger(earlier.row_max, later.row_max)
    kept, added = (
        tl.exp2((earlier.row_max - row_max) * to_base_2),
        tl.exp2((later.row_max - row_max) * to_base_2),
    )
    acc: tl.tuple = ()
    for i in tl.static_range(len(earlier.acc)):
        acc += (tl.fma(earlier.acc[i], kept[:, None], later.acc[i] * added[:, None]),)
    return SoftmaxState(row_max, tl.fma(earlier.row_sum, kept, later.row_sum * added), acc)


@triton.jit
def mean(state: tl.tuple, scale: tl.tensor) -> tl.tensor:
    """Return the output [R, Dv] of a finished state, times `scale`."""
    factor = tl.div_rn(scale, tl.where(state.row_sum == 0, 1.0, state.row_sum))
    # Adding zero gives an underflowed sum one sign, however many empty states were folded after it.
    return tl.fma(whole(state.acc), factor[:, None], 0.0)
