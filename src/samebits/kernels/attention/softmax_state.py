"""The running state of a softmax over keys.

A state is (top, mass, acc): the largest base-2 score [R], the sum of 2^(score - top) [R], and the same
sum over the values. acc is a tuple: [R, Dv], or its even and its odd columns. (LOWEST, 0, 0) is empty, and
folding it in changes no bit.
"""

import triton
import triton.language as tl

from samebits.kernels.reductions import larger

# A finite top spares every subtraction a test for -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def empty(rows: tl.constexpr, width: tl.constexpr, parts: tl.constexpr = 1) -> tl.tuple:
    zeros = tl.full([rows, width // parts], 0.0, tl.float32)
    top, mass = tl.full([rows], LOWEST, tl.float32), tl.full([rows], 0.0, tl.float32)
    return top, mass, (zeros,) if parts == 1 else (zeros, zeros)


@triton.jit
def in_parts(x: tl.tensor, parts: tl.constexpr) -> tl.tuple:
    if parts == 1:
        return (x,)
    else:
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        return even, odd


@triton.jit
def whole(parts: tl.tuple) -> tl.tensor:
    if len(parts) == 1:
        return parts[0]
    else:
        return tl.interleave(parts[0], parts[1])


@triton.jit
def fold(earlier: tl.tuple, later: tl.tuple, to_base_2: tl.constexpr = 1.0) -> tl.tuple:
    """The state of two sets of keys together. Tops in another base need its factor `to_base_2`."""
    top = larger(earlier[0], later[0])
    kept, added = tl.exp2((earlier[0] - top) * to_base_2), tl.exp2((later[0] - top) * to_base_2)
    acc: tl.tuple = ()
    for i in tl.static_range(len(earlier[2])):
        acc += (tl.fma(earlier[2][i], kept[:, None], later[2][i] * added[:, None]),)
    return top, tl.fma(earlier[1], kept, later[1] * added), acc


@triton.jit
def mean(state: tl.tuple, scale: tl.tensor) -> tl.tensor:
    """The output [R, Dv] of a finished state, times `scale`."""
    factor = tl.div_rn(scale, tl.where(state[1] == 0, 1.0, state[1]))
    # Adding zero gives an underflowed sum one sign, however many empty states were folded after it.
    return tl.fma(whole(state[2]), factor[:, None], 0.0)
