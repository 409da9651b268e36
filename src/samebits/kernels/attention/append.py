"""Per-head RMSNorm and RoPE of new queries and keys, and the store of keys and values in the cache:
alone in `append_kernel`, or as the prologue of `attention`.

The norm rounds to the input's type, as `rms_norm` would. The rotation is done in float32 and rounded once,
and an 8-bit cache quantises that rounded value.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.attention_args import AttentionArgs
from samebits.kernels import pdl
from samebits.kernels.attention.batch import BatchSizes, locate, position_of, unpack
from samebits.kernels.attention.cache import (
    CacheConfig,
    exists,
    head_start,
    load_heads,
    place_of,
    slot,
    store_heads,
)
from samebits.kernels.conversions import E4M3_MAX, INT8_MAX, narrow, read_scale, scale_for, unscale
from samebits.kernels.norm import inverse_rms, normalize
from samebits.kernels.reductions import larger, largest


@dataclass(frozen=True)
class AppendConfig(CacheConfig):
    q_heads: int
    block_h: int


class RopeColumns(NamedTuple):
    """What RoPE does with each column of a head. It rotates columns in pairs."""

    column: Any
    rotated: Any  # the column is one of those that RoPE rotates
    pair: Any  # the index of its pair, and so of its angle in the table
    partner: Any  # the other column of its pair
    is_first: Any  # it is the first column of its pair


@triton.jit
def _rope_columns(least: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """Return the `RopeColumns` of a head that is padded to a power of two, and to at least `least`."""
    column = tl.arange(0, max(triton.next_power_of_2(c.d), least))[None, :]
    half: tl.constexpr = c.rotary // 2
    at = column - c.rope_start
    rotated = (at >= 0) & (at < c.rotary)
    if c.neox:
        return RopeColumns(
            column, rotated, at % half, c.rope_start + at % half + (1 - at // half) * half, at < half
        )
    else:
        return RopeColumns(column, rotated, at // 2, c.rope_start + (at ^ 1), at % 2 == 0)


@triton.jit
def load_rope_terms(
    p: tl.tuple,
    s: tl.tuple,
    position: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor | None,
    strides: tl.tuple,
    least: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """Load what `apply_rope` needs for each column: its cosine and sine, and with a norm, its own weight and
    its partner's. Without RoPE the tuple is empty.
    """
    terms: tl.tuple = ()
    if c.rotary:
        rope = _rope_columns(least, c)
        # A padding token has no position, and is rotated as position 0 is.
        angle = p.table + tl.maximum(position, 0).to(tl.int64)[:, None] * s.table[0] + rope.pair * s.table[1]
        wanted = live[:, None] & rope.rotated
        terms += (tl.load(angle, wanted, 0.0), tl.load(angle + c.rotary // 2 * s.table[1], wanted, 0.0))
        if weight is not None:
            own = tl.load(weight + rope.column * strides[0], rope.column < c.d, 0.0)
            terms += (own, tl.load(weight + rope.partner * strides[0], rope.rotated, 0.0))
    return terms


@triton.jit
def load_unrotated(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, least: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """Load the heads that begin at `starts` [R]. With RoPE, a second tile holds each column's partner."""
    heads: tl.tuple = (load_heads(starts, stride, live, c.d, least),)
    if c.rotary:
        rope = _rope_columns(least, c)
        partners = starts[:, None] + rope.partner.to(tl.int64) * stride
        heads += (tl.load(partners, live[:, None] & rope.rotated, 0.0),)
    return heads


@triton.jit
def apply_rope(heads: tl.tuple, terms: tl.tuple, eps: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """Normalise and rotate loaded heads. Callers load first, so that all loads are in flight at once."""
    x = heads[0]
    if c.rotary:
        other, rope = heads[1], _rope_columns(x.shape[1], c)
        cos, sin = terms[:2]
        if eps is not None:
            weight, partner_weight = terms[2:]
            rstd = inverse_rms(x.to(tl.float32) * x.to(tl.float32), c.d, eps)
            x, other = normalize(x, rstd, weight), normalize(other, rstd, partner_weight)
        result = tl.fma(x.to(tl.float32), cos, other.to(tl.float32) * tl.where(rope.is_first, -sin, sin))
        x = tl.where(rope.rotated, result.to(x.dtype), x)
    return x


@triton.jit
def _scale_of(
    x: tl.tensor,
    given: tl.tensor | None,
    strides: tl.tuple,
    by_token: tl.constexpr,
    head: tl.tensor,
    live: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return each row's scale. It is computed from the row if `by_token`, and otherwise given or 1."""
    if by_token:
        peak = largest(tl.abs(x.to(tl.float32)), 1)
        return larger(scale_for(peak, INT8_MAX if dtype == tl.int8 else E4M3_MAX), peak * 0.0)
    elif given is not None:
        return read_scale(given, head * strides[2] + live * 0, live)
    else:
        return tl.full(live.shape, 1.0, tl.float32)


@triton.jit
def store_new(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    owner: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Put the key and value of each (token, head) [R] in the cache. Drafts go in their order in the batch."""
    at = owner.length - owner.tokens + token - owner.first
    place = place_of(p, s, b, owner.sequence, at, live & (at >= 0), False, c)
    terms = load_rope_terms(
        p, s, position_of(p, s, owner, token, False, c), live, p.k_weight, s.k_weight, 1, c
    )
    heads = load_unrotated(head_start(p.k, s.k, token, head), s.k[2], live, 1, c)
    if not c.latent:
        v = load_heads(head_start(p.v, s.v, token, head), s.v[2], live, c.dv)
    k, found = apply_rope(heads, terms, c.k_eps, c), exists(p, b, place)

    dtype: tl.constexpr = p.k_cache.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        k_scale = _scale_of(k, p.k_scale, s.k_scale, c.k_by_token, head, live, dtype)
        k, v_scale = narrow(unscale(k.to(tl.float32), k_scale[:, None]), dtype), k_scale
        if not c.latent:
            v_scale = _scale_of(v, p.v_scale, s.v_scale, c.v_by_token, head, live, dtype)
            v = narrow(unscale(v.to(tl.float32), v_scale[:, None]), dtype)
        if c.k_by_token:
            tl.store(slot(p.k_scale, s.k_scale, place.page, at, head, c), k_scale, found)
        if c.v_by_token:
            tl.store(slot(p.v_scale, s.v_scale, place.v_page, at, head, c), v_scale, found)
    store_heads(slot(p.k_cache, s.k_cache, place.page, at, head, c), s.k_cache[3], k, found, c.d)
    if not c.latent:
        store_heads(slot(p.v_cache, s.v_cache, place.v_page, at, head, c), s.v_cache[3], v, found, c.dv)


@triton.jit
def append_kernel(p: AttentionArgs, s: tl.tuple, sizes: BatchSizes, c: tl.constexpr) -> None:
    """Axis 0 is the token. Axis 1 counts blocks of KV heads, then blocks of query heads."""
    b = unpack(sizes)
    pdl.release(c)
    pdl.wait(c)
    owner, index = locate(p, s, b, tl.program_id(0), 1, 1, False, c)
    if index >= owner.tokens:
        return
    offset = tl.arange(0, c.block_h)
    token = owner.first + index + offset * 0
    kv_blocks: tl.constexpr = triton.cdiv(c.kv_heads, c.block_h)
    if tl.program_id(1) < kv_blocks:
        head = tl.program_id(1) * c.block_h + offset
        store_new(p, s, b, owner, token, head, head < c.kv_heads, c)
    elif p.q is not None:
        head = (tl.program_id(1) - kv_blocks) * c.block_h + offset
        live = head < c.q_heads
        position = position_of(p, s, owner, token, False, c)
        terms = load_rope_terms(p, s, position, live, p.q_weight, s.q_weight, 1, c)
        q = apply_rope(
            load_unrotated(head_start(p.q, s.q, token, head), s.q[2], live, 1, c), terms, c.q_eps, c
        )
        q = tl.where(owner.length < 0, float("nan"), q.to(tl.float32)).to(q.dtype)
        store_heads(head_start(p.out, s.out, token, head), s.out[2], q, live, c.d)
