"""Folding stored softmax states: those of attention's lanes, and a caller's in `merge_states`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.attention_args import AttentionArgs
from samebits.kernels import pdl
from samebits.kernels.attention.batch import BatchSizes, confirm_token, locate, position_of, unpack
from samebits.kernels.attention.cache import head_start, head_tile, load_heads, store_heads
from samebits.kernels.attention.key_lanes import TILE, in_lane
from samebits.kernels.attention.query_tiles import visible
from samebits.kernels.attention.softmax_state import (
    LN_2,
    LOG2_E,
    SoftmaxState,
    empty,
    flag_broken,
    fold,
    mean,
    whole,
)
from samebits.kernels.conversions import narrow, read_scale, unscale
from samebits.kernels.layouts import filled_like, for_storing

# Beside its acc, a stored state has so many words for row_max and row_sum.
STATE_EXTRA = tl.constexpr(4)
# The bits of a row_max of -inf and a row_sum of 0.
NO_KEYS = tl.constexpr(0xFF800000)


@dataclass(frozen=True)
class FoldConfig:
    """The config of `merge_kernel`. All but the last three fields are copied from `AttentionConfig`."""

    kv_heads: int
    group: int
    dv: int
    lanes: int
    causal: bool
    window: int | None
    chunk: int | None
    mask_words: int
    v_by_token: bool
    pdl: bool
    parts: int
    block_m: int
    slots: int
    settled: bool  # no kernel in flight writes the inputs, so they may be loaded ahead of the PDL wait


@triton.jit
def state_at(
    p: tl.tuple, b: tl.tuple, kv_head: tl.tensor, lane: tl.tensor, row: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """Return the addresses of a state's acc, and of its row_max and row_sum.

    The scratch has every acc, as [Hkv, slots, T x group, Dv], and then the rest. So no acc shares a sector.
    """
    rows = b.tokens * c.group
    index = (kv_head * b.slots + lane) * rows + row
    rest = (p.states + c.kv_heads * b.slots * rows * c.dv).to(tl.pointer_type(tl.uint64))
    return p.states + index * c.dv, rest + index


@triton.jit
def store_state(
    at: tl.tuple, state: tl.tuple, live: tl.tensor, c: tl.constexpr, first: tl.constexpr = 0
) -> None:
    """Store a lane's state from column `first` on, marked to stay in L2 while the keys stream past."""
    acc = whole(state.acc)
    pointers, mask = head_tile(at[0] + first, 1, live, min(c.dv - first, acc.shape[1]), acc.shape[1])
    tl.store(pointers, acc, mask, eviction_policy="evict_last")
    if first == 0:
        row_max, row_sum = (
            state.row_max.to(tl.uint32, bitcast=True),
            state.row_sum.to(tl.uint32, bitcast=True),
        )
        both = row_max.to(tl.uint64) | row_sum.to(tl.uint64) << 32
        tl.store(at[1], both, live, eviction_policy="evict_last")


@triton.jit
def load_state(at: tl.tuple, live: tl.tensor, c: tl.constexpr) -> tl.tuple:
    both = tl.load(at[1], live, NO_KEYS)
    row_max = both.to(tl.uint32).to(tl.float32, bitcast=True)
    row_sum = (both >> 32).to(tl.uint32).to(tl.float32, bitcast=True)
    return SoftmaxState(row_max, row_sum, (load_heads(at[0], 1, live, c.dv, 16 * c.parts),))


@triton.jit
def resume_state(at: tl.tuple, rows: tl.tuple, lane: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Load a lane's stored state. It is empty in the rows for which no earlier pass stored one."""
    return load_state(at, rows.live & in_lane(lane, rows.done_low, rows.done_high, c), c)


@triton.jit
def load_epilogue(p: tl.tuple, s: tl.tuple, head: tl.tensor, live: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Load the sink, V's scale and the output's scale for `finish`. Each is 1 if it is not in use."""
    sink, v_scale, out_scale = 1.0, 1.0, 1.0
    if p.sinks is not None:
        sink = tl.load(p.sinks + head * s.sinks[0], live, 0.0).to(tl.float32)
    if p.v_scale is not None and not c.v_by_token:
        v_scale = read_scale(p.v_scale, head // c.group * s.v_scale[2], live)
    if p.out_scale is not None:
        out_scale = read_scale(p.out_scale, head * 0, live)
    return sink, v_scale, out_scale


@triton.jit
def finish(
    p: tl.tuple,
    s: tl.tuple,
    state: tl.tuple,
    epilogue: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    broken: tl.tensor,
    c: tl.constexpr,
    first: tl.constexpr = 0,
) -> None:
    """Write the output and lse of a state that has all its keys. Its acc starts at column `first`."""
    sink, v_scale, out_scale = epilogue
    if p.sinks is not None:
        # The sink is one more key, whose value is zero.
        score, one = sink * LOG2_E, filled_like(sink, 1.0)
        state = fold(state, SoftmaxState(score, one, [filled_like(x, 0.0) for x in state.acc]))
    row_sum = flag_broken(state.row_sum, broken)
    out = mean(SoftmaxState(state.row_max, row_sum, state.acc), v_scale)
    if p.out_scale is not None:
        out = unscale(out, out_scale[:, None])
    starts = head_start(p.out, s.out, token, head) + tl.cast(first, tl.int64) * s.out[2]
    out, starts, stored = for_storing(narrow(out, p.out.dtype.element_ty), starts, live)
    store_heads(starts, s.out[2], out, stored, min(c.dv - first, out.shape[1]))
    if p.lse is not None and first == 0:
        lse = (state.row_max + tl.log2(row_sum)) * LN_2
        tl.store(p.lse + token.to(tl.int64) * (c.kv_heads * c.group) + head, lse, live)


class Query(NamedTuple):
    """A block's token, which sees the keys from `low` up to `high`."""

    sequence: Any
    token: Any
    exists: Any
    low: Any
    high: Any
    broken: Any


@triton.jit
def _query_of(
    p: tl.tuple, s: tl.tuple, owner: tl.tuple, index: tl.tensor, stale: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    token, exists = owner.first + index, index < owner.tokens
    low, high = visible(owner, position_of(p, s, owner, token, stale, c), c)
    return Query(owner.sequence, token, exists, low, tl.where(exists, high, 0), owner.length < 0)


@triton.jit
def _find_query(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, tile: tl.tensor, stale: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    owner, index = locate(p, s, b, tile, 1, 1, stale, c)
    return _query_of(p, s, owner, index, stale, c)


@triton.jit
def _state_of(
    p: tl.tuple, b: tl.tuple, query: tl.tuple, head: tl.tensor, lane: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    real = tl.minimum(head, c.kv_heads * c.group - 1)
    return state_at(p, b, real // c.group, lane, query.token * c.group + real % c.group, c)


@triton.jit
def _load_lane(at: tl.tuple, query: tl.tuple, lane: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Load a lane's stored state, or return an empty one if the query has no key there."""
    if c.window is None and c.chunk is None:
        stored = lane < tl.cdiv(query.high, TILE)
    else:
        stored = in_lane(lane, query.low, query.high, c)
    return load_state(at, tl.broadcast_to(stored, [c.block_m]), c)


@triton.jit
def merge_kernel(p: AttentionArgs, s: tl.tuple, sizes: BatchSizes, c: tl.constexpr) -> None:
    """Fold the lanes of one token and `block_m` heads in order, of which there are at most `slots`.

    Unless the inputs are `settled`, what is read ahead of the PDL wait is only a guess at which states to
    load. It is read again while they are on their way, and if it was stale the lanes are folded again.
    """
    b = unpack(sizes)
    pdl.release(c)
    heads: tl.constexpr = c.kv_heads * c.group
    blocks: tl.constexpr = triton.cdiv(heads, c.block_m)
    index, head = tl.program_id(0) // blocks, tl.program_id(0) % blocks * c.block_m + tl.arange(0, c.block_m)
    guess = _find_query(p, s, b, index, not c.settled, c)
    at, rows = _state_of(p, b, guess, head, 0, c), b.tokens * c.group
    if c.settled:
        query, epilogue = guess, load_epilogue(p, s, head, head < heads, c)
    pdl.wait(c)
    states: tl.tuple = ()
    for lane in tl.static_range(tl.constexpr(c.slots)):
        states += (_load_lane(at, guess, lane, c),)
        at = at[0] + rows * c.dv, at[1] + rows
    if not c.settled:
        epilogue = load_epilogue(p, s, head, head < heads, c)
        owner, place, confirmed = confirm_token(p, s, b, index, guess.sequence, c)
        query = _query_of(p, s, owner, tl.where(confirmed, place, owner.tokens), False, c)
    token, live = query.token + head * 0, (head < heads) & query.exists
    total = empty(c.block_m, max(triton.next_power_of_2(c.dv), 16 * c.parts))
    for lane in tl.static_range(len(states)):
        # Triton 3.6 drops the field names of a tuple that is appended to another.
        row_max, row_sum, acc = states[lane]
        total = fold(total, SoftmaxState(row_max, row_sum, acc))
    finish(p, s, total, epilogue, token, head, live, query.broken, c)
    if not c.settled:
        if ~confirmed | (query.token != guess.token) | (query.low != guess.low) | (query.high != guess.high):
            query = _find_query(p, s, b, index, False, c)
            token, live = query.token + head * 0, (head < heads) & query.exists
            again = empty(c.block_m, max(triton.next_power_of_2(c.dv), 16 * c.parts))
            for slot in range(c.slots):
                again = fold(again, _load_lane(_state_of(p, b, query, head, slot, c), query, slot, c))
            # Other threads may have stored these elements the first time.
            tl.debug_barrier()
            finish(p, s, again, epilogue, token, head, live, query.broken, c)


class MergeArgs(NamedTuple):
    """`outs` and `lses` are tuples of stacks of states: [count, T, H, D] and [count, T, H]."""

    outs: Any
    lses: Any
    out: Any
    lse: Any


@dataclass(frozen=True)
class MergeConfig:
    heads: int
    d: int
    to_base_2: float
    block_m: int
    prefetch: bool
    pdl: bool


@triton.jit(do_not_specialize=["rows"])
def merge_states_kernel(p: MergeArgs, s: tl.tuple, rows: tl.int32, count: tl.int32, c: tl.constexpr) -> None:
    """Fold the states in order. Their lses keep their base, so that a lone state comes out as it went in."""
    pdl.release(c)
    row = tl.program_id(0).to(tl.int64) * c.block_m + tl.arange(0, c.block_m)
    token, head, live = row // c.heads, row % c.heads, row < rows
    if c.prefetch:
        for i in tl.static_range(len(p.outs)):
            pdl.prefetch(head_start(p.outs[i], s.outs[i][1:], token, head), tl.where(live, c.d, 0), c)
            pdl.prefetch(
                head_start(p.lses[i], s.lses[i][1:], token, head), tl.where(live, c.heads - head, 0), c
            )
    pdl.wait(c)
    total = empty(c.block_m, triton.next_power_of_2(c.d))
    for i in tl.static_range(len(p.outs)):
        out_at, lse_at = (
            head_start(p.outs[i], s.outs[i][1:], token, head),
            head_start(p.lses[i], s.lses[i][1:], token, head),
        )
        for _ in range(count):
            lse = tl.load(lse_at, live, 0.0).to(tl.float32)
            out = load_heads(out_at, s.outs[i][3], live, c.d).to(tl.float32)
            out = tl.where(lse[:, None] == float("-inf"), 0.0, out)
            total = fold(total, SoftmaxState(lse, tl.full(lse.shape, 1.0, tl.float32), (out,)), c.to_base_2)
            out_at, lse_at = out_at + s.outs[i][0], lse_at + s.lses[i][0]
    store_heads(
        head_start(p.out, s.out, token, head),
        s.out[2],
        mean(total, 1.0).to(p.out.dtype.element_ty),
        live,
        c.d,
    )
    tl.store(p.lse + row, tl.fma(tl.log2(total.row_sum), 1.0 / c.to_base_2, total.row_max), live)
