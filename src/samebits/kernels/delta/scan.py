"""The recurrence, on some of a head's value columns, whose share of the state stays in registers.

That share is a tuple of tiles [columns, lanes], which cut the key's dimension into runs of up to 32.

Order of summation: a dot with the state goes over the tiles in order by fused multiply-adds, and then over
the lanes by `tree_sum`'s order.
"""

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.delta.sequences import NO_SLOT, is_slot
from samebits.kernels.reductions import log2

STORE = tl.constexpr("{ st.global.f32 [$1], $2; mov.b32 $0, 0; }")


@triton.jit
def _store_as_held(pointers: tl.tensor, values: tl.tensor) -> None:
    """Every thread stores the floats that it has. `tl.store` would first gather them in shared memory."""
    tl.inline_asm_elementwise(STORE, "=r,l,f", [pointers.to(tl.int64), values], tl.int32, False, 1)


@triton.jit
def _first_tile(
    p: tl.tuple, s: tl.tuple, slot: tl.tensor, head: tl.tensor, column: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    rows = p.matrices + slot.to(tl.int64) * s.matrices[0] + (head * c.value_dim + column) * c.key_dim
    return rows[:, None] + tl.arange(0, c.lanes)[None, :]


@triton.jit
def load_state(
    p: tl.tuple,
    s: tl.tuple,
    slot: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    c: tl.constexpr,
) -> tl.tuple:
    """A slot that does not exist gives NaN."""
    absent = tl.where((slot == NO_SLOT) | (slots == 0), 0.0, float("nan"))
    # With no state this loads nothing, but Triton still gives the tiles the layout of a load.
    if p.matrices is None:
        first = p.records + column[:, None] * c.key_dim + tl.arange(0, c.lanes)[None, :]
    else:
        first = _first_tile(p, s, slot, head, column, c)
    state = ()
    for tile in tl.static_range(tl.constexpr(c.key_dim // c.lanes)):
        state = state + (tl.load(first + tile * c.lanes, is_slot(slot, slots), absent),)  # type: ignore[assignment]
    return state


@triton.jit
def store_state(
    p: tl.tuple,
    s: tl.tuple,
    state: tl.tuple,
    slot: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    c: tl.constexpr,
) -> None:
    first = _first_tile(p, s, slot, head, column, c)
    for tile in tl.static_range(tl.constexpr(len(state))):
        tl.store(first + tile * c.lanes, state[tile], is_slot(slot, slots))


@triton.jit
def _load_record(record: tl.tensor, column: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """The query's tiles, the key's tiles, the value, the decay, the rate, and the query times the key."""
    runs = ()
    for tile in tl.static_range(tl.constexpr(2 * c.key_dim // c.lanes)):
        runs = runs + (tl.load(record + tile * c.lanes + tl.arange(0, c.lanes)[None, :]),)  # type: ignore[assignment]
    scalars = record + c.inputs
    value = tl.load(record + 2 * c.key_dim + column)
    return runs + (value, tl.load(scalars), tl.load(scalars + 1), tl.load(scalars + 2))


@triton.jit
def _dot(state: tl.tuple, runs: tl.tuple, first: tl.constexpr) -> tl.tensor:
    """The result is [columns, 1, ..., 1], with an axis for each bit of a lane's number.

    Those axes keep the state's layout. Without them Triton 3.9 gives each thread a copy of every lane.
    """
    total = state[0] * runs[first]
    for tile in tl.static_range(1, tl.constexpr(len(state))):
        total = tl.fma(state[tile], tl.broadcast_to(runs[first + tile], total.shape), total)
    bits: tl.constexpr = log2(total.shape[1])
    total = tl.reshape(total, [total.shape[0]] + [2] * bits)
    for bit in tl.static_range(bits):
        total = tl.sum(total, bits - bit, keep_dims=True)
    return total


@triton.jit
def _step(state: tl.tuple, record: tl.tuple) -> tl.tuple:
    """The state after one token, and its product with the query.

    Both dots are with the old state, so that their reductions overlap.
    """
    tiles: tl.constexpr = len(state)
    value, decay = record[2 * tiles], record[2 * tiles + 1]
    rate, overlap = record[2 * tiles + 2], record[2 * tiles + 3]
    recalled = _dot(state, record, tiles)
    change = (tl.reshape(value, recalled.shape) - recalled * decay) * rate
    read = tl.reshape(_dot(state, record, 0) * decay + change * overlap, value.shape)
    change = tl.broadcast_to(change, [value.shape[0]] + [2] * log2(state[0].shape[1]))
    change = tl.reshape(change, state[0].shape)
    new = ()
    for tile in tl.static_range(tiles):
        key = tl.broadcast_to(record[tiles + tile], change.shape)
        new = new + (tl.fma(change, key, state[tile] * decay),)  # type: ignore[assignment]
    return new, read


@triton.jit
def scan(
    p: tl.tuple,
    state: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    c: tl.constexpr,
) -> tl.tuple:
    """The state after `count` tokens from token `first` of the batch.

    It loads `c.in_flight` records at a time. Loading each one ahead would gain nothing, since ptxas counts
    all of a loop's loads on one scoreboard, and so waits for the latest.
    """
    stride: tl.constexpr = c.value_heads * c.record
    records = p.records + (first * c.value_heads + head) * c.record
    for start in range(0, count, c.in_flight):
        held = ()
        for place in tl.static_range(tl.constexpr(c.in_flight)):
            at = tl.minimum(start + place, count - 1).to(tl.int64)
            held = held + (_load_record(records + at * stride, column, c),)  # type: ignore[assignment]
        if c.prefetched:
            soon = start + c.prefetched + tl.arange(0, 4)
            wanted = (soon < count) & (soon < start + c.prefetched + c.in_flight)
            pdl.prefetch(records + soon.to(tl.int64) * stride, tl.where(wanted, c.record, 0), c)
        for place in tl.static_range(tl.constexpr(c.in_flight)):
            if start + place < count:
                state, read = _step(state, held[place])
                if p.reads is not None:
                    row = (first + start + place) * c.value_heads + head
                    _store_as_held(p.reads + row * c.value_dim + column, read)
    return state
