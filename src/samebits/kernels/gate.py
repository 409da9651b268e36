"""An elementwise gate: x times the sigmoid of its gate, or times the gate's GELU in the tanh form."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.linear.epilogue import activate

BLOCK = tl.constexpr(1024)


class GateArgs(NamedTuple):
    x: Any  # [T, H, D], as are the others
    gate: Any
    out: Any  # contiguous


@dataclass(frozen=True)
class GateConfig:
    heads: int
    width: int
    activation: str | None  # one of `linear`'s, or None for the sigmoid
    pdl: bool


@triton.jit
def gate_kernel(p: GateArgs, s: tl.tuple, c: tl.constexpr) -> None:
    """Axis 0 counts the tokens, and axis 1 the blocks of their columns."""
    pdl.release(c)
    pdl.wait(c)
    token, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, column, live = place // c.width, place % c.width, place < c.heads * c.width
    x = tl.load(p.x + token * s.x[0] + head * s.x[1] + column * s.x[2], live, 0.0)
    gate = tl.load(p.gate + token * s.gate[0] + head * s.gate[1] + column * s.gate[2], live, 0.0)
    if c.activation is None:
        out = x.to(tl.float32) * tl.sigmoid(gate.to(tl.float32))
    else:
        out = activate(gate.to(tl.float32), x.to(tl.float32), c)
    tl.store(p.out + token * (c.heads * c.width) + place, out.to(x.dtype), live)
