"""The short convolution, and all else that goes into a token's record.

Order of summation: taps are added from the oldest token's, and a head's columns by `tree_sum`.
"""

import triton
import triton.language as tl

from samebits import delta_args
from samebits.kernels import pdl
from samebits.kernels.delta.sequences import is_slot
from samebits.kernels.reductions import tree_sum
from samebits.kernels.softplus import softplus

UNIT_EPS = tl.constexpr(delta_args.UNIT_EPS)
# A head's three parts.
QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.constexpr_function
def _width(part: int, c: object) -> int:
    return c.value_dim if part == VALUE else c.key_dim  # type: ignore[attr-defined]


@triton.jit
def _first_channel(head: tl.tensor, part: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    own = head if part == VALUE else head // (c.value_heads // c.key_heads)
    return own * _width(part, c) + part * c.key_heads * c.key_dim


@triton.jit
def _history_of(p: tl.tuple, s: tl.tuple, slot: tl.tensor, head: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return p.history + slot.to(tl.int64) * s.history[0] + head * ((c.taps - 1) * c.inputs)


@triton.jit
def _inputs(
    p: tl.tuple,
    s: tl.tuple,
    sequence: tl.tuple,
    slots: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    part: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """A part of the sequence's tokens `at`, before the convolution. Those below 0 come from its history."""
    first, count, source, _ = sequence
    column, at = tl.arange(0, _width(part, c))[None, :], at[:, None]
    channel = (_first_channel(head, part, c) + column).to(tl.int64)
    x = tl.load(p.qkv + (first + at) * s.qkv[0] + channel * s.qkv[1], (at >= 0) & (at < count), 0.0)
    if p.history is not None:
        kept = _history_of(p, s, source, head, c) + (at + c.taps - 1) * c.inputs + part * c.key_dim
        x = tl.where(at < 0, tl.load(kept + column, (at < 0) & is_slot(source, slots), 0.0), x)
    return x


@triton.jit
def _convolved(
    p: tl.tuple,
    s: tl.tuple,
    sequence: tl.tuple,
    slots: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    part: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    channel = _first_channel(head, part, c) + tl.arange(0, _width(part, c))[None, :]
    total = tl.zeros([at.shape[0], _width(part, c)], tl.float32)
    for tap in tl.static_range(tl.constexpr(c.taps)):
        x = _inputs(p, s, sequence, slots, head, at + (tap + 1 - c.taps), part, c)
        weight = tl.load(p.conv + channel * s.conv[0] + tap * s.conv[1])
        total = tl.fma(x.to(tl.float32), tl.broadcast_to(weight.to(tl.float32), x.shape), total)
    return total * tl.sigmoid(total)


@triton.jit
def _with_length(x: tl.tensor, length: tl.constexpr) -> tl.tensor:
    return x * tl.div_rn(length, tl.sqrt_rn(tree_sum(x * x) + UNIT_EPS))[:, None]


@triton.jit
def prefetch_weights(p: tl.tuple, s: tl.tuple, head: tl.tensor, c: tl.constexpr) -> None:
    for part in tl.static_range(3):
        pdl.prefetch(p.conv + _first_channel(head, part, c) * s.conv[0], _width(part, c) * s.conv[0], c)
    pdl.prefetch(p.a_log, c.value_heads * s.a_log[0], c)
    pdl.prefetch(p.dt_bias, c.value_heads * s.dt_bias[0], c)
    pdl.prefetch(p.norm, c.value_dim * s.norm[0], c)


@triton.jit
def prefetch_history(
    p: tl.tuple, s: tl.tuple, source: tl.tensor, slots: tl.tensor, head: tl.tensor, c: tl.constexpr
) -> None:
    size = tl.where(is_slot(source, slots), (c.taps - 1) * c.inputs, 0)
    pdl.prefetch(_history_of(p, s, source, head, c), size, c)


@triton.jit
def write_records(
    p: tl.tuple,
    s: tl.tuple,
    sequence: tl.tuple,
    slots: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Those of the `c.tile` tokens from the sequence's token `start`."""
    at = start + tl.arange(0, c.tile)
    token, live = sequence[0] + at, at < sequence[1]
    a = tl.load(p.a + token * s.a[0] + head * s.a[1], live, 0.0).to(tl.float32)
    b = tl.load(p.b + token * s.b[0] + head * s.b[1], live, 0.0).to(tl.float32)
    speed = tl.exp(tl.load(p.a_log + head * s.a_log[0]).to(tl.float32))
    step = softplus(a + tl.load(p.dt_bias + head * s.dt_bias[0]).to(tl.float32))
    q = _convolved(p, s, sequence, slots, head, at, QUERY, c)
    k = _convolved(p, s, sequence, slots, head, at, KEY, c)
    v = _convolved(p, s, sequence, slots, head, at, VALUE, c)
    q, k = _with_length(q, c.query_length), _with_length(k, 1.0)

    record = p.records + (token * c.value_heads + head) * c.record
    keys = record[:, None] + tl.arange(0, c.key_dim)[None, :]
    tl.store(keys, q, live[:, None])
    tl.store(keys + c.key_dim, k, live[:, None])
    tl.store(record[:, None] + 2 * c.key_dim + tl.arange(0, c.value_dim)[None, :], v, live[:, None])
    tl.store(record + c.inputs, tl.exp(-speed * step), live)
    tl.store(record + c.inputs + 1, tl.sigmoid(b), live)
    tl.store(record + c.inputs + 2, tree_sum(q * k), live)


@triton.jit
def write_history(
    p: tl.tuple,
    s: tl.tuple,
    sequence: tl.tuple,
    slots: tl.tensor,
    head: tl.tensor,
    saves: tl.tuple,
    c: tl.constexpr,
) -> None:
    """`saves` has a (count, slot) for each state that is kept. Any of those slots may be the source."""
    row = tl.arange(0, c.history_rows)
    rows = ()
    for save in tl.static_range(tl.constexpr(len(saves))):
        for part in tl.static_range(3):
            at = saves[save][0] + (1 - c.taps) + row
            rows = rows + (_inputs(p, s, sequence, slots, head, at, part, c),)  # type: ignore[assignment]
    tl.debug_barrier()
    for save in tl.static_range(tl.constexpr(len(saves))):
        slot = saves[save][1]
        kept = _history_of(p, s, slot, head, c) + row[:, None] * c.inputs
        live = (row[:, None] < c.taps - 1) & is_slot(slot, slots)
        for part in tl.static_range(3):
            column = tl.arange(0, _width(part, c))[None, :] + part * c.key_dim
            tl.store(kept + column, rows[3 * save + part], live)
