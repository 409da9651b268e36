"""The pieces from which a weight format builds its tile loader: a step's columns, plain loads, and dots."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.conversions import widen
from samebits.kernels.dots import settled


class TileRows(NamedTuple):
    """One operand's rows in a tile: their index, their segment's first column, and whether they exist."""

    index: Any
    start: Any
    live: Any


@triton.jit
def step_columns(rows: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns that each row reads at this step, and their mask."""
    offset = step * c.block_k + tl.arange(0, c.block_k)[None, :]
    k = tl.multiple_of(rows.start[:, None], [1, 128]) + offset
    mask = rows.live[:, None]
    if c.segments > 1 and c.segment % c.block_k != 0:
        mask &= offset < c.segment
    if c.k % c.block_k != 0 or c.k != c.segments * c.segment:
        mask &= k < c.k
    return k, mask


@triton.jit
def load_elements(p: tl.tuple, s: tl.tuple, rows: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """A step's tile of the weight, as it is stored."""
    n = rows.index.to(tl.int64)[:, None]
    k, mask = step_columns(rows, step, c)
    return tl.load(p.weight + n * s.weight[0] + k.to(tl.int64) * s.weight[1], mask, 0.0)


@triton.jit
def _chain(
    w: tl.tensor, x: tl.tensor, acc: tl.tensor, c: tl.constexpr, imprecise: tl.constexpr = None
) -> tl.tensor:
    if c.tokens_as_rows:
        return tl.dot(x, w.T, acc, max_num_imprecise_acc=imprecise)
    else:
        return tl.dot(w, x.T, acc, max_num_imprecise_acc=imprecise)


@triton.jit
def dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """acc + w @ x.T, as one chain of tensor-core instructions.

    Where weights pass through registers, Triton 3.6 cuts the dot into pieces and leaves them running. The
    next step could then overwrite those registers, so such a dot is made to finish.
    """
    if x.dtype == tl.uint8:
        return _chain(widen(w, tl.float16), widen(x, tl.float16), acc, c)
    elif w.dtype != x.dtype:
        return settled(_chain(widen(w, x.dtype), x, acc, c))
    else:
        return _chain(w, x, acc, c)


@triton.jit
def add_dot(p: tl.tuple, w: tl.tensor, x: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """As `dot`. But an FP8 chain keeps few bits, so each step has its own, which is then added in float32.

    Triton can do that itself in fewer registers, which the largest tiles need. But ptxas then waits for each
    matrix instruction in turn.
    """
    if x.dtype != tl.float8e4nv:
        return dot(w, x, acc, c)
    elif c.lean_sums and not c.loader.paired:
        return _chain(w, x, acc, c, c.block_k)
    else:
        return tl.fma(dot(w, x, tl.zeros_like(acc), c), 1.0, acc)
