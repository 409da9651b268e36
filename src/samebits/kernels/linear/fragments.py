"""From the stored words of a tiled format (see `formats/tiled.py`) to a tensor-core operand, in registers."""

import triton
import triton.language as tl

from samebits.kernels.gluon import gl, gluon
from samebits.kernels.linear.epilogue import weight_row

RUN, UNIT = tl.constexpr(128), tl.constexpr(8)
PLANE_WORDS = tl.constexpr(16)


@triton.jit
def find_rows(tile: tl.tensor, index: tl.tensor, expert: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Returns the unit of each of a tile's rows, and its row there. A row past the end reads the last one."""
    n, _ = weight_row(tile, index, c)
    if c.n % c.block_rows != 0:
        n = tl.minimum(n, c.n - 1)
    return tl.cast(expert, tl.int64) * (triton.cdiv(c.n, 2 * UNIT) * 2) + (n >> 3), n & UNIT - 1


@triton.jit
def input_rows(p: tl.tuple, s: tl.tuple, m: tl.tensor) -> tl.tensor:
    """Where rows m of x begin. The arithmetic tells Triton that their stride is a multiple of 8."""
    return p.x + m.to(tl.int64) * (s.x[0] // 8 * 8)


@gluon.constexpr_function
def plane_layout(segments: int, rows: int, row_warps: int) -> gl.DistributedLinearLayout:
    """For words [segments, rows, 16], or with no segments [rows, 16], in the threads that multiply them."""

    def powers(low: int, high: int) -> list[int]:
        return [1 << bit for bit in range(low.bit_length() - 1, high.bit_length() - 1)]

    def bases(*listed: tuple[int, int, int]) -> list[list[int]]:
        return [list(basis[0 if segments else 1 :]) for basis in listed]

    registers = bases((0, 0, 1), (0, 0, 2), (0, 8, 0), *((0, row, 0) for row in powers(16 * row_warps, rows)))
    lanes = bases((0, 0, 4), (0, 0, 8), (0, 1, 0), (0, 2, 0), (0, 4, 0))
    warps = bases(
        *((0, row, 0) for row in powers(16, 16 * row_warps)), *((s, 0, 0) for s in powers(1, segments or 1))
    )
    return gl.DistributedLinearLayout(registers, lanes, warps, [], bases((segments, rows, 16))[0])


@gluon.jit
def as_operand(planes: tl.tuple, dtype: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Four planes of pairs [..., W] as the values [..., 8 W] of their run. No value leaves its register."""
    shape: gl.constexpr = planes[0].shape[:-1]
    columns: gl.constexpr = 8 * planes[0].shape[-1]
    words = gl.join(gl.join(planes[0], planes[2]), gl.join(planes[1], planes[3]))
    halves = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [gl.join(words, words)], dtype.value, True, 2
    )
    # The axes are rows, t, r, j and a pair's half. Columns count r, then j, then t.
    ordered = gl.permute(
        gl.reshape(halves, [halves.numel // columns, 4, columns // 32, 4, 2]), [0, 2, 3, 1, 4]
    )
    return gl.convert_layout(gl.reshape(ordered, shape + [columns]), layout, assert_trivial=True)


@gluon.jit
def split_gates(sums: gl.tensor, c: gl.constexpr) -> tl.tuple:
    """Sums [..., rows, tokens] as a tuple: of themselves, or of their gate rows and their up rows."""
    if c.activation is None:
        return (sums,)
    else:
        tokens: gl.constexpr = sums.shape[-1]
        paired = gl.permute(gl.reshape(sums, [sums.numel // tokens // 16, 2, 8, tokens]), [0, 2, 3, 1])
        gate, up = gl.split(gl.reshape(paired, sums.shape[:-2] + [sums.shape[-2] // 2, tokens, 2]))
        return gate, up
