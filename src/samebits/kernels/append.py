"""Per-head RMSNorm and RoPE of new queries and keys, and the store of keys and values in the cache.

The norm rounds to the input's type, as `rms_norm` would. The rotation is done in float32 and rounded once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.cache import BATCH_SIZES, Batch, exists, load_pages, locate, slot
from samebits.kernels.rows import inverse_rms, normalize


class AppendArgs(NamedTuple):
    k: Any
    v: Any
    k_cache: Any
    v_cache: Any
    seq_lens: Any
    page_table: Any
    q_starts: Any
    table: Any
    q_weight: Any
    k_weight: Any
    q: Any
    out: Any


@dataclass(frozen=True)
class AppendConfig:
    q_heads: int
    kv_heads: int
    d: int
    dv: int
    page_size: int
    rotary: int  # 0 for no RoPE
    neox: bool
    q_eps: float | None
    k_eps: float | None
    block_h: int
    pdl: bool


@triton.jit
def _head_tile(
    x: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor, column: tl.tensor
) -> tl.tensor:
    at = token.to(tl.int64) * strides[0] + head.to(tl.int64)[:, None] * strides[1]
    return x + at + column.to(tl.int64)[None, :] * strides[2]


@triton.jit
def _rotated(
    p: tl.tuple,
    s: tl.tuple,
    source: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor | None,
    weight_strides: tl.tuple | None,
    eps: tl.constexpr,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    position: tl.tensor,
    placed: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Heads of one token of `source`, normalised and rotated. They are NaN if it is not `placed`."""
    column = tl.arange(0, triton.next_power_of_2(c.d))
    mask = live[:, None] & (column < c.d)[None, :]
    x = tl.load(_head_tile(source, strides, token, head, column), mask, 0.0)
    if c.rotary:
        half: tl.constexpr = c.rotary // 2
        turns = column < c.rotary
        if c.neox:
            pair, leads = column % half, column < half
            partner = pair + (1 - column // half) * half
        else:
            pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
        other = tl.load(_head_tile(source, strides, token, head, partner), live[:, None] & turns[None, :], 0.0)
        angle = p.table + position.to(tl.int64) * s.table[0] + pair * s.table[1]
        cos = tl.load(angle, turns & placed, float("nan"))[None, :]
        sin = tl.load(angle + half * s.table[1], turns & placed, 0.0)
        if eps is not None:
            rstd = inverse_rms(x.to(tl.float32) * x.to(tl.float32), c.d, eps)
            x = normalize(x, rstd, tl.load(weight + column * weight_strides[0], column < c.d, 0.0)[None, :])
            other = normalize(other, rstd, tl.load(weight + partner * weight_strides[0], turns, 0.0)[None, :])
        turned = tl.fma(x.to(tl.float32), cos, other.to(tl.float32) * tl.where(leads, -sin, sin)[None, :])
        x = tl.where(turns[None, :], turned.to(x.dtype), x)
    return x


@triton.jit
def _store_heads(
    starts: tl.tensor, stride: tl.tensor, x: tl.tensor, live: tl.tensor, width: tl.constexpr
) -> None:
    column = tl.arange(0, x.shape[1])[None, :]
    tl.store(starts[:, None] + column.to(tl.int64) * stride, x, live[:, None] & (column < width))


@triton.jit(do_not_specialize=[*BATCH_SIZES, "positions"])
def append_kernel(
    p: AppendArgs,
    s: tl.tuple,
    tokens: tl.int32,
    sequences: tl.int32,
    pages: tl.int32,
    capacity: tl.int32,
    table_stride: tl.int64,
    positions: tl.int32,
    c: tl.constexpr,
) -> None:
    """Axis 0 is the token. Axis 1 counts blocks of KV heads, then blocks of query heads."""
    b = Batch(tokens, sequences, pages, capacity, table_stride)
    pdl.release(True, c)
    pdl.wait(c)
    sequence, first, count, length, index = locate(p, s, b, tl.program_id(0), 1, 1, False)
    if index >= count:
        return
    token, position = first + index, length - count + index
    # A padding token has no position: its query turns as at position 0, and nothing is stored.
    turn = tl.maximum(position, 0)
    placed = (length >= 0) & (turn < positions)
    kv_blocks: tl.constexpr = triton.cdiv(c.kv_heads, c.block_h)

    if tl.program_id(1) < kv_blocks:
        head = tl.program_id(1) * c.block_h + tl.arange(0, c.block_h)
        live = head < c.kv_heads
        page = load_pages(p, s, b, sequence, turn, position >= 0, False, c)
        column = tl.arange(0, triton.next_power_of_2(c.dv))
        v = tl.load(_head_tile(p.v, s.v, token, head, column), live[:, None] & (column < c.dv)[None, :])
        k = _rotated(p, s, p.k, s.k, p.k_weight, s.k_weight, c.k_eps, token, head, live, turn, placed, c)
        live &= exists(page, b)
        _store_heads(slot(p.k_cache, s.k_cache, page, turn, head, c), s.k_cache[3], k, live, c.d)
        _store_heads(slot(p.v_cache, s.v_cache, page, turn, head, c), s.v_cache[3], v, live, c.dv)
    elif p.q is not None:
        head = (tl.program_id(1) - kv_blocks) * c.block_h + tl.arange(0, c.block_h)
        live = head < c.q_heads
        q = _rotated(p, s, p.q, s.q, p.q_weight, s.q_weight, c.q_eps, token, head, live, turn, placed, c)
        _store_heads(p.out + token.to(tl.int64) * s.out[0] + head.to(tl.int64) * s.out[1], s.out[2], q, live, c.d)
