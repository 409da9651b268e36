"""What `linear` does with finished sums, in float32 and in this order: scales, bias, temperature, gated
activation, residual, output scale, and one rounding.

The functions up to `store` take indices that broadcast against the sums, in any layout, so that kernels in
Triton and in Gluon share them. Those after it are for a Triton tile [weight rows, tokens].
"""

import triton
import triton.language as tl

from samebits.kernels.conversions import narrow, read_scale, unscale


@triton.jit
def weight_row(
    tile: tl.tensor, index: tl.tensor, c: tl.constexpr, unit: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the weight row behind each row of a tile, and its output column. Both count `unit` rows as one.

    A gated tile alternates 8 gate rows with their 8 up rows, which puts each pair in one thread.
    """
    if c.activation is None:
        column = tile * (c.block_n // unit) + index
        return column, column
    else:
        run: tl.constexpr = 8 // unit
        column = tile * (c.block_n // unit // 2) + index // (2 * run) * run + index % run
        return column + index // run % 2 * (c.columns // unit), column


@triton.jit
def load_row_terms(p: tl.tuple, s: tl.tuple, n: tl.tensor, exists: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Returns the scales and biases of weight rows n, or 0 for those not in use."""
    scale, bias = 0, 0
    if c.loader.row_scales:
        scale = read_scale(p.weight_scale, n * s.weight_scale[0], exists)
    if p.bias is not None:
        bias = tl.load(p.bias + n * s.bias[0], exists, 0.0)
    return scale, bias


@triton.jit
def load_positions(p: tl.tuple, s: tl.tuple, m: tl.tensor, live: tl.tensor) -> tl.tensor:
    return 0 if p.positions is None else tl.load(p.positions + m.to(tl.int64) * s.positions[0], live, 0)


@triton.jit
def _output_at(matrix: tl.tensor, strides: tl.tuple, column: tl.tensor, m: tl.tensor) -> tl.tensor:
    return matrix + m.to(tl.int64) * strides[0] + column.to(tl.int64) * strides[1]


@triton.jit
def load_output_terms(
    p: tl.tuple, s: tl.tuple, column: tl.tensor, m: tl.tensor, live: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """Returns the residual and the output's scale, or 0 for those not in use."""
    residual, out_scale = 0, 0
    if p.residual is not None:
        residual = tl.load(_output_at(p.residual, s.residual, column, m), live & (column < c.columns), 0.0)
    if p.out_scale is not None:
        out_scale = read_scale(p.out_scale, m * 0, live)
    return residual, out_scale


@triton.jit
def _add(y: tl.tensor, term: tl.tensor) -> tl.tensor:
    """y + term. Triton would make a plain sum the start value of a lone dot, which rounds differently."""
    return tl.fma(y, 1.0, term.to(tl.float32))


@triton.jit
def adjust(
    p: tl.tuple,
    y: tl.tensor,
    row_terms: tl.tuple,
    x_scale: tl.tensor | None,
    position: tl.tensor,
    n: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """All that comes before the activation, for the sums of weight rows n."""
    if c.loader.row_scales:
        y *= row_terms[0]
    if x_scale is not None:
        y *= x_scale
    if p.bias is not None:
        y = _add(y, row_terms[1])
    if p.positions is not None:
        steps = ((position.to(tl.int64) + 1) // c.floor_scale).to(tl.float32)
        y *= tl.where(n < c.temperature_columns, tl.fma(tl.log(steps + 1.0), c.attn_scale, 1.0), 1.0)
    return y


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if c.activation == "swiglu":
        opening = _sigmoid(gate)
    elif c.activation == "geglu":
        opening = tl.fma(tl.erf(gate * 0.7071067811865476), 0.5, 0.5)
    elif c.activation == "geglu_tanh":
        opening = _sigmoid(gate * tl.fma(gate * gate, 0.07135481627260025, 1.5957691216057308))
    else:
        gate = tl.where(gate > 7.0, 7.0, gate)
        up = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up)) + 1.0
        opening = _sigmoid(gate * 1.702)
    return gate * opening * up


@triton.jit
def store(
    p: tl.tuple,
    s: tl.tuple,
    y: tl.tensor,
    output_terms: tl.tuple,
    column: tl.tensor,
    m: tl.tensor,
    live: tl.tensor,
    c: tl.constexpr,
) -> None:
    """All that comes after the activation."""
    if p.residual is not None:
        y = _add(y, output_terms[0])
    if p.out_scale is not None:
        y = unscale(y, output_terms[1])
    tl.store(
        _output_at(p.out, s.out, column, m), narrow(y, p.out.dtype.element_ty), live & (column < c.columns)
    )


@triton.jit
def weight_rows(
    tile: tl.tensor, index: tl.tensor, c: tl.constexpr, unit: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the weight row behind each row of a tile, and whether it exists."""
    row, column = weight_row(tile, index, c, unit)
    if c.n % c.block_n == 0:
        return row, tl.full(index.shape, True, tl.int1)
    else:
        return row, column < c.columns // unit


@triton.jit
def _tile_columns(tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    width: tl.constexpr = c.block_n * c.columns // c.n
    return (tile * width + tl.arange(0, width))[:, None]


@triton.jit
def load_terms(
    p: tl.tuple, s: tl.tuple, tile: tl.tensor, m: tl.tensor, live: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """All the operands of a tile's epilogue. Small tiles load them ahead of the main loop."""
    n, exists = weight_rows(tile, tl.arange(0, c.block_n), c)
    row_terms, position = load_row_terms(p, s, n, exists, c), load_positions(p, s, m, live)
    return row_terms, position, load_output_terms(p, s, _tile_columns(tile, c), m[None, :], live[None, :], c)


@triton.jit
def finish(
    p: tl.tuple,
    s: tl.tuple,
    y: tl.tensor,
    terms: tl.tuple,
    x_scale: tl.tensor | None,
    tile: tl.tensor,
    m: tl.tensor,
    live: tl.tensor,
    c: tl.constexpr,
) -> None:
    row_terms, position, output_terms = terms
    scale, bias = row_terms
    row_terms = scale[:, None] if c.loader.row_scales else 0, 0 if p.bias is None else bias[:, None]
    n = (tile * c.block_n + tl.arange(0, c.block_n))[:, None]
    by_token = 0 if p.positions is None else position[None, :]
    y = adjust(p, y, row_terms, None if x_scale is None else x_scale[None, :], by_token, n, c)
    if c.activation is not None:
        paired = tl.permute(tl.reshape(y, [c.block_n // 16, 2, 8, c.block_m]), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(paired, [c.block_n // 2, c.block_m, 2]))
        y = activate(gate, up, c)
    store(p, s, y, output_terms, _tile_columns(tile, c), m[None, :], live[None, :], c)
