"""What `linear` does with a finished [weight rows, tokens] tile of sums, in float32 and in this order:
scales, bias, temperature, gated activation, residual, output scale, and one rounding.
"""

import triton
import triton.language as tl

from samebits.kernels.conversions import narrow, read_scale, unscale


@triton.jit
def weight_rows(
    tile: tl.tensor, index: tl.tensor, c: tl.constexpr, unit: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """The weight row behind each row of a tile, and whether it exists. Both count `unit` rows as one.

    A gated tile alternates 8 gate rows with their 8 up rows, which puts each pair in one thread.
    """
    if c.activation is None:
        column = tile * (c.block_n // unit) + index
        row = column
    else:
        run: tl.constexpr = 8 // unit
        column = tile * (c.block_n // unit // 2) + index // (2 * run) * run + index % run
        row = column + index // run % 2 * (c.columns // unit)
    if c.n % c.block_n == 0:
        return row, tl.full(index.shape, True, tl.int1)
    else:
        return row, column < c.columns // unit


@triton.jit
def _output_tile(
    matrix: tl.tensor, strides: tl.tuple, tile: tl.tensor, m: tl.tensor, live: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers into a matrix shaped like the output, as [columns, tokens], and their mask."""
    width: tl.constexpr = c.block_n * c.columns // c.n
    column = tile * width + tl.arange(0, width)
    pointers = matrix + m.to(tl.int64)[None, :] * strides[0] + column.to(tl.int64)[:, None] * strides[1]
    return pointers, live[None, :] & (column < c.columns)[:, None]


@triton.jit
def load_terms(
    p: tl.tuple, s: tl.tuple, tile: tl.tensor, m: tl.tensor, live: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """The epilogue's operands, 0 for those not in use. Small tiles fetch them ahead of the main loop."""
    n, exists = weight_rows(tile, tl.arange(0, c.block_n), c)
    weight_scale, bias, position, residual, out_scale = 0, 0, 0, 0, 0
    if c.loader.row_scales:
        weight_scale = read_scale(p.weight_scale, n * s.weight_scale[0], exists)
    if p.bias is not None:
        bias = tl.load(p.bias + n * s.bias[0], exists, 0.0)
    if p.positions is not None:
        position = tl.load(p.positions + m.to(tl.int64) * s.positions[0], live, 0)
    if p.residual is not None:
        pointers, mask = _output_tile(p.residual, s.residual, tile, m, live, c)
        residual = tl.load(pointers, mask, 0.0)
    if p.out_scale is not None:
        out_scale = read_scale(p.out_scale, m * 0, live)
    return weight_scale, bias, position, residual, out_scale


@triton.jit
def _add(y: tl.tensor, term: tl.tensor) -> tl.tensor:
    """y + term. Triton would make a plain sum the start value of a lone dot, which rounds differently."""
    return tl.fma(y, 1.0, term.to(tl.float32))


@triton.jit
def _gate(y: tl.tensor, c: tl.constexpr) -> tl.tensor:
    pairs = tl.permute(tl.reshape(y, [c.block_n // 16, 2, 8, c.block_m]), (0, 2, 3, 1))
    gate, up = tl.split(tl.reshape(pairs, [c.block_n // 2, c.block_m, 2]))
    if c.activation == "swiglu":
        opening = tl.sigmoid(gate)
    elif c.activation == "geglu":
        opening = tl.fma(tl.erf(gate * 0.7071067811865476), 0.5, 0.5)
    elif c.activation == "geglu_tanh":
        opening = tl.sigmoid(gate * tl.fma(gate * gate, 0.07135481627260025, 1.5957691216057308))
    else:
        gate = tl.where(gate > 7.0, 7.0, gate)
        up = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up)) + 1.0
        opening = tl.sigmoid(gate * 1.702)
    return gate * opening * up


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
    weight_scale, bias, position, residual, out_scale = terms
    if c.loader.row_scales:
        y *= weight_scale[:, None]
    if x_scale is not None:
        y *= x_scale[None, :]
    if p.bias is not None:
        y = _add(y, bias[:, None])
    if p.positions is not None:
        steps = ((position.to(tl.int64) + 1) // c.floor_scale).to(tl.float32)
        scaled = tile * c.block_n + tl.arange(0, c.block_n) < c.temperature_columns
        y *= tl.where(scaled[:, None], tl.fma(tl.log(steps + 1.0), c.attn_scale, 1.0)[None, :], 1.0)
    if c.activation is not None:
        y = _gate(y, c)
    if p.residual is not None:
        y = _add(y, residual)
    if p.out_scale is not None:
        y = unscale(y, out_scale[None, :])
    pointers, mask = _output_tile(p.out, s.out, tile, m, live, c)
    tl.store(pointers, narrow(y, p.out.dtype.element_ty), mask)
