"""Per-head RMSNorm and RoPE of new queries and keys, and the store of keys and values in the cache:
alone in `append_kernel`, or as the prologue of `attention`.

The norm rounds to the input's type, as `rms_norm` would. The rotation is done in float32 and rounded once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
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
from samebits.kernels.rows import inverse_rms, normalize


class AppendArgs(NamedTuple):
    q: Any
    k_cache: Any
    v_cache: Any
    seq_lens: Any
    page_table: Any
    q_starts: Any
    k: Any
    v: Any
    table: Any
    q_weight: Any
    k_weight: Any
    out: Any


@dataclass(frozen=True)
class AppendConfig(CacheConfig):
    q_heads: int
    block_h: int


@triton.jit
def _rotate(
    p: tl.tuple,
    s: tl.tuple,
    starts: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor | None,
    weight_strides: tl.tuple,
    eps: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    """Load the heads that begin at `starts` [R], normalised and turned to their positions [R]."""
    x = load_heads(starts, stride, live, c.d)
    if c.rotary:
        half: tl.constexpr = c.rotary // 2
        column = tl.arange(0, x.shape[1])[None, :]
        if c.neox:
            pair, leads = column % half, column < half
            partner = pair + (1 - column // half) * half
        else:
            pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
        turns = live[:, None] & (column < c.rotary)
        other = tl.load(starts[:, None] + partner.to(tl.int64) * stride, turns, 0.0)
        # A padding token has no position, and turns as at 0.
        angle = p.table + tl.maximum(position, 0).to(tl.int64)[:, None] * s.table[0] + pair * s.table[1]
        cos, sin = tl.load(angle, turns, 0.0), tl.load(angle + half * s.table[1], turns, 0.0)
        if eps is not None:
            rstd = inverse_rms(x.to(tl.float32) * x.to(tl.float32), c.d, eps)
            x = normalize(x, rstd, tl.load(weight + column * weight_strides[0], column < c.d, 0.0))
            other = normalize(
                other, rstd, tl.load(weight + partner * weight_strides[0], column < c.rotary, 0.0)
            )
        turned = tl.fma(x.to(tl.float32), cos, other.to(tl.float32) * tl.where(leads, -sin, sin))
        x = tl.where(column < c.rotary, turned.to(x.dtype), x)
    return x


@triton.jit
def load_queries(
    p: tl.tuple,
    s: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    starts = head_start(p.q, s.q, token, head)
    return _rotate(p, s, starts, s.q[2], live, position, p.q_weight, s.q_weight, c.q_eps, c)


@triton.jit
def store_new(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    sequence: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Put the key and value of each (token, head) [R] in the cache."""
    page = load_pages(p, s, b, sequence, position, live & (position >= 0), False, c)
    v = load_heads(head_start(p.v, s.v, token, head), s.v[2], live, c.dv)
    k = _rotate(
        p, s, head_start(p.k, s.k, token, head), s.k[2], live, position, p.k_weight, s.k_weight, c.k_eps, c
    )
    store_heads(slot(p.k_cache, s.k_cache, page, position, head, c), s.k_cache[3], k, exists(page, b), c.d)
    store_heads(slot(p.v_cache, s.v_cache, page, position, head, c), s.v_cache[3], v, exists(page, b), c.dv)


@triton.jit(do_not_specialize=BATCH_SIZES)
def append_kernel(
    p: AppendArgs,
    s: tl.tuple,
    tokens: tl.int32,
    sequences: tl.int32,
    pages: tl.int32,
    capacity: tl.int32,
    table_stride: tl.int64,
    c: tl.constexpr,
) -> None:
    """Axis 0 is the token. Axis 1 counts blocks of KV heads, then blocks of query heads."""
    b = Batch(tokens, sequences, pages, capacity, table_stride)
    pdl.release(c)
    pdl.wait(c)
    sequence, first, count, length, index = locate(p, s, b, tl.program_id(0), 1, 1, False)
    if index >= count:
        return
    lane = tl.arange(0, c.block_h)
    token, position = first + index + lane * 0, length - count + index + lane * 0
    kv_blocks: tl.constexpr = triton.cdiv(c.kv_heads, c.block_h)
    if tl.program_id(1) < kv_blocks:
        head = tl.program_id(1) * c.block_h + lane
        store_new(p, s, b, sequence, token, head, position, head < c.kv_heads, c)
    elif p.q is not None:
        head = (tl.program_id(1) - kv_blocks) * c.block_h + lane
        q = load_queries(p, s, token, head, position, head < c.q_heads, c)
        q = tl.where(length < 0, float("nan"), q.to(tl.float32)).to(q.dtype)
        store_heads(head_start(p.out, s.out, token, head), s.out[2], q, head < c.q_heads, c.d)
