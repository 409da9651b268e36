"""Attention of q [T, Hq, D] over a cache of keys and values.

Order of summation, the same for every batch: tiles of keys are dealt out to lanes (see `key_lanes`). A lane's
state starts empty and takes in one tile at a time. The lanes' states are folded in order, and then the sink.
Keys that a query cannot see change no bit of its state.

A block has one KV head and a tile of queries (see `query_tiles`). If there are enough of those to fill the
GPU it walks all the lanes, folding in registers. Otherwise several blocks share out the lanes and store their
states, which `merge_kernel` folds. A later pass picks up the states where an earlier one left them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.attention_args import AttentionArgs
from samebits.kernels import pdl
from samebits.kernels.attention.append import apply_rope, load_rope_terms, load_unrotated, store_new
from samebits.kernels.attention.batch import BatchSizes, unpack
from samebits.kernels.attention.cache import CacheConfig, head_start, load_heads
from samebits.kernels.attention.key_lanes import TILE, begins_lane, ends_lane, in_lane, plan_walk, visits
from samebits.kernels.attention.key_tiles import (
    MIN_PART,
    STEPS,
    find_tile,
    load_tile,
    look_ahead,
    prefetch_tile,
)
from samebits.kernels.attention.merge import finish, load_epilogue, load_state, state_at, store_state
from samebits.kernels.attention.query_tiles import query_tile
from samebits.kernels.attention.softmax_state import LOG2_E, LOWEST, SoftmaxState, empty, fold, in_parts
from samebits.kernels.conversions import read_scale, widen
from samebits.kernels.dots import settled
from samebits.kernels.reductions import larger, largest, unit_sum

# New tokens that a fused input stores at a time.
NEW_ROWS = tl.constexpr(8)


@dataclass(frozen=True)
class AttentionConfig(CacheConfig):
    group: int  # query heads for each KV head
    lanes: int
    scale: float
    softcap: float | None
    causal: bool
    window: int | None
    chunk: int | None

    parts: int  # a head is taken whole (1), or in an 8-bit cache as its even and its odd columns (2)
    paired: bool  # an 8-bit cache can be loaded 16 bits at a time
    reads_once: bool  # a latent key is loaded as its value and the rest
    k_step: int  # the stride from one key of a page to the next, as a constant that the loads can carry
    v_step: int
    run: int  # keys in a row that are sure to share a page, at most a tile; 1 if they are gathered
    adjacent: int  # keys in a row with no gap between them

    scope: str  # "token", "sequence" or "group": see `query_tiles`
    shares: bool  # there is a pass of scope "group"
    appends: bool  # this pass first stores the new tokens in the cache
    leads: bool  # this is the first of several passes, and so an ordinary launch
    resumes: bool  # this pass starts from the states that an earlier one stored
    stores: bool  # this pass stores its lanes' states, where otherwise it folds them and writes the output
    one_lane: bool  # a block has just one lane, so it loads and stores its state outside the loop
    block_m: int
    threads: int
    keys_as_rows: bool  # transpose the dots, putting the few queries on the side that can be 8 wide
    prefetch: bool  # a block asks L2 for its first tile, ahead of the PDL wait
    early: bool  # all but q and the new tokens may be loaded ahead of the PDL wait


@triton.jit
def _plan(p: tl.tuple, s: tl.tuple, b: tl.tuple, stale: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """Return this block's `QueryRows`, `Reader`, `Owner` and `Walk`."""
    rows, reader, owner = query_tile(p, s, b, stale, c)
    first, last = reader.low // TILE, tl.where(reader.low < reader.high, tl.cdiv(reader.high, TILE), 0)
    if c.resumes and not c.stores:
        # A lane with nothing but a stored state is still visited, on a tile that no row sees.
        first = tl.minimum(first, reader.done_low // TILE)
        last = tl.maximum(last, tl.minimum(tl.cdiv(reader.done_high, TILE), first + c.lanes))
    return rows, reader, owner, plan_walk(b, first, last, c)


@triton.jit
def _append(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, owner: tl.tuple, reader: tl.tuple, walk: tl.tuple, c: tl.constexpr
) -> None:
    """A block stores every new token that it may read. Where blocks overlap they store the same bits."""
    if p.q_starts is None and c.scope != "token":
        if visits(walk, reader.cached, c):
            one = tl.arange(0, 1)
            store_new(p, s, b, owner, owner.first + one, reader.head, one == 0, c)
    else:
        begin, end = 0, owner.tokens
        if c.scope != "token":
            begin, end = tl.maximum(reader.low - reader.cached, 0), reader.high - reader.cached
        for start in range(begin, end, NEW_ROWS):
            at = reader.cached + start
            if c.scope == "token" or visits(walk, at, c) | visits(walk, at + NEW_ROWS - 1, c):
                index = start + tl.arange(0, NEW_ROWS)
                store_new(p, s, b, owner, owner.first + index, reader.head, index < end, c)
    tl.debug_barrier()


@triton.jit
def _power_below(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the power of two that scales `peak` to the top of FP16's range, and its reciprocal."""
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23 & 255, 127 - 60) - 13
    return (254 - exponent << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _query_parts(p: tl.tuple, pieces: tl.tuple, factor: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Return the queries, split and typed as the keys are, and each row's factor from dots to scores."""
    if c.parts == 2 and pieces[0].dtype == tl.bfloat16:
        peak = tl.max(tl.abs(pieces[0].to(tl.float32)), 1)
        if len(pieces) == 2:
            peak = tl.maximum(peak, tl.max(tl.abs(pieces[1].to(tl.float32)), 1))
        up, down = _power_below(peak)
        pieces, factor = [x.to(tl.float32) * up[:, None] for x in pieces], factor * down
    parts: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        parts += in_parts(
            widen(pieces[i], tl.float16 if c.parts == 2 else p.k_cache.dtype.element_ty), c.parts
        )
    return parts, factor


@triton.jit
def _score_factor(p: tl.tuple, s: tl.tuple, rows: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """Return the factor from a dot to a base-2 score, or under a soft cap to the argument of tanh."""
    factor = tl.full([c.block_m], c.scale * LOG2_E if c.softcap is None else c.scale / c.softcap, tl.float32)
    if p.q_scale is not None:
        factor *= read_scale(
            p.q_scale, rows.token.to(tl.int64) * s.q_scale[0] + rows.head * s.q_scale[1], rows.live
        )
    if p.k_scale is not None and not c.k_by_token:
        factor *= read_scale(p.k_scale, rows.head // c.group * s.k_scale[2], rows.live)
    return factor


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, the form with an exponential would lose its digits to the subtraction."""
    square = x * x
    series = tl.fma(square, tl.fma(square, tl.fma(square, -17.0 / 315.0, 2.0 / 15.0), -1.0 / 3.0), 1.0)
    return tl.where(tl.abs(x) < 0.2, x * series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if c.keys_as_rows:
        return tl.dot(b.T, a.T, acc.T).T
    else:
        return tl.dot(a, b, acc)


@triton.jit
def _scores(q: tl.tuple, factor: tl.tensor, keys: tl.tuple, k_scale: tl.tensor, c: tl.constexpr) -> tl.tensor:
    dots = tl.full([c.block_m, TILE], 0.0, tl.float32)
    for i in tl.static_range(len(q)):
        dots = _dot(q[i], keys[i].T, dots, c)
    scores = dots * factor[:, None]
    if c.k_by_token:
        scores *= k_scale[None, :]
    if c.softcap is not None:
        scores = _tanh(scores) * (c.softcap * LOG2_E)
    return scores


@triton.jit
def _update_state(
    state: tl.tuple, scores: tl.tensor, values: tl.tuple, v_scale: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """Return a lane's state after one more tile of keys."""
    row_max = larger(larger(state.row_max, LOWEST), largest(scores, 1))
    weights = tl.exp2(scores - row_max[:, None])
    kept = tl.exp2(state.row_max - row_max)
    row_sum = tl.fma(state.row_sum, kept, unit_sum(weights))
    if c.v_by_token:
        # The scales go into the FP16 weights, so the dot is done in units of the largest that a row sees.
        scales = tl.where(scores == float("-inf"), 0.0, v_scale[None, :])
        up, down = _power_below(tl.max(tl.abs(scales), 1))
        weights, kept = weights * scales * up[:, None], kept * up
    acc: tl.tuple = ()
    for i in tl.static_range(len(values)):
        acc += (_dot(weights.to(values[i].dtype), values[i], state.acc[i] * kept[:, None], c),)
    return SoftmaxState(row_max, row_sum, [x * down[:, None] if c.v_by_token else settled(x) for x in acc])


@triton.jit
def _resume(at: tl.tensor, rows: tl.tuple, lane: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Load a lane's stored state. It is empty in the rows for which no earlier pass stored one."""
    stored = in_lane(lane, rows.done_low, rows.done_high, c)
    state = load_state(at, rows.live, c)
    parts = [tl.where(stored[:, None], x, 0.0) for x in in_parts(state.acc[0], c.parts)]
    return SoftmaxState(tl.where(stored, state.row_max, LOWEST), tl.where(stored, state.row_sum, 0.0), parts)


@triton.jit
def _flag_broken(state: tl.tuple, broken: tl.tensor) -> tl.tuple:
    """Return the state with a denominator of NaN if a key's page or beam was out of range."""
    return SoftmaxState(state.row_max, state.row_sum + tl.where(broken, float("nan"), 0.0), state.acc)


@triton.jit
def attention_kernel(p: AttentionArgs, s: tl.tuple, sizes: BatchSizes, c: tl.constexpr) -> None:
    b = unpack(sizes)
    # The first of several passes is an ordinary launch, so later ones have only its states to wait for.
    early: tl.constexpr = c.early or c.leads or c.resumes
    if c.leads:
        pdl.wait(c)
        pdl.release(c)
    if not early:
        if c.prefetch:
            # What is read here may be stale: it is only a hint.
            _, reader, _, walk = _plan(p, s, b, True, c)
            prefetch_tile(p, s, b, reader, walk, True, c)
        pdl.wait(c)
        pdl.release(c)
    rows, reader, owner, walk = _plan(p, s, b, False, c)
    ahead = look_ahead(p, s, b, reader, walk, 0, c)
    least: tl.constexpr = MIN_PART * c.parts
    rope_terms = load_rope_terms(p, s, rows.position, rows.live, p.q_weight, s.q_weight, least, c)
    if early and not c.leads:
        if c.prefetch:
            prefetch_tile(p, s, b, reader, walk, False, c)
        if not c.resumes:
            pdl.wait(c)
        pdl.release(c)

    starts = head_start(p.q, s.q, rows.token, rows.head)
    if c.reads_once:
        rest = load_heads(starts + c.dv * s.q[2], s.q[2], rows.live, c.d - c.dv, least)
        pieces = (load_heads(starts, s.q[2], rows.live, c.dv, least), rest)
    else:
        pieces = load_unrotated(starts, s.q[2], rows.live, least, c)
    factor = _score_factor(p, s, rows, c)
    if c.appends:
        if not reader.idle:
            _append(p, s, b, owner, reader, walk, c)
    if reader.idle | (walk.steps == 0 if c.stores else False):
        if c.resumes:
            pdl.wait(c)
        return
    q, factor = _query_parts(
        p, pieces if c.reads_once else (apply_rope(pieces, rope_terms, c.q_eps, c),), factor, c
    )

    state = empty(c.block_m, max(triton.next_power_of_2(c.dv), least), c.parts)
    total, broken = state, reader.broken
    if c.one_lane:
        only = (walk.first + walk.split) % c.lanes
        home = state_at(p, b, reader.head, only, reader.row + tl.arange(0, c.block_m), c)
        if c.resumes:
            if in_lane(only, reader.done_low, reader.done_high, c):
                pdl.wait(c)
                state = _resume(home, rows, only, c)
    elif c.resumes:
        pdl.wait(c)
    for step in tl.range(walk.steps):
        if (step % STEPS.value == 0) & (step > 0):
            ahead = look_ahead(p, s, b, reader, walk, step, c)
        tile, places, missing = find_tile(p, s, b, reader, ahead, step, c)
        keys, values, k_scale, v_scale = load_tile(p, s, reader, places, tile, c)
        broken |= missing

        lane = tile % c.lanes
        if (c.resumes or c.stores) and not c.one_lane:
            at = state_at(p, b, reader.head, lane, reader.row + tl.arange(0, c.block_m), c)
        if c.resumes and not c.one_lane:
            if begins_lane(walk, tile, c) & in_lane(lane, reader.done_low, reader.done_high, c):
                state = _resume(at, rows, lane, c)
        scores = _scores(q, factor, keys, k_scale, c)
        if c.keys_as_rows or (tile * TILE < reader.all_low) | (tile * TILE + TILE > reader.all_high):
            key = tile * TILE + tl.arange(0, TILE)[None, :]
            seen = key < rows.high[:, None]
            if c.window is not None or c.chunk is not None:
                seen &= key >= rows.low[:, None]
            scores = tl.where(seen, scores, float("-inf"))
        state = _update_state(state, scores, values, v_scale, c)
        if not c.one_lane:
            if ends_lane(walk, tile, c):
                if c.stores:
                    store_state(at, _flag_broken(state, broken), rows.live, c)
                else:
                    total = fold(total, _flag_broken(state, broken))
                # With row_max at -inf, the next tile multiplies the old row_sum and acc by zero.
                state = SoftmaxState(
                    tl.full([c.block_m], float("-inf"), tl.float32), state.row_sum, state.acc
                )
    if c.one_lane:
        if c.resumes:
            # An earlier pass stores an empty state here if other rows of its tile have keys in the lane.
            pdl.wait(c)
        store_state(home, _flag_broken(state, broken), rows.live, c)
    elif not c.stores:
        epilogue = load_epilogue(p, s, rows.head, rows.live, c)
        finish(p, s, total, epilogue, rows.token, rows.head, rows.live, rows.broken, c)
