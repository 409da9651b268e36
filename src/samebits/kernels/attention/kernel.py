"""Attention of q [T, Hq, D] over a cache of keys and values.

Order of summation, the same for every batch: tiles of keys are dealt out to lanes (see `key_lanes`). A lane's
state starts empty and takes in one tile at a time. The lanes' states are folded in order, and then the sink.
Keys that a query cannot see change no bit of its state.

A block has one KV head and a tile of queries (see `query_tiles`). If there are enough of those to fill the
GPU it walks all the lanes, folding in registers. Otherwise several blocks share out the lanes and store their
states, which `merge_kernel` folds. A later pass picks up the states where an earlier one left them.
"""

import triton
import triton.language as tl

from samebits.attention_args import AttentionArgs
from samebits.kernels import pdl
from samebits.kernels.attention.append import apply_rope, load_rope_terms, load_unrotated, store_new
from samebits.kernels.attention.batch import BatchSizes, unpack
from samebits.kernels.attention.cache import head_start, load_heads
from samebits.kernels.attention.key_lanes import TILE, begins_lane, ends_lane, in_lane, visits
from samebits.kernels.attention.key_tiles import (
    MIN_PART,
    find_tile,
    keep_ahead,
    load_tile,
    look_ahead,
    prefetch_tile,
)
from samebits.kernels.attention.merge import finish, load_epilogue, resume_state, state_at, store_state
from samebits.kernels.attention.plan import begin, wait_for_inputs
from samebits.kernels.attention.scores import (
    needs_mask,
    query_parts,
    scale_weights,
    score_factor,
    seen_keys,
    to_scores,
    weigh,
)
from samebits.kernels.attention.softmax_state import SoftmaxState, empty, flag_broken, fold, in_parts
from samebits.kernels.dots import settled

# New tokens that a fused input stores at a time.
NEW_ROWS = tl.constexpr(8)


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
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if c.keys_as_rows:
        return tl.dot(b.T, a.T, acc.T).T
    else:
        return tl.dot(a, b, acc)


@triton.jit
def _take_tile(
    state: tl.tuple,
    q: tl.tuple,
    factor: tl.tensor,
    loaded: tl.tuple,
    rows: tl.tuple,
    reader: tl.tuple,
    tile: tl.tensor,
    c: tl.constexpr,
) -> tl.tuple:
    """Return a lane's state after one more tile of keys."""
    keys, values, k_scale, v_scale = loaded
    dots = tl.full([c.block_m, TILE], 0.0, tl.float32)
    for i in tl.static_range(len(q)):
        dots = _dot(q[i], keys[i].T, dots, c)
    scores = to_scores(dots, factor, k_scale, c)
    if c.keys_as_rows or needs_mask(reader, tile):
        scores = tl.where(seen_keys(rows, tile, c), scores, float("-inf"))
    row_max, row_sum, weights, kept = weigh(state.row_max, state.row_sum, scores)
    if c.v_by_token:
        scales = tl.where(seen_keys(rows, tile, c), v_scale[None, :], 0.0)
        weights, kept, unit = scale_weights(weights, kept, scales)
    acc: tl.tuple = ()
    for i in tl.static_range(len(values)):
        acc += (_dot(weights.to(values[i].dtype), values[i], state.acc[i] * kept[:, None], c),)
    return SoftmaxState(row_max, row_sum, [x * unit[:, None] if c.v_by_token else settled(x) for x in acc])


@triton.jit
def _resume(at: tl.tuple, rows: tl.tuple, lane: tl.tensor, c: tl.constexpr) -> tl.tuple:
    state = resume_state(at, rows, lane, c)
    return SoftmaxState(state.row_max, state.row_sum, in_parts(state.acc[0], c.parts))


@triton.jit
def _flag_broken(state: tl.tuple, broken: tl.tensor) -> tl.tuple:
    return SoftmaxState(state.row_max, flag_broken(state.row_sum, broken), state.acc)


@triton.jit
def attention_kernel(p: AttentionArgs, s: tl.tuple, sizes: BatchSizes, c: tl.constexpr) -> None:
    b = unpack(sizes)
    queries, rows, reader, walk = begin(p, s, b, c)
    ahead = look_ahead(p, s, b, reader, walk, 0, c)
    least: tl.constexpr = MIN_PART * c.parts
    rope_terms = load_rope_terms(p, s, rows.position, rows.live, p.q_weight, s.q_weight, least, c)
    if c.waits_late and c.prefetch:
        prefetch_tile(p, s, b, reader, walk, False, c)
    wait_for_inputs(c)

    starts = head_start(p.q, s.q, rows.token, rows.head)
    if c.reads_once:
        rest = load_heads(starts + c.dv * s.q[2], s.q[2], rows.live, c.d - c.dv, least)
        pieces = (load_heads(starts, s.q[2], rows.live, c.dv, least), rest)
    else:
        pieces = load_unrotated(starts, s.q[2], rows.live, least, c)
    factor = score_factor(p, s, rows, c)
    if c.appends:
        if not reader.idle:
            _append(p, s, b, queries.owner, reader, walk, c)
    if reader.idle | (walk.steps == 0 if c.stores else False):
        if c.resumes:
            pdl.wait(c)
        return
    q, factor = query_parts(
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
        ahead = keep_ahead(p, s, b, reader, walk, ahead, step, c)
        tile, places, missing = find_tile(p, s, b, reader, ahead, step, c)
        loaded = load_tile(p, s, reader, places, tile, c)
        broken |= missing

        lane = tile % c.lanes
        if (c.resumes or c.stores) and not c.one_lane:
            at = state_at(p, b, reader.head, lane, reader.row + tl.arange(0, c.block_m), c)
        if c.resumes and not c.one_lane:
            if begins_lane(walk, tile, c) & in_lane(lane, reader.done_low, reader.done_high, c):
                state = _resume(at, rows, lane, c)
        state = _take_tile(state, q, factor, loaded, rows, reader, tile, c)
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
