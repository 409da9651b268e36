"""The gates on a mixer's output. The norm of a head adds its squares by `tree_sum`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.reductions import tree_sum

BLOCK = tl.constexpr(1024)


class GateArgs(NamedTuple):
    x: Any  # [T, H, D], as are the others
    gate: Any
    out: Any  # contiguous


@dataclass(frozen=True)
class GateConfig:
    heads: int
    width: int
    pdl: bool


@triton.jit
def write_output(
    p: tl.tuple, s: tl.tuple, first: tl.tensor, count: tl.tensor, head: tl.tensor, c: tl.constexpr
) -> None:
    """The norm of each read times the SiLU of its gate, for up to `c.tile` of `count` tokens from `first`."""
    at, column = tl.arange(0, c.tile)[:, None], tl.arange(0, c.value_dim)[None, :]
    token, live = first + at, at < count
    place = (token * c.value_heads + head) * c.value_dim + column
    read = tl.load(p.reads + place, live, 0.0)
    channel = (head * c.value_dim + column).to(tl.int64)
    gate = tl.load(p.gate + token * s.gate[0] + channel * s.gate[1], live, 0.0).to(tl.float32)
    weight = tl.load(p.norm + column * s.norm[0]).to(tl.float32)
    scale = tl.div_rn(1.0, tl.sqrt_rn(tree_sum(read * read) * (1.0 / c.value_dim) + c.eps))
    out = read * scale[:, None] * weight * (gate * tl.sigmoid(gate))
    tl.store(p.out + place, out.to(p.out.dtype.element_ty), live)


@triton.jit
def gate_kernel(p: GateArgs, s: tl.tuple, c: tl.constexpr) -> None:
    """x times the sigmoid of its gate. Axis 0 counts the tokens, and axis 1 the blocks of their columns."""
    pdl.release(c)
    pdl.wait(c)
    token, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, column, live = place // c.width, place % c.width, place < c.heads * c.width
    x = tl.load(p.x + token * s.x[0] + head * s.x[1] + column * s.x[2], live, 0.0)
    gate = tl.load(p.gate + token * s.gate[0] + head * s.gate[1] + column * s.gate[2], live, 0.0)
    out = x.to(tl.float32) * tl.sigmoid(gate.to(tl.float32))
    tl.store(p.out + token * (c.heads * c.width) + place, out.to(x.dtype), live)
