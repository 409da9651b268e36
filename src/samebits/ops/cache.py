"""The arguments that `attention` and `append_kv` share: a cache, and the batch laid over it."""

from typing import Any, NamedTuple

import torch

from samebits.kernels.cache import Batch
from samebits.operands import FLOATS, Rope
from samebits.ops.checks import Meta, need_tensor, strides_of
from samebits.ops.launch import cdiv
from samebits.ops.rows import norm_parts

INDEX = (torch.int32, torch.int64)
MAX_HEAD_SIZE = 256
MAX_LENGTH = 1 << 24


def check_cache(m: Any, name: str, max_seq_len: int | None = None) -> Batch:
    """Check the caches, lengths, table and starts in `m` against its tensor `name`, [T, heads, D]."""
    new = getattr(m, name)
    tokens, _, d = new.shape
    device = new.device
    need_tensor("seq_lens", m.seq_lens, INDEX, ["S"], device)
    (sequences,) = m.seq_lens.shape
    slots: list[int | str] = [sequences, "capacity"] if m.page_table is None else ["pages", "page_size"]
    need_tensor("k_cache", m.k_cache, [new.dtype], [*slots, "Hkv", d], device)
    need_tensor("v_cache", m.v_cache, [new.dtype], [*m.k_cache.shape[:3], "Dv"], device)
    for cache in ("k_cache", "v_cache"):
        shape = getattr(m, cache).shape
        if shape[3] % 16 or not 0 < shape[3] <= MAX_HEAD_SIZE or not shape[2]:
            raise ValueError(
                f"{cache} has shape {list(shape)}; it must have at least one head, of a size that is a "
                f"multiple of 16 up to {MAX_HEAD_SIZE}"
            )
    if m.q_starts is not None:
        need_tensor("q_starts", m.q_starts, INDEX, [sequences + 1], device)
    elif tokens != sequences:
        raise ValueError(
            f"{name} has {tokens} tokens and seq_lens {sequences} sequences; that needs q_starts"
        )

    pages, capacity = m.k_cache.shape[:2]
    table_stride = 0
    if m.page_table is not None:
        need_tensor("page_table", m.page_table, INDEX, [sequences, "width"], device)
        if not capacity or capacity % 16:
            raise ValueError(
                f"k_cache has shape {list(m.k_cache.shape)}; its page size must be a multiple of 16"
            )
        capacity, table_stride = capacity * m.page_table.shape[1], m.page_table.strides[0]
    if max_seq_len is not None:
        if max_seq_len < 0:
            raise ValueError(f"max_seq_len is {max_seq_len}; it must be at least 0")
        capacity = min(capacity, max_seq_len)
    if m.table is not None:
        capacity = min(capacity, m.table.shape[0])
    return Batch(tokens, sequences, pages, min(capacity, MAX_LENGTH), table_stride)


class Turning(NamedTuple):
    """The parts of a `Rope` that are not tensors."""

    style: str | None = None
    q_eps: float | None = None
    k_eps: float | None = None


def rope_parts(rope: Rope | None) -> tuple[tuple[Any, Any, Any], Turning]:
    """The table, q_weight and k_weight for a kernel's arguments, and the rest for its plan."""
    if rope is None:
        return (None, None, None), Turning()
    if not isinstance(rope, Rope):
        raise TypeError(f"rope is a {type(rope).__name__}; it must be a samebits.Rope")
    q_weight, q_eps = norm_parts(rope.q_norm, "rope.q_norm")
    k_weight, k_eps = norm_parts(rope.k_norm, "rope.k_norm")
    return (rope.table, q_weight, k_weight), Turning(rope.style, q_eps, k_eps)


def check_new_tokens(m: Any, tokens: int) -> None:
    """Check the k, v and RoPE in `m` against its cache."""
    (kv_heads, d), dv = m.k_cache.shape[2:], m.v_cache.shape[3]
    dtype, device = m.k_cache.dtype, m.k_cache.device
    need_tensor("k", m.k, [dtype], [tokens, kv_heads, d], device)
    need_tensor("v", m.v, [dtype], [tokens, kv_heads, dv], device)
    if m.table is not None:
        need_tensor("rope.table", m.table, [torch.float32], device=device)
        if m.table.shape[1] > d:
            raise ValueError(f"rope.table is {m.table.shape[1]} wide; it must be at most the head size, {d}")
    for name, weight in (("rope.q_norm.weight", m.q_weight), ("rope.k_norm.weight", m.k_weight)):
        if weight is not None:
            need_tensor(name, weight, FLOATS, [d], device)


def cache_fields(m: Any, turning: Turning, pdl: bool) -> dict[str, Any]:
    """The fields of a `CacheConfig`."""
    return {
        "kv_heads": m.k_cache.shape[2],
        "d": m.k_cache.shape[3],
        "dv": m.v_cache.shape[3],
        "page_size": 0 if m.page_table is None else m.k_cache.shape[1],
        "rotary": 0 if m.table is None else m.table.shape[1],
        "neox": turning.style == "neox",
        "q_eps": turning.q_eps,
        "k_eps": turning.k_eps,
        "pdl": pdl,
    }


def cache_strides(m: Any) -> Any:
    """The strides of `m`, less the table's first: that is in `Batch`, so a new width compiles nothing."""
    return strides_of(m)._replace(
        page_table=m.page_table.strides[1:] if isinstance(m.page_table, Meta) else None
    )


def count_tiles(m: Any, batch: Batch, rows: int, group: int) -> int:
    """The grid that `locate` expects, for tiles of `rows` where a token is `group` rows."""
    if m.q_starts is None:
        return batch.sequences * cdiv(group, rows)
    return batch.tokens * group // rows + batch.sequences + 1
