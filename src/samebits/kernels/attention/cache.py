"""Where a key or value is stored, and loading and storing whole heads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.layouts import columns_for


@dataclass(frozen=True)
class CacheConfig:
    """The shape of a cache, and the RoPE and norms that new tokens get on their way into it."""

    kv_heads: int
    d: int
    dv: int
    page_size: int  # 0 for a contiguous cache
    latent: bool  # a value is its key's first columns
    k_by_token: bool  # there is a scale for each token and head
    v_by_token: bool
    mask_words: int  # the 32-bit words in a row of the draft mask
    rotary: int  # the number of columns that RoPE rotates, or 0
    rope_start: int
    neox: bool
    q_eps: float | None
    k_eps: float | None
    pdl: bool


class Place(NamedTuple):
    """Where the keys and values at some positions are. A contiguous cache has a page to a sequence."""

    position: Any
    page: Any
    v_page: Any


@triton.jit
def _load_page(
    table: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    stale: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    return tl.load(table + row + position // c.page_size * strides[0], wanted, -1, volatile=stale)


@triton.jit
def place_of(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    sequence: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    stale: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """Look up the `Place` of a sequence's positions. Its pages are -1 where they are not `wanted`."""
    row = sequence.to(tl.int64)
    if p.page_table is None:
        page = tl.where(wanted, sequence, -1)
    else:
        page = _load_page(p.page_table, s.page_table, row * b.table_stride, position, wanted, stale, c)
    v_page = page
    if p.v_page_table is not None:
        v_page = _load_page(
            p.v_page_table, s.v_page_table, row * b.v_table_stride, position, wanted, stale, c
        )
    return Place(position, page, v_page)


@triton.jit
def exists(p: tl.tuple, b: tl.tuple, place: tl.tuple) -> tl.tensor:
    found = (place.page >= 0) & (place.page < b.pages)
    if p.v_page_table is not None:
        found &= (place.v_page >= 0) & (place.v_page < b.v_pages)
    return found


@triton.jit
def slot(
    cache: tl.tensor,
    strides: tl.tuple,
    page: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Return the address at which one head of the key, value or scale at `position` begins."""
    within = position % c.page_size if c.page_size else position
    start = cache + tl.cast(head, tl.int64) * strides[2] + page.to(tl.int64) * strides[0]
    return start + tl.cast(within, tl.int64) * strides[1]


@triton.jit
def head_start(x: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return the address at which a head begins in a tensor [T, heads, width]."""
    return x + token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def head_tile(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, width: tl.constexpr, padded: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    column = columns_for(starts, padded)
    mask = live[:, None]
    if width != padded:
        mask &= column < width
    return starts[:, None] + column.to(tl.int64) * stride, mask


@triton.jit
def load_heads(
    starts: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    width: tl.constexpr,
    least: tl.constexpr = 1,
    transposed: tl.constexpr = False,
) -> tl.tensor:
    """Load [R, width], padded to a power of two and to at least `least`. Rows not `live` are zero."""
    pointers, mask = head_tile(starts, stride, live, width, max(triton.next_power_of_2(width), least))
    if transposed:
        pointers, mask = pointers.T, mask.T
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_heads(
    starts: tl.tensor, stride: tl.tensor, x: tl.tensor, live: tl.tensor, width: tl.constexpr
) -> None:
    pointers, mask = head_tile(starts, stride, live, width, x.shape[1])
    tl.store(pointers, x, mask)
