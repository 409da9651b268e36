"""Attention of q [T, Hq, D] over a cache of keys and values.

Order of summation, the same for every batch: keys are cut into segments at fixed absolute positions.
A segment's state starts empty and takes in 64 keys at a time; segment states are folded in ascending
order. Keys that a query cannot see change no bit of its state.

A block has one KV head and a tile of one sequence's (token, head in group) rows. If there are enough of
those to fill the GPU it walks all the keys, folding in registers. Otherwise several blocks share out the
segments and store their states, and `merge_kernel` folds them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.append import load_queries, store_new
from samebits.kernels.cache import (
    BATCH_SIZES,
    Batch,
    CacheConfig,
    exists,
    head_start,
    load_heads,
    load_pages,
    locate,
    slot,
    store_heads,
)
from samebits.kernels.formats import narrow
from samebits.kernels.reductions import exponent_base, larger, largest, unit_sum
from samebits.kernels.softmax_state import TILE, empty, fold, resolve, segment_of, segment_start

# States that the merge has in flight at once.
MERGE_RUN = tl.constexpr(24)
# New tokens that a fused input stores at a time.
NEW_ROWS = tl.constexpr(8)
# A stored state is its acc, then top and mass, padded to 16 bytes.
STATE_EXTRA = tl.constexpr(4)


class AttentionArgs(NamedTuple):
    q: Any
    k_cache: Any
    v_cache: Any
    seq_lens: Any
    page_table: Any
    q_starts: Any
    k: Any  # k to k_weight: the fused input, as in AppendArgs
    v: Any
    table: Any
    q_weight: Any
    k_weight: Any
    out: Any
    lse: Any
    states: Any  # [T, Hq, segments, Dv + STATE_EXTRA], if the keys are shared out


@dataclass(frozen=True)
class AttentionConfig(CacheConfig):
    group: int
    run: int  # keys in a row that are sure to share a page, at most a tile
    scale: float  # to base-2 scores
    causal: bool
    window: int | None
    block_m: int
    keys_as_rows: bool  # transpose the dots, putting the few queries on the side that can be 8 wide
    prefetch: bool
    early: bool  # the lengths, table and starts may be read ahead of the PDL wait


@triton.jit
def _visible(
    row: tl.tensor, count: tl.tensor, length: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys from `low` up to, but without, `high` that a row of a sequence sees."""
    after = tl.maximum(length - count + tl.minimum(row // c.group + 1, count), 0)
    low = tl.maximum(after - c.window, 0) if c.window is not None else after * 0
    return low, after if c.causal else after * 0 + tl.maximum(length, 0)


@triton.jit
def _share(low: tl.tensor, high: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This block's tiles: an even share of those from key `low` to `high`, moved to segment starts.

    Later segments are longer, so the blocks that start first take them.
    """
    first, last = low // TILE, tl.cdiv(high, TILE)
    split = splits - 1 - tl.program_id(1)
    begin = tl.maximum(segment_start(first + (last - first) * split // splits), first)
    end = segment_start(first + (last - first) * (split + 1) // splits)
    return begin, tl.where(split == splits - 1, last, end)


@triton.jit
def _prefetch(p: tl.tuple, s: tl.tuple, b: tl.tuple, splits: tl.tensor, c: tl.constexpr) -> None:
    """Ask L2 for this block's first keys and values. What is read here may be stale: it is only a hint."""
    head, tile = tl.program_id(0) % c.kv_heads, tl.program_id(0) // c.kv_heads
    sequence, _, count, length, row = locate(p, s, b, tile, c.block_m, c.group, not c.early)
    low, high = _visible(row, count, length, c)
    begin, end = _share(low, high, splits)
    lane = tl.arange(0, 2 * TILE)
    position = begin * TILE + lane // 2
    page = load_pages(p, s, b, sequence, position, (position < high) & (begin < end), not c.early, c)
    keys = slot(p.k_cache, s.k_cache, page, position, head, c)
    values = slot(p.v_cache, s.v_cache, page, position, head, c)
    is_key = lane % 2 == 0
    pdl.prefetch(tl.where(is_key, keys, values), tl.where(exists(page, b), tl.where(is_key, c.d, c.dv), 0), c)


@triton.jit
def _tile_pages(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    sequence: tl.tensor,
    step: tl.tensor,
    high: tl.tensor,
    c: tl.constexpr,
) -> tl.tuple:
    """The page of each run of a tile's keys. As scalars they cost a fraction of a lookup for each key."""
    pages: tl.tuple = ()
    for run in tl.static_range(TILE // c.run):
        key = step * TILE + run * c.run
        pages += (load_pages(p, s, b, sequence, key, key < high, False, c),)
    return pages


@triton.jit
def _load_tile(
    cache: tl.tensor,
    strides: tl.tuple,
    b: tl.tuple,
    pages: tl.tuple,
    step: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    width: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """A tile of keys or values, zero where not `wanted` or where the page does not exist."""
    lane = tl.arange(0, TILE)
    starts, found = slot(cache, strides, pages[0], step * TILE, head, c), exists(pages[0], b)
    for run in tl.static_range(1, TILE // c.run):
        inside = lane // c.run == run
        starts = tl.where(
            inside, slot(cache, strides, pages[run], step * TILE + run * c.run, head, c), starts
        )
        found = tl.where(inside, exists(pages[run], b), found)
    return load_heads(starts + (lane % c.run).to(tl.int64) * strides[1], strides[3], wanted & found, width)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if c.keys_as_rows:
        return tl.dot(b.T, a.T, acc.T).T
    else:
        return tl.dot(a, b, acc)


@triton.jit
def _take_in(state: tl.tuple, scores: tl.tensor, values: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """A segment's state after one more tile of keys."""
    top = larger(state[0], largest(scores, 1))
    base = exponent_base(top)
    weights = tl.exp2(scores - base[:, None])
    kept = tl.exp2(state[0] - base)
    mass = tl.fma(state[1], kept, unit_sum(weights))
    acc = _dot(weights.to(values.dtype), values, state[2] * kept[:, None], c)
    # A use of acc outside any branch, free once compiled: Triton 3.6 does not wait for a dot inside one.
    return top, mass, tl.fma(acc, 1.0, -0.0)


@triton.jit
def _state_at(
    p: tl.tuple, token: tl.tensor, head: tl.tensor, segment: tl.tensor, segments: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    row = token.to(tl.int64) * (c.kv_heads * c.group) + head
    return p.states + (row * segments + segment) * (c.dv + STATE_EXTRA)


@triton.jit
def _store_state(at: tl.tensor, state: tl.tuple, live: tl.tensor, c: tl.constexpr) -> None:
    store_heads(at, 1, state[2], live, c.dv)
    tl.store(at + c.dv, state[0], live)
    tl.store(at + c.dv + 1, state[1], live)


@triton.jit
def _load_state(at: tl.tensor, live: tl.tensor, c: tl.constexpr) -> tl.tuple:
    top, mass = tl.load(at + c.dv, live, float("-inf")), tl.load(at + c.dv + 1, live, 0.0)
    return top, mass, load_heads(at, 1, live, c.dv)


@triton.jit
def _is_broken(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    sequence: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Whether the length, or the page of a key from `low` to `high`, is out of range."""
    broken = tl.broadcast_to(length < 0, [128])
    if p.page_table is not None:
        for start in range(low // c.page_size * c.page_size, high, 128 * c.page_size):
            position = start + tl.arange(0, 128) * c.page_size
            page = load_pages(p, s, b, sequence, position, position < high, False, c)
            broken |= (position < high) & ~exists(page, b)
    return tl.max(broken.to(tl.int32)) > 0


@triton.jit
def _finish(
    p: tl.tuple,
    s: tl.tuple,
    state: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    broken: tl.tensor,
    c: tl.constexpr,
) -> None:
    poison = tl.where(broken, float("nan"), 0.0)
    out, lse = resolve((state[0], state[1] + poison, state[2]))
    store_heads(
        head_start(p.out, s.out, token, head), s.out[2], narrow(out, p.out.dtype.element_ty), live, c.dv
    )
    if p.lse is not None:
        tl.store(p.lse + token.to(tl.int64) * (c.kv_heads * c.group) + head, lse, live)


@triton.jit(do_not_specialize=[*BATCH_SIZES, "segments", "splits"])
def attention_kernel(
    p: AttentionArgs,
    s: tl.tuple,
    tokens: tl.int32,
    sequences: tl.int32,
    pages: tl.int32,
    capacity: tl.int32,
    table_stride: tl.int64,
    segments: tl.int32,
    splits: tl.int32,
    c: tl.constexpr,
) -> None:
    b = Batch(tokens, sequences, pages, capacity, table_stride)
    pdl.release(c)
    if c.prefetch:
        _prefetch(p, s, b, splits, c)
    if not c.early:
        pdl.wait(c)

    kv_head = tl.program_id(0) % c.kv_heads
    tile = tl.program_id(0) // c.kv_heads
    if p.states is None:
        # A sequence's last queries have the most keys, so they go first.
        tile = tl.num_programs(0) // c.kv_heads - 1 - tile
    sequence, first, count, length, first_row = locate(p, s, b, tile, c.block_m, c.group, False)
    row = first_row + tl.arange(0, c.block_m)
    live = row < count * c.group
    token, head = first + row // c.group, kv_head * c.group + row % c.group
    row_low, row_high = _visible(row, count, length, c)
    low, all_high = _visible(first_row, count, length, c)
    all_low, high = _visible(first_row + c.block_m - 1, count, length, c)
    begin, end = _share(low, high, splits)
    # Pages are read a step ahead, which leaves the pipeline's full depth to the keys and values.
    tile_pages = _tile_pages(p, s, b, sequence, begin, high, c)
    if c.early:
        pdl.wait(c)
    if (first_row >= count * c.group) | ((begin >= end) & (p.states is not None)):
        return

    cached = length - count
    q = load_queries(p, s, token, head, cached + row // c.group, live, c)
    if p.k is not None:
        # A block stores every new token that it will read. Where blocks overlap they store the same bits.
        last = tl.minimum(high, end * TILE)
        for start in range(tl.maximum(cached, begin * TILE), last, NEW_ROWS):
            position = start + tl.arange(0, NEW_ROWS)
            store_new(p, s, b, sequence, first + position - cached, kv_head, position, position < last, c)
        tl.debug_barrier()

    width: tl.constexpr = triton.next_power_of_2(c.dv)
    state = empty(c.block_m, width)
    total = empty(c.block_m, width)
    for step in tl.range(begin, end):
        key = step * TILE + tl.arange(0, TILE)
        wanted = tl.arange(0, TILE) < high - step * TILE
        if c.window is not None:
            wanted &= key >= low
        keys = _load_tile(p.k_cache, s.k_cache, b, tile_pages, step, kv_head, wanted, c.d, c)
        values = _load_tile(p.v_cache, s.v_cache, b, tile_pages, step, kv_head, wanted, c.dv, c)
        tile_pages = _tile_pages(p, s, b, sequence, step + 1, high, c)

        scores = _dot(q, keys.T, tl.full([c.block_m, TILE], 0.0, tl.float32), c) * c.scale
        if c.keys_as_rows or (step * TILE < all_low) | (step * TILE + TILE > all_high):
            seen = key[None, :] < row_high[:, None]
            if c.window is not None:
                seen &= key[None, :] >= row_low[:, None]
            scores = tl.where(seen, scores, float("-inf"))
        state = _take_in(state, scores, values, c)
        if (segment_start(step + 1) == step + 1) | (step + 1 == end):
            if p.states is None:
                total = fold(total, state)
            else:
                _store_state(_state_at(p, token, head, segment_of(step), segments, c), state, live, c)
            # With top at -inf, the next tile multiplies the old mass and acc by zero.
            state = (tl.full([c.block_m], float("-inf"), tl.float32), state[1], state[2])
    if p.states is None:
        _finish(p, s, total, token, head, live, _is_broken(p, s, b, sequence, length, low, high, c), c)


@triton.jit(do_not_specialize=[*BATCH_SIZES, "segments"])
def merge_kernel(
    p: AttentionArgs,
    s: tl.tuple,
    tokens: tl.int32,
    sequences: tl.int32,
    pages: tl.int32,
    capacity: tl.int32,
    table_stride: tl.int64,
    segments: tl.int32,
    c: tl.constexpr,
) -> None:
    """Fold the stored segment states of one token and head."""
    b = Batch(tokens, sequences, pages, capacity, table_stride)
    pdl.release(c)
    if not c.early:
        pdl.wait(c)
    heads: tl.constexpr = c.kv_heads * c.group
    sequence, first, count, length, index = locate(p, s, b, tl.program_id(0) // heads, 1, 1, False)
    one = tl.arange(0, 1)
    token, head = first + index + one, tl.program_id(0) % heads + one
    low, high = _visible(index * c.group, count, length, c)
    last = tl.where(high > low, segment_of((high - 1) // TILE), -1)
    broken = _is_broken(p, s, b, sequence, length, low, high, c)
    if c.early:
        pdl.wait(c)
    if index >= count:
        return
    total = empty(1, triton.next_power_of_2(c.dv))
    for start in range(segment_of(low // TILE), last + 1, MERGE_RUN):
        at = _state_at(p, token, head, start, segments, c)
        run: tl.tuple = ()
        for i in tl.static_range(MERGE_RUN):
            run += (_load_state(at + i * (c.dv + STATE_EXTRA), start + i + one <= last, c),)
        for i in tl.static_range(MERGE_RUN):
            total = fold(total, run[i])
    _finish(p, s, total, token, head, one == 0, broken, c)
