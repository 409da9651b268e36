"""Per-head RMSNorm and RoPE of new queries and keys, and the store of keys and values in the cache:
alone in `append_kernel`, or as the prologue of `attention`.

The norm rounds to the input's type, as `rms_norm` would. The rotation is done in float32 and rounded once,
and an 8-bit cache quantises that rounded value.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.attention_args import AttentionArgs
from samebits.kernels import pdl
from samebits.kernels.attention.batch import Batch, locate, position_of, unpack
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


@triton.jit
def _columns(least: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """Each column of a head: its index, if it turns, its pair's angle, its partner, and if it leads it."""
    column = tl.arange(0, max(triton.next_power_of_2(c.d), least))[None, :]
    half: tl.constexpr = c.rotary // 2
    at = column - c.rope_start
    turns = (at >= 0) & (at < c.rotary)
    if c.neox:
        return column, turns, at % half, c.rope_start + at % half + (1 - at // half) * half, at < half
    else:
        return column, turns, at // 2, c.rope_start + (at ^ 1), at % 2 == 0


@triton.jit
def load_turning(
    p: tl.tuple,
    s: tl.tuple,
    position: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor | None,
    strides: tl.tuple,
    least: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """What `turn` needs of the model: cosines and sines, then the norm's weights and their partners'."""
    terms: tl.tuple = ()
    if c.rotary:
        column, turns, pair, partner, _ = _columns(least, c)
        # A padding token has no position, and turns as at 0.
        angle = p.table + tl.maximum(position, 0).to(tl.int64)[:, None] * s.table[0] + pair * s.table[1]
        wanted = live[:, None] & turns
        terms += (tl.load(angle, wanted, 0.0), tl.load(angle + c.rotary // 2 * s.table[1], wanted, 0.0))
        if weight is not None:
            own = tl.load(weight + column * strides[0], column < c.d, 0.0)
            terms += (own, tl.load(weight + partner * strides[0], turns, 0.0))
    return terms


@triton.jit
def load_unturned(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, least: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """The heads that begin at `starts` [R], and under RoPE each column's partner."""
    heads: tl.tuple = (load_heads(starts, stride, live, c.d, least),)
    if c.rotary:
        _, turns, _, partner, _ = _columns(least, c)
        heads += (tl.load(starts[:, None] + partner.to(tl.int64) * stride, live[:, None] & turns, 0.0),)
    return heads


@triton.jit
def turn(heads: tl.tuple, terms: tl.tuple, eps: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """Normalise and rotate. The loads are apart from this, so that they can all be in flight at once."""
    x = heads[0]
    if c.rotary:
        other = heads[1]
        _, turns, _, _, leads = _columns(x.shape[1], c)
        if eps is not None:
            rstd = inverse_rms(x.to(tl.float32) * x.to(tl.float32), c.d, eps)
            x, other = normalize(x, rstd, terms[2]), normalize(other, rstd, terms[3])
        turned = tl.fma(
            x.to(tl.float32), terms[0], other.to(tl.float32) * tl.where(leads, -terms[1], terms[1])
        )
        x = tl.where(turns, turned.to(x.dtype), x)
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
    """The scale of each row of x: found from the row, given, or 1."""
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
    terms = load_turning(p, s, position_of(p, s, owner, token, False, c), live, p.k_weight, s.k_weight, 1, c)
    heads = load_unturned(head_start(p.k, s.k, token, head), s.k[2], live, 1, c)
    if not c.latent:
        v = load_heads(head_start(p.v, s.v, token, head), s.v[2], live, c.dv)
    k, found = turn(heads, terms, c.k_eps, c), exists(p, b, place)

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
def append_kernel(p: AttentionArgs, s: tl.tuple, sizes: Batch, c: tl.constexpr) -> None:
    """Axis 0 is the token. Axis 1 counts blocks of KV heads, then blocks of query heads."""
    b = unpack(sizes)
    pdl.release(c)
    pdl.wait(c)
    owner, index = locate(p, s, b, tl.program_id(0), 1, 1, False, c)
    if index >= owner.tokens:
        return
    lane = tl.arange(0, c.block_h)
    token = owner.first + index + lane * 0
    kv_blocks: tl.constexpr = triton.cdiv(c.kv_heads, c.block_h)
    if tl.program_id(1) < kv_blocks:
        head = tl.program_id(1) * c.block_h + lane
        store_new(p, s, b, owner, token, head, head < c.kv_heads, c)
    elif p.q is not None:
        head = (tl.program_id(1) - kv_blocks) * c.block_h + lane
        live = head < c.q_heads
        position = position_of(p, s, owner, token, False, c)
        terms = load_turning(p, s, position, live, p.q_weight, s.q_weight, 1, c)
        q = turn(load_unturned(head_start(p.q, s.q, token, head), s.q[2], live, 1, c), terms, c.q_eps, c)
        q = tl.where(owner.length < 0, float("nan"), q.to(tl.float32)).to(q.dtype)
        store_heads(head_start(p.out, s.out, token, head), s.out[2], q, live, c.d)
