"""Which queries a block of `attention` has, and which keys they see in this pass.

A row is one (token, head in group). A tile of rows shares one read of its keys, and its `scope` says how far
the sharing goes. Passes run from the latest keys to the earliest, as a lane does:

- "token": one draft. It reads the tiles that hold drafts, gathered along its own path.
- "sequence": the tokens of a sequence. With no drafts and no shared prefix, this is the only pass.
- "group": the tokens of a group of sequences. It reads their prefix's whole tiles, from the first of them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.attention.batch import (
    draft_words,
    group_of,
    locate,
    locate_group,
    owners_of,
    position_of,
    prefix_of,
)
from samebits.kernels.attention.key_lanes import TILE

NO_KEY = tl.constexpr(1 << 30)


class QueryTile(NamedTuple):
    """Where a block's queries are: from `first_row` on, among the rows of `tokens` tokens from `first` on."""

    sequence: Any  # whose keys it reads
    head: Any  # the KV head
    first: Any
    tokens: Any
    first_row: Any
    shared: Any  # the length of its sequence's shared prefix
    broken: Any  # that length is out of range
    owner: Any  # the `Owner` of all its tokens; a group's tile has none


class QueryRows(NamedTuple):
    """The queries of a tile. Each field is a vector with one value for each row."""

    token: Any
    head: Any
    live: Any  # the row holds a query
    position: Any
    low: Any  # this pass takes the row's keys from here up to `high`
    high: Any
    done_low: Any  # earlier passes took its keys from here up to `done_high`
    done_high: Any
    broken: Any  # its sequence's length is out of range, so its output is NaN


class Reader(NamedTuple):
    """What a block reads: the keys of `sequence` from `low` up to `high`."""

    sequence: Any
    head: Any
    row: Any  # the tile's first row, counted over the batch
    low: Any
    high: Any
    all_low: Any  # every row sees the keys from here up to `all_high`
    all_high: Any
    done_low: Any  # earlier passes had no keys but those from here up to `done_high`
    done_high: Any
    cached: Any  # the number of keys ahead of the new tokens
    words: Any  # a draft's row of the mask, which marks its path through the new tokens
    broken: Any  # the shared prefix's length is out of range
    idle: Any  # the tile has no rows


@triton.jit
def visible(owner: tl.tuple, position: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the position of the first key that a query sees, and the position after its last."""
    after = tl.maximum(position + 1, 0)
    low = after * 0
    if c.window is not None:
        low = tl.maximum(after - c.window, 0)
    if c.chunk is not None:
        low = tl.maximum(low, tl.maximum(position, 0) // c.chunk * c.chunk)
    return low, after if c.causal else low + tl.maximum(owner.length, 0)


@triton.jit
def _pass_keys(p: tl.tuple, owner: tl.tuple, shared: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Return the start and end of the positions that this pass covers, whether or not a query sees them."""
    cached = tl.maximum(owner.length - owner.tokens, 0)
    near, far = cached // TILE * TILE, tl.maximum(tl.minimum(cached, shared), 0) // TILE * TILE
    if c.scope == "token":
        return near if c.stores else near * 0, near * 0 + NO_KEY
    elif c.scope == "sequence":
        return far, near if p.draft_mask is not None else near * 0 + NO_KEY
    else:
        return far * 0, far


@triton.jit
def _hull(low: tl.tensor, high: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the start and end of the smallest range that holds every live row's range."""
    some = live & (low < high)
    return tl.min(tl.where(some, low, NO_KEY)), tl.max(tl.where(some, high, 0))


@triton.jit
def find_queries(p: tl.tuple, s: tl.tuple, b: tl.tuple, stale: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """Return this block's `QueryTile`. Grid axes 1 and 2 count tiles."""
    tiles = tl.num_programs(2) * tl.num_programs(1)
    kv_head, tile = tl.program_id(0) % c.kv_heads, tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    if c.by_head:
        block = tile * c.kv_heads + kv_head
        kv_head, tile = block // tiles, block % tiles
    if not c.stores:
        # A sequence's last queries have the most keys, so they go first.
        tile = tiles - 1 - tile
    shared, broken = 0, tl.cast(0, tl.int1)
    if c.scope == "group":
        group, first, tokens, first_row = locate_group(p, s, b, tile, c.block_m, c.group, stale)
        sequence, shared, broken = prefix_of(p, s, b, group, stale)
        return QueryTile(sequence, kv_head, first, tokens, first_row, shared, broken, ())
    else:
        if c.scope == "token":
            each: tl.constexpr = triton.cdiv(c.group, c.block_m)
            owner, index = locate(p, s, b, tile // each, 1, 1, stale, c)
            first_row, tokens = index * c.group + tile % each * c.block_m, tl.minimum(index + 1, owner.tokens)
        else:
            owner, first_row = locate(p, s, b, tile, c.block_m, c.group, stale, c)
            tokens = owner.tokens
        if c.scope == "sequence" and c.shares:
            _, shared, broken = prefix_of(p, s, b, group_of(p, s, b, owner.sequence, stale), stale)
        return QueryTile(owner.sequence, kv_head, owner.first, tokens, first_row, shared, broken, owner)


@triton.jit
def query_rows(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    tile: tl.tuple,
    offset: tl.tensor,
    stale: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """Return the `QueryRows` at each `offset` in a tile."""
    row = tile.first_row + offset
    token, live = tile.first + row // c.group, row < tile.tokens * c.group
    if c.scope == "group":
        owner = owners_of(p, s, b, tl.where(live, token, b.tokens - 1), stale, c)
    else:
        owner = tile.owner
    position = position_of(p, s, owner, token, stale, c)
    start, stop = _pass_keys(p, owner, tile.shared, c)
    seen_low, seen_high = visible(owner, position, c)
    return QueryRows(
        token,
        tile.head * c.group + row % c.group,
        live,
        position,
        tl.maximum(seen_low, start),
        tl.minimum(seen_high, stop),
        tl.maximum(seen_low, stop),
        seen_high,
        owner.length < 0,
    )


@triton.jit
def reader_of(
    p: tl.tuple, s: tl.tuple, tile: tl.tuple, rows: tl.tuple, stale: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """Return the `Reader` for all the `rows` of a tile."""
    words: tl.tuple = ()
    cached, done_low, done_high = 0, 0, 0
    if c.resumes:
        low, high = _hull(rows.low, rows.high, rows.live)
        done_low, done_high = _hull(rows.done_low, rows.done_high, rows.live)
        all_low = tl.max(tl.where(rows.live, rows.low, 0))
        all_high = tl.min(tl.where(rows.live, rows.high, NO_KEY))
    else:
        # The rows' ranges rise with their tokens.
        owner, top_token = tile.owner, tile.first + tile.first_row // c.group
        end_token = tile.first + tl.minimum((tile.first_row + c.block_m - 1) // c.group, tile.tokens - 1)
        low, all_high = visible(owner, position_of(p, s, owner, top_token, stale, c), c)
        all_low, high = visible(owner, position_of(p, s, owner, end_token, stale, c), c)
        low, cached = tl.maximum(low, _pass_keys(p, owner, tile.shared, c)[0]), owner.length - owner.tokens
        if c.scope == "token":
            words = draft_words(p, s, owner, top_token, stale, c)
    idle = tile.first_row >= tile.tokens * c.group
    return Reader(
        tile.sequence,
        tile.head,
        tile.first * c.group + tile.first_row,
        low,
        tl.where(idle, 0, high),
        all_low,
        all_high,
        done_low,
        done_high,
        cached,
        words,
        tile.broken,
        idle,
    )
