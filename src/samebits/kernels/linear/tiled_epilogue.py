"""The epilogue of the Gluon kernels, whose gate rows and up rows are separate tensors [columns, tokens]."""

import triton.language as tl

from samebits.kernels.gluon import gl, gluon
from samebits.kernels.linear.epilogue import activate, adjust, load_positions, load_row_terms


@gluon.jit
def load_sum_terms(
    p: tl.tuple,
    s: tl.tuple,
    routes: tl.tuple,
    expert: gl.tensor,
    column: gl.tensor,
    m: gl.tensor,
    live: gl.tensor,
    c: gl.constexpr,
) -> tl.tuple:
    """Returns the terms of the gate rows and of any up rows, and the tokens' positions."""
    rows: tl.tuple = ()
    for half in gl.static_range(c.n // c.columns):
        n = column + half * c.columns
        scale, bias = 0, 0
        if c.routing is None:
            scale, bias = load_row_terms(p, s, n, column < c.columns, c)
        else:
            if c.loader.row_scales:
                scale = gl.load(p.weight_scale + expert.to(gl.int64) * c.n + n, column < c.columns, 1.0)
            if p.bias is not None:
                at = p.bias + expert.to(gl.int64) * routes.bias_step + n * s.bias[0]
                bias = gl.load(at, column < c.columns, 0.0)
        rows += ((scale, bias),)
    return rows, load_positions(p, s, m, live)


@gluon.jit
def activated(
    p: tl.tuple, sums: tl.tuple, terms: tl.tuple, share: gl.tensor, column: gl.tensor, c: gl.constexpr
) -> gl.tensor:
    """`share` is the routing weight that multiplies each token's input, or None."""
    rows, position = terms
    y = adjust(p, sums[0], rows[0], share, position, column, c)
    if c.activation is not None:
        y = activate(y, adjust(p, sums[1], rows[1], share, position, column, c), c)
    return y
