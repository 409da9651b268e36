"""Making tensors in code that Triton and Gluon kernels share. In Gluon each one needs a layout."""

import triton
import triton.language as tl

from samebits.kernels.gluon import gl, in_gluon


@triton.jit
def arange(count: tl.constexpr) -> tl.tensor:
    """The numbers below `count`, one to a thread. Up to 32 of them lie within each warp."""
    if in_gluon():
        return gl.arange(0, count, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    else:
        return tl.arange(0, count)


@triton.jit
def columns_for(rows: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The numbers of `count` columns, as [1, count], for a tile that has a row for each of `rows`."""
    if in_gluon():
        return gl.arange(0, count, gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    else:
        return tl.arange(0, count)[None, :]


@triton.jit
def filled_like(x: tl.tensor, value: tl.constexpr) -> tl.tensor:
    """A float32 tensor of x's shape."""
    if in_gluon():
        return gl.full(x.shape, value, tl.float32, x.type.layout)
    else:
        return tl.full(x.shape, value, tl.float32)


@triton.jit
def for_storing(x: tl.tensor, starts: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Return a dot's result, and two vectors beside its rows, with 8 columns side by side in each thread."""
    if in_gluon():
        layout: tl.constexpr = gl.DotOperandLayout(0, x.type.layout, 8)
        by_row: tl.constexpr = gl.SliceLayout(1, layout)
        return (
            gl.convert_layout(x, layout),
            gl.convert_layout(starts, by_row),
            gl.convert_layout(live, by_row),
        )
    else:
        return x, starts, live
