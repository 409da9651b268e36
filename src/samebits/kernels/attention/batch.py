"""Finding things in a batch: a token's sequence and position, and a sequence's group.

The helpers read from the kernel's pointers `p`, and clamp or flag whatever they read, so that no value on
the device can lead to an access out of bounds. Most take one index or a vector of them. `stale` reads past
L1, so that a look ahead of the PDL wait leaves nothing stale behind.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.bits import count_bits
from samebits.kernels.layouts import arange


class BatchSizes(NamedTuple):
    """The sizes that change from call to call."""

    tokens: int
    sequences: int
    capacity: int  # the longest valid sequence
    pages: int
    v_pages: int
    table_stride: int
    v_table_stride: int
    beams: int = 1
    groups: int = 0
    splits: int = 1  # blocks that share out the keys of a tile of queries
    slots: int = 0  # states that the scratch has for each query


def pack(batch: BatchSizes) -> BatchSizes:
    """Encode the sizes as odd numbers from 3 up, since Triton recompiles for a 1 or a multiple of 16."""
    return BatchSizes(*(2 * size + 3 for size in batch))


@triton.jit
def unpack(packed: tl.tuple) -> tl.tuple:
    n: tl.tuple = [(size >> 1) - 1 for size in packed]
    return BatchSizes(n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10])


class Owner(NamedTuple):
    """The sequence that a token belongs to. Padding tokens belong to one more sequence, of length 0."""

    sequence: Any
    first: Any  # its first token
    tokens: Any  # how many new tokens it has
    length: Any  # -1 stands for any value out of range


@triton.jit
def _clamp(index: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), most).to(tl.int32)


@triton.jit
def _first_token(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, sequence: tl.tensor, stale: tl.constexpr
) -> tl.tensor:
    if p.q_starts is None:
        return tl.minimum(sequence, b.tokens)
    else:
        at = p.q_starts + sequence * s.q_starts[0]
        return _clamp(tl.load(at, sequence <= b.sequences, b.tokens, volatile=stale), b.tokens)


@triton.jit
def _length(p: tl.tuple, s: tl.tuple, b: tl.tuple, sequence: tl.tensor, stale: tl.constexpr) -> tl.tensor:
    length = tl.load(p.seq_lens + sequence * s.seq_lens[0], sequence < b.sequences, 0, volatile=stale)
    return tl.where((length < 0) | (length > b.capacity), -1, length).to(tl.int32)


@triton.jit
def _owner(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, sequence: tl.tensor, stale: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    if p.q_starts is None:
        first, tokens = sequence, (sequence < b.sequences).to(tl.int32)
    else:
        first = _first_token(p, s, b, sequence, stale)
        tokens = tl.maximum(_first_token(p, s, b, sequence + 1, stale) - first, 0)
    length = _length(p, s, b, sequence, stale)
    if p.draft_mask is not None:
        length = tl.where((length > 0) & (tokens > tl.minimum(length, 32 * c.mask_words)), -1, length)
    return Owner(sequence, first, tokens, length)


@triton.jit
def _search(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    start_of: tl.constexpr,
    high: tl.tensor,
    tile: tl.tensor,
    rows: tl.constexpr,
    weight: tl.constexpr,
    spare: tl.constexpr,
    stale: tl.constexpr,
) -> tl.tensor:
    """Return the last i up to `high` with start_of(i) * weight // rows + i * spare <= `tile`."""
    low = tl.cast(0, tl.int32)
    while low < high:
        step = tl.cdiv(high - low, 32)
        probe = low + (arange(32) + 1) * step
        start = start_of(p, s, b, probe, stale).to(tl.int64)
        low = tl.max(tl.where((probe <= high) & (start * weight // rows + probe * spare <= tile), probe, low))
        high = tl.minimum(high, low + step - 1)
    return low


@triton.jit
def locate(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    tile: tl.tensor,
    rows: tl.constexpr,
    weight: tl.constexpr,
    stale: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """Return a tile's `Owner`, and the tile's first row within that sequence.

    A token has `weight` rows, and a tile has `rows` of them.
    """
    if p.q_starts is None:
        tiles: tl.constexpr = triton.cdiv(weight, rows)
        return _owner(p, s, b, tile // tiles, stale, c), tile % tiles * rows
    else:
        # Each sequence gets a spare tile, which leaves room for its last rows.
        sequence = _search(p, s, b, _first_token, b.sequences, tile, rows, weight, 1, stale)
        owner = _owner(p, s, b, sequence, stale, c)
        return owner, tl.maximum(tile - owner.first * weight // rows - sequence, 0) * rows


@triton.jit
def confirm_token(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, tile: tl.tensor, guess: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """As `locate` for tiles of one token, with no search. Also returns whether the sequence is `guess`."""
    owner = _owner(p, s, b, guess, False, c)
    index = tile * 0 if p.q_starts is None else tile - owner.first - guess
    return owner, index, (index >= 0) & (index <= owner.tokens)


@triton.jit
def owners_of(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, token: tl.tensor, stale: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """Return the `Owner` of each of a vector of tokens."""
    sequence = token
    if p.q_starts is not None:
        sequence, left = token * 0, b.sequences + 1
        while left > 1:
            probe = sequence + left // 2
            sequence = tl.where(_first_token(p, s, b, probe, stale) <= token, probe, sequence)
            left -= left // 2
    return _owner(p, s, b, sequence, stale, c)


@triton.jit
def draft_words(
    p: tl.tuple, s: tl.tuple, owner: tl.tuple, token: tl.tensor, stale: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """Load a token's row of the draft mask, without the bits past its sequence's drafts."""
    drafts = tl.where((token - owner.first < owner.tokens) & (owner.length > 0), owner.tokens, 0)
    words: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(c.mask_words)):
        left = drafts - 32 * i
        at = p.draft_mask + token.to(tl.int64) * s.draft_mask[0] + i * s.draft_mask[1]
        word = tl.load(at, left > 0, 0, volatile=stale)
        words += (tl.where(left < 32, word & ~(-1 << (left & 31)), word).to(tl.uint32),)
    return words


@triton.jit
def position_of(
    p: tl.tuple, s: tl.tuple, owner: tl.tuple, token: tl.tensor, stale: tl.constexpr, c: tl.constexpr
) -> tl.tensor:
    """Return the position that a token would have in plain decoding. A padding token's is negative."""
    depth = tl.minimum(token - owner.first, owner.tokens - 1)
    if p.draft_mask is not None:
        words = draft_words(p, s, owner, token, stale, c)
        depth = token * 0 - 1
        for i in tl.static_range(len(words)):
            depth += count_bits(words[i])
    return owner.length - owner.tokens + depth


@triton.jit
def _leader(p: tl.tuple, s: tl.tuple, b: tl.tuple, group: tl.tensor, stale: tl.constexpr) -> tl.tensor:
    """Return a group's first sequence.

    Group 0 holds the sequences ahead of the caller's groups, and the last group holds those after them.
    """
    given = (group > 0) & (group <= b.groups + 1)
    start = tl.load(p.group_starts + (group - 1) * s.group_starts[0], given, 0, volatile=stale)
    return tl.where(group > b.groups + 1, b.sequences + 1, _clamp(start, b.sequences))


@triton.jit
def _group_token(p: tl.tuple, s: tl.tuple, b: tl.tuple, group: tl.tensor, stale: tl.constexpr) -> tl.tensor:
    return _first_token(p, s, b, _leader(p, s, b, group, stale), stale)


@triton.jit
def group_of(p: tl.tuple, s: tl.tuple, b: tl.tuple, sequence: tl.tensor, stale: tl.constexpr) -> tl.tensor:
    return _search(p, s, b, _leader, b.groups + 1, sequence, 1, 1, 0, stale)


@triton.jit
def locate_group(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    tile: tl.tensor,
    rows: tl.constexpr,
    weight: tl.constexpr,
    stale: tl.constexpr,
) -> tl.tuple:
    """Return a tile's group, the group's first token, its number of tokens, and the tile's first row."""
    group = _search(p, s, b, _group_token, b.groups + 1, tile, rows, weight, 1, stale)
    first = _group_token(p, s, b, group, stale)
    tokens = _group_token(p, s, b, group + 1, stale) - first
    return group, first, tokens, tl.maximum(tile - first * weight // rows - group, 0) * rows


@triton.jit
def prefix_of(p: tl.tuple, s: tl.tuple, b: tl.tuple, group: tl.tensor, stale: tl.constexpr) -> tl.tuple:
    """Return a group's first sequence, its prefix's length, and whether that length is out of range."""
    leader = _leader(p, s, b, group, stale)
    at = p.prefix_lens + (group - 1) * s.prefix_lens[0]
    prefix = tl.load(at, (group > 0) & (group <= b.groups), 0, volatile=stale)
    broken = (prefix < 0) | (prefix > b.capacity)
    return (
        leader,
        tl.where(broken, 0, tl.minimum(prefix, _length(p, s, b, leader, stale))).to(tl.int32),
        broken,
    )
