"""Reductions whose result does not depend on how Triton lays a tile out, as a float `tl.sum` does."""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def tree_sum(x: tl.tensor) -> tl.tensor:
    """Sum the rows of [R, 2^n] by adding neighbours n times. A sum of two has only one order."""
    if x.shape[1] == 1:
        return tl.reshape(x, [x.shape[0]])
    else:
        return tree_sum(tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2))


@triton.jit
def halving_sum(x: tl.tensor) -> tl.tensor:
    """Sum [2^n] values by adding their two halves n times, which starts within each thread."""
    levels: tl.constexpr = log2(x.shape[0])
    x = tl.reshape(x, [1] + [2] * levels)
    for _ in tl.static_range(levels):
        x = tl.sum(x, 1)
    return tl.sum(x)


@triton.jit
def unit_sum(p: tl.tensor) -> tl.tensor:
    """Sum the rows of [R, at most 128] values in [0, 1] as integers, each a multiple of 2^-23.

    The mantissa of 1 + p is that integer. The exponent fields wrap round, and are taken off at the end.
    """
    one = tl.cast(0x3F800000, tl.uint32)
    total = tl.sum((p + 1.0).to(tl.uint32, bitcast=True), 1) - one * p.shape[1]
    return total.to(tl.float32) * (1.0 / (1 << 23))


@triton.jit
def pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The one integer of `values` that is `chosen`, or 0 if none is."""
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The maximum, or NaN if either is NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The maximum along an axis, or NaN if any element is NaN."""
    return tl.reduce(x, axis, larger)


@triton.jit
def exponent_base(top: tl.tensor) -> tl.tensor:
    """Return what to subtract before exponentiating: the maximum, or 0 if that is -inf."""
    return tl.where(top == float("-inf"), 0.0, top)
