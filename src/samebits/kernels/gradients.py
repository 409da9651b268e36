"""The element-wise steps of the backward pass, each in one pass over memory and in float32.

Gradients are outside the contract, so these may sum in any order. Only `gate_kernel` belongs to the forward
pass. Every matrix has contiguous rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.linear.epilogue import activate

# The columns of one row that a block takes.
BLOCK = tl.constexpr(1024)
# In float32, the exponential of this is 0. Holding a log-probability above it keeps 0 x -inf out of a sum.
LEAST_LOGPROB = tl.constexpr(-200.0)


@dataclass(frozen=True)
class GradientConfig:
    columns: int = 0
    activation: str | None = None
    eps: float = 0.0
    block_m: int = 1
    pdl: bool = False


class GateArgs(NamedTuple):
    sums: Any  # [rows, 2 x columns], gate columns first
    out: Any  # [rows, columns]
    kept: Any  # a narrower copy of the sums, or None


class GateGradientArgs(NamedTuple):
    sums: Any
    d_out: Any
    d_sums: Any


class NormGradientArgs(NamedTuple):
    x: Any
    weight: Any
    d_out: Any
    d_x: Any
    d_weights: Any  # a row for each block, which the caller adds up


class LogitsGradientArgs(NamedTuple):
    logits: Any
    tokens: Any
    terms: Any  # the five numbers of each row: see `logits_gradient_kernel`
    d_logits: Any


@triton.jit
def _place(columns: tl.tensor) -> tl.tuple:
    """Returns this block's row, its columns, and which of them exist."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64), column, column < columns


@triton.jit
def _load(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(at, live, 0.0).to(tl.float32)


@triton.jit
def _store(at: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    tl.store(at, value.to(at.dtype.element_ty), live)


@triton.jit
def gate_kernel(p: GateArgs, s: tl.tuple, c: tl.constexpr) -> None:
    """From float32 sums, this gives the bits of the activation that `linear` fuses, whose code it shares."""
    row, column, live = _place(c.columns)
    sums = p.sums + row * s.sums[0] + column
    gate, up = _load(sums, live), _load(sums + c.columns, live)
    _store(p.out + row * s.out[0] + column, activate(gate, up, c), live)
    if p.kept is not None:
        kept = p.kept + row * s.kept[0] + column
        _store(kept, gate, live)
        _store(kept + c.columns, up, live)


@triton.jit
def _opening(gate: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Returns what an activation multiplies `gate * up` by, and its derivative."""
    if c.activation == "geglu":
        opening = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        return opening, 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    else:
        linear: tl.constexpr = (
            1.0 if c.activation == "swiglu" else 1.702 if c.activation == "swiglu_oss" else 1.5957691216057308
        )
        cubic: tl.constexpr = 0.07135481627260025 if c.activation == "geglu_tanh" else 0.0
        opening = 1 / (1 + tl.exp(-gate * (linear + cubic * gate * gate)))
        return opening, opening * (1 - opening) * (linear + 3 * cubic * gate * gate)


@triton.jit
def gate_gradient_kernel(p: GateGradientArgs, s: tl.tuple, c: tl.constexpr) -> None:
    row, column, live = _place(c.columns)
    sums = p.sums + row * s.sums[0] + column
    gate, up = _load(sums, live), _load(sums + c.columns, live)
    d_out = _load(p.d_out + row * s.d_out[0] + column, live)
    d_gate, d_up = d_out, d_out
    if c.activation == "swiglu_oss":
        d_gate, d_up = tl.where(gate > 7.0, 0.0, d_out), tl.where(tl.abs(up) > 7.0, 0.0, d_out)
        gate, up = tl.minimum(gate, 7.0), tl.minimum(tl.maximum(up, -7.0), 7.0) + 1.0
    opening, slope = _opening(gate, c)
    d_sums = p.d_sums + row * s.d_sums[0] + column
    _store(d_sums, d_gate * up * (opening + gate * slope), live)
    _store(d_sums + c.columns, d_up * gate * opening, live)


@triton.jit(do_not_specialize=["rows"])
def norm_gradient_kernel(p: NormGradientArgs, s: tl.tuple, rows: tl.tensor, c: tl.constexpr) -> None:
    """The blocks take tiles of `block_m` whole rows in turn."""
    width: tl.constexpr = triton.next_power_of_2(c.columns)
    height: tl.constexpr = c.block_m
    column = tl.arange(0, width)[None, :]
    exists = column < c.columns
    weight = _load(p.weight + column, exists)
    d_weight = tl.zeros([height, width], tl.float32)
    for first in range(tl.program_id(0) * height, rows, tl.num_programs(0) * height):
        row = (first + tl.arange(0, height)).to(tl.int64)[:, None]
        live = (row < rows) & exists
        x, d_out = _load(p.x + row * s.x[0] + column, live), _load(p.d_out + row * s.d_out[0] + column, live)
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / c.columns) + c.eps)
        unit, d_unit = tl.where(live, x * rstd, 0.0), d_out * weight
        along = tl.sum(d_unit * unit, 1, keep_dims=True) * (1.0 / c.columns)
        _store(p.d_x + row * s.d_x[0] + column, (d_unit - unit * along) * rstd, live)
        d_weight += d_out * unit
    d_weights = p.d_weights + tl.program_id(0) * s.d_weights[0] + column
    tl.store(d_weights, tl.sum(d_weight, 0, keep_dims=True), exists)


@triton.jit
def logits_gradient_kernel(p: LogitsGradientArgs, s: tl.tuple, columns: tl.tensor, c: tl.constexpr) -> None:
    """A row's terms are (scale, lse, chosen, flat, slope), and its log-probabilities `logits * scale - lse`.

    A logit's gradient is `chosen` if it is the row's token, less `probability * (flat + slope * logprob)`.
    """
    row, column, live = _place(columns)
    terms = p.terms + row * s.terms[0]
    logits = _load(p.logits + row * s.logits[0] + column, live)
    logprob = logits * tl.load(terms) - tl.load(terms + 1)
    logprob = tl.where(logprob < LEAST_LOGPROB, LEAST_LOGPROB, logprob)
    chosen = tl.where(column == tl.load(p.tokens + row), tl.load(terms + 2), 0.0)
    gradient = chosen - tl.exp(logprob) * (tl.load(terms + 3) + tl.load(terms + 4) * logprob)
    _store(p.d_logits + row * s.d_logits[0] + column, gradient, live)
