"""Finding things in a batch of sequences: whose tokens a block has, and where their keys are stored.

The helpers read `seq_lens`, `q_starts` and `page_table` from the kernel's pointers `p`, and clamp or
flag whatever they read, so that no value on the device can lead to an access out of bounds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl


class Batch(NamedTuple):
    """The sizes that change from call to call. Kernels take them one by one, unspecialised."""

    tokens: int
    sequences: int
    pages: int
    capacity: int  # the longest valid sequence
    table_stride: int


BATCH_SIZES = list(Batch._fields)


@dataclass(frozen=True)
class CacheConfig:
    """The shape of a cache, and how new tokens are turned on their way into it."""

    kv_heads: int
    d: int
    dv: int
    page_size: int  # 0 for a contiguous cache
    rotary: int  # 0 for no RoPE
    neox: bool
    q_eps: float | None
    k_eps: float | None
    pdl: bool


@triton.jit
def locate(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    tile: tl.tensor,
    rows: tl.constexpr,
    group: tl.constexpr,
    stale: tl.constexpr,
) -> tl.tuple:
    """Find query tile `tile`, where a token is `group` rows and a tile is `rows` of one sequence's.

    Returns its sequence, that sequence's first token, token count and length, and the tile's first row.
    Tokens past the last sequence count as one more, of length 0. `stale` reads past L1, so that a look
    ahead of the PDL wait leaves nothing stale behind.
    """
    if p.q_starts is None:
        tiles: tl.constexpr = triton.cdiv(group, rows)
        sequence = tile // tiles
        first, count, row = sequence, tl.full([], 1, tl.int32), tile % tiles * rows
    else:
        # Sequence i starts at tile (q_starts[i] * group) // rows + i, which leaves room for its last.
        sequence, high = tl.full([], 0, tl.int32), b.sequences
        while sequence < high:
            step = tl.cdiv(high - sequence, 32)
            probe = sequence + (tl.arange(0, 32) + 1) * step
            start = tl.load(p.q_starts + probe * s.q_starts[0], probe <= high, 0, volatile=stale)
            reached = (probe <= high) & (start.to(tl.int64) * group // rows + probe <= tile)
            sequence = tl.max(tl.where(reached, probe, sequence))
            high = tl.minimum(high, sequence + step - 1)
        start = p.q_starts + sequence * s.q_starts[0]
        first = tl.minimum(tl.maximum(tl.load(start, volatile=stale), 0), b.tokens).to(tl.int32)
        end = tl.load(start + s.q_starts[0], sequence < b.sequences, b.tokens, volatile=stale)
        row = (tile - first * group // rows - sequence) * rows
        count = tl.where(row < 0, 0, tl.minimum(tl.maximum(end, first), b.tokens).to(tl.int32) - first)
    length = tl.load(p.seq_lens + sequence * s.seq_lens[0], sequence < b.sequences, 0, volatile=stale)
    # -1 stands for any length out of range.
    length = tl.where((length < 0) | (length > b.capacity), -1, length).to(tl.int32)
    return sequence, first, count, length, row


@triton.jit
def load_pages(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    sequence: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    stale: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """The page of each position, or -1 if not `wanted`. A contiguous cache has a page to a sequence."""
    if p.page_table is None:
        return tl.where(wanted, sequence, -1)
    else:
        row = p.page_table + sequence.to(tl.int64) * b.table_stride
        return tl.load(row + position // c.page_size * s.page_table[0], wanted, -1, volatile=stale)


@triton.jit
def exists(page: tl.tensor, b: tl.tuple) -> tl.tensor:
    return (page >= 0) & (page < b.pages)


@triton.jit
def slot(
    cache: tl.tensor,
    strides: tl.tuple,
    page: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Where one head of the key or value at `position` begins."""
    within = position % c.page_size if c.page_size else position
    start = cache + tl.cast(head, tl.int64) * strides[2] + page.to(tl.int64) * strides[0]
    return start + tl.cast(within, tl.int64) * strides[1]


@triton.jit
def head_start(x: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where a head begins in a tensor [T, heads, width]."""
    return x + token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def _head_tile(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, triton.next_power_of_2(width))[None, :]
    mask = live[:, None]
    if width != column.shape[1]:
        mask &= column < width
    return starts[:, None] + column.to(tl.int64) * stride, mask


@triton.jit
def load_heads(starts: tl.tensor, stride: tl.tensor, live: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """[R, width padded to a power of two] from each row's start, zero where not `live`."""
    pointers, mask = _head_tile(starts, stride, live, width)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_heads(
    starts: tl.tensor, stride: tl.tensor, x: tl.tensor, live: tl.tensor, width: tl.constexpr
) -> None:
    pointers, mask = _head_tile(starts, stride, live, width)
    tl.store(pointers, x, mask)
