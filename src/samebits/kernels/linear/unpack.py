"""The 16-bit values of a tiled weight as a plain matrix, for calls that its own kernels do not serve."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.linear.fragments import PLANE_WORDS, RUN, UNIT
from samebits.kernels.linear.side import load_side, load_table_plane

ROWS, RUNS = tl.constexpr(8), tl.constexpr(4)


class UnpackArgs(NamedTuple):
    weight: Any
    weight_side: Any
    weight_table: Any
    rows: Any  # those to unpack, or None for all
    out: Any  # contiguous [rows, runs x 128]


@dataclass(frozen=True)
class UnpackConfig:
    runs: int
    loader: Any
    pdl: bool


@triton.jit(do_not_specialize=["count"])
def unpack_kernel(p: UnpackArgs, s: tl.tuple, count: tl.int32, c: tl.constexpr) -> None:
    """A block takes a few runs of a few of `count` rows. Those of a stack count each matrix's padding too."""
    pdl.release(c)
    pdl.wait(c)
    across: tl.constexpr = triton.cdiv(c.runs, RUNS)
    index = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    run = tl.program_id(0) % across * RUNS + tl.arange(0, RUNS)[:, None, None]
    word, live = tl.arange(0, PLANE_WORDS)[None, None, :], (index < count) & (run < c.runs)
    n = index if p.rows is None else tl.load(p.rows + index * s.rows[0], index < count, 0).to(tl.int64)
    unit, row = n // UNIT, (n % UNIT).to(tl.int32)
    planes: tl.tuple = ()
    for plane in tl.static_range(tl.constexpr(c.loader.planes)):
        at = (((unit * c.runs + run) * c.loader.planes + plane) * UNIT + row) * PLANE_WORDS
        planes += (tl.load(p.weight + at + word, live, 0),)
    side = load_side(p, tl.where(index < count, unit, 0), row, run, c)
    planes += load_table_plane(p, side, run, word, c)
    values = c.loader.decode(planes, side, word, p.out.dtype.element_ty, c)
    words = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    ordered = tl.permute(tl.reshape(words, [RUNS, ROWS, 4, 4, 4]), (0, 1, 3, 4, 2))
    out = p.out.to(tl.pointer_type(tl.int32)) + (index * c.runs + run) * (RUN // 2)
    tl.store(out + tl.arange(0, RUN // 2)[None, None, :], tl.reshape(ordered, [RUNS, ROWS, RUN // 2]), live)
