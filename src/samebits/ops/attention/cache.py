"""The arguments that `attention` and `append_kv` share: a cache, and the batch laid over it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from samebits.attention_args import AttentionArgs
from samebits.kernels.attention.batch import BatchSizes
from samebits.operands import BYTES, FLOATS, HALVES, Rope
from samebits.ops.checks import (
    Meta,
    need_bound,
    need_one_scale,
    need_record,
    need_tensor,
    norm_parts,
    strides_of,
)
from samebits.ops.launch import cdiv

INDEX = (torch.int32, torch.int64)
MAX_HEAD_SIZE = 256
# The one wider head: MLA's key, and the value that is its first columns.
WIDE_LATENT = (576, 512)
# The one other size past the limit, which keys and values must both have.
WIDE_HEAD = 512
MAX_LENGTH = 1 << 24
MAX_DRAFTS = 1024


def is_latent(k_cache: Any, v_cache: Any) -> bool:
    """Whether `v_cache` is a view of the first columns of `k_cache`."""
    return (
        isinstance(k_cache, torch.Tensor)
        and isinstance(v_cache, torch.Tensor)
        and k_cache.data_ptr() == v_cache.data_ptr()
        and v_cache.shape[-1:] < k_cache.shape[-1:]
        and k_cache.stride() == v_cache.stride()
    )


def by_token(scale: Any) -> bool:
    return isinstance(scale, Meta) and len(scale.shape) == 3


def check_scale(name: str, scale: Any, shape: Sequence[int], device: torch.device) -> None:
    """A scale is one number, one for each head, or of `shape`: one for each token and head."""
    if scale is None:
        return
    if isinstance(scale, Meta) and list(scale.shape) in (list(shape), [shape[-1]]):
        need_tensor(name, scale, [torch.float32] if by_token(scale) else FLOATS, device=device)
    elif isinstance(scale, Meta) and (scale.shape.numel() != 1 or len(scale.shape) > 1):
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; it must be a float or [] (per tensor), "
            f"[{shape[-1]}] (per head) or {list(shape)} (per token and head)"
        )
    else:
        need_one_scale(name, scale, device)


def scale_strides(scale: Any, rank: int) -> tuple[int, ...]:
    """Return a scale's strides, with 0 for each dimension along which it repeats."""
    given = scale.strides if isinstance(scale, Meta) and scale.shape.numel() > 1 else ()
    return (0,) * (rank - len(given)) + given


def _check_storage(m: AttentionArgs, new: Meta, sequences: int, latent: bool) -> None:
    slots: list[int | str] = [sequences, "capacity"] if m.page_table is None else ["pages", "page_size"]
    dtypes = (new.dtype, *BYTES) if new.dtype in HALVES else (*HALVES, *BYTES)
    need_tensor("k_cache", m.k_cache, dtypes, [*slots, "Hkv", new.shape[2]], new.device)
    pages = m.k_cache.shape[0] if m.v_page_table is None else "pages"
    need_tensor("v_cache", m.v_cache, [m.k_cache.dtype], [pages, *m.k_cache.shape[1:3], "Dv"], new.device)
    wide = (m.k_cache.shape[3], m.v_cache.shape[3]) == (WIDE_LATENT if latent else (WIDE_HEAD, WIDE_HEAD))
    for name, cache, scale in (("k", m.k_cache, m.k_scale), ("v", m.v_cache, m.v_scale)):
        if cache.shape[3] % 16 or not (0 < cache.shape[3] <= MAX_HEAD_SIZE or wide) or not cache.shape[2]:
            raise ValueError(
                f"{name}_cache has shape {list(cache.shape)}; it must have at least one head, of a size "
                f"that is a multiple of 16 up to {MAX_HEAD_SIZE}, or 576 with v_cache = k_cache[..., :512], "
                f"or {WIDE_HEAD} in two separate caches"
            )
        if scale is not None and cache.dtype not in BYTES:
            raise TypeError(f"{name}_scale is given for a {cache.dtype} cache; it needs e4m3 or int8")
        check_scale(f"{name}_scale", scale, cache.shape[:3], new.device)
    if latent and by_token(m.v_scale) and not by_token(m.k_scale):
        raise ValueError("v_scale is per token and k_scale is not; a v_cache inside k_cache has its scales")


def _check_tables(m: AttentionArgs, sequences: int, latent: bool) -> int:
    """Check the page tables, and return how many positions a sequence has room for."""
    size = m.k_cache.shape[1]
    if m.v_page_table is not None and (m.page_table is None or latent):
        raise ValueError("v_page_table is given; it needs a page_table, and a v_cache that is not in k_cache")
    if m.page_table is None:
        return size
    need_tensor("page_table", m.page_table, INDEX, [sequences, "width"], m.k_cache.device)
    if m.v_page_table is not None:
        need_tensor("v_page_table", m.v_page_table, INDEX, m.page_table.shape, m.k_cache.device)
    if not size or size % 16:
        raise ValueError(f"k_cache has shape {list(m.k_cache.shape)}; its page size must be a multiple of 16")
    return size * m.page_table.shape[1]


def check_cache(m: AttentionArgs, name: str, latent: bool, max_seq_len: int | None = None) -> BatchSizes:
    """Check the cache and the batch in `m` against its tensor `name`, [T, heads, D]."""
    new = getattr(m, name)
    tokens, device = new.shape[0], new.device
    need_tensor("seq_lens", m.seq_lens, INDEX, ["S"], device)
    (sequences,) = m.seq_lens.shape
    _check_storage(m, new, sequences, latent)
    if m.q_starts is not None:
        need_tensor("q_starts", m.q_starts, INDEX, [sequences + 1], device)
    elif tokens != sequences:
        raise ValueError(
            f"{name} has {tokens} tokens and seq_lens {sequences} sequences; that needs q_starts"
        )
    if m.draft_mask is not None:
        need_tensor("draft_mask", m.draft_mask, [torch.int32], [tokens, "words"], device)
        if not 0 < 32 * m.draft_mask.shape[1] <= MAX_DRAFTS:
            raise ValueError(
                f"draft_mask has {m.draft_mask.shape[1]} words a row; it must have 1 to {MAX_DRAFTS // 32}"
            )

    capacity = min(_check_tables(m, sequences, latent), MAX_LENGTH)
    if not m.k_cache.shape[0] or not m.v_cache.shape[0]:
        capacity = 0
    need_bound("max_seq_len", max_seq_len)
    if max_seq_len is not None:
        capacity = min(capacity, max_seq_len)
    if m.table is not None:
        capacity = min(capacity, m.table.shape[0])
    strides = (0 if table is None else table.strides[0] for table in (m.page_table, m.v_page_table))
    return BatchSizes(tokens, sequences, capacity, m.k_cache.shape[0], m.v_cache.shape[0], *strides)


class RopeOptions(NamedTuple):
    """The parts of a `Rope` that are not tensors."""

    style: str | None = None
    start: int = 0
    q_eps: float | None = None
    k_eps: float | None = None


def rope_parts(rope: Rope | None) -> tuple[tuple[Any, Any, Any], tuple[Any, ...]]:
    """Return a `Rope`'s tensors (table, q_weight, k_weight), and the fields of its `RopeOptions`."""
    if rope is None:
        return (None, None, None), ()
    need_record("rope", rope, Rope)
    q_weight, q_eps = norm_parts(rope.q_norm, "rope.q_norm")
    k_weight, k_eps = norm_parts(rope.k_norm, "rope.k_norm")
    return (rope.table, q_weight, k_weight), (rope.style, rope.start, q_eps, k_eps)


def check_new_tokens(m: AttentionArgs, like: Meta, rope_options: RopeOptions) -> None:
    """Check the k, v and RoPE in `m` against its cache, and against the dtype and tokens of `like`."""
    (kv_heads, d), dv = m.k_cache.shape[2:], m.v_cache.shape[3]
    need_tensor("k", m.k, [like.dtype], [like.shape[0], kv_heads, d], like.device)
    need_tensor("v", m.v, [like.dtype], [like.shape[0], kv_heads, dv], like.device)
    if m.table is not None:
        need_tensor("rope.table", m.table, [torch.float32], device=like.device)
        if rope_options.start + m.table.shape[1] > d:
            raise ValueError(
                f"rope.table is {m.table.shape[1]} wide from column {rope_options.start}; it must end by "
                f"the head size, {d}"
            )
    for name, weight in (("rope.q_norm.weight", m.q_weight), ("rope.k_norm.weight", m.k_weight)):
        if weight is not None:
            need_tensor(name, weight, FLOATS, [d], like.device)


def cache_fields(m: AttentionArgs, latent: bool, rope_options: RopeOptions, pdl: bool) -> dict[str, Any]:
    """The fields of a `CacheConfig`."""
    return {
        "kv_heads": m.k_cache.shape[2],
        "d": m.k_cache.shape[3],
        "dv": m.v_cache.shape[3],
        "page_size": 0 if m.page_table is None else m.k_cache.shape[1],
        "latent": latent,
        "k_by_token": by_token(m.k_scale),
        "v_by_token": by_token(m.v_scale),
        "mask_words": 0 if m.draft_mask is None else m.draft_mask.shape[1],
        "rotary": 0 if m.table is None else m.table.shape[1],
        "rope_start": rope_options.start,
        "neox": rope_options.style == "neox",
        "q_eps": rope_options.q_eps,
        "k_eps": rope_options.k_eps,
        "pdl": pdl,
    }


def cache_strides(m: AttentionArgs) -> AttentionArgs:
    """Return the strides of `m`, without the page tables' row strides.

    Those are in `BatchSizes`, so that a new table width compiles nothing.
    """
    return strides_of(m)._replace(
        page_table=m.page_table and m.page_table.strides[1:],
        v_page_table=m.v_page_table and m.v_page_table.strides[1:],
        k_scale=m.k_scale and scale_strides(m.k_scale, 3),
        v_scale=m.v_scale and scale_strides(m.v_scale, 3),
        q_scale=m.q_scale and scale_strides(m.q_scale, 2),
        out_scale=None,
        states=None,
    )


def count_tiles(m: AttentionArgs, batch: BatchSizes, rows: int, weight: int) -> int:
    """Return the number of tiles that `locate` expects, where a tile has `rows` and a token `weight`."""
    if m.q_starts is None:
        return batch.sequences * cdiv(weight, rows)
    return batch.tokens * weight // rows + batch.sequences + 1
