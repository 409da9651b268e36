"""The arguments that `attention` and `append_kv` share: a cache, and the batch laid over it."""

from typing import Any

import torch

from samebits.kernels.cache import Batch
from samebits.ops.checks import Meta, need_tensor, strides_of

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
        raise ValueError(f"{name} has {tokens} tokens and seq_lens {sequences} sequences; that needs q_starts")

    pages, capacity = m.k_cache.shape[:2]
    table_stride = 0
    if m.page_table is not None:
        need_tensor("page_table", m.page_table, INDEX, [sequences, "width"], device)
        if not capacity:
            raise ValueError(f"k_cache has shape {list(m.k_cache.shape)}; its page size must be at least 1")
        capacity, table_stride = capacity * m.page_table.shape[1], m.page_table.strides[0]
    if max_seq_len is not None:
        if max_seq_len < 0:
            raise ValueError(f"max_seq_len is {max_seq_len}; it must be at least 0")
        capacity = min(capacity, max_seq_len)
    return Batch(tokens, sequences, pages, min(capacity, MAX_LENGTH), table_stride)


def page_size(m: Any) -> int:
    """As kernels take it: 0 for a contiguous cache."""
    return 0 if m.page_table is None else m.k_cache.shape[1]


def cache_strides(m: Any) -> Any:
    """The strides of `m`, less the table's first: that is in `Batch`, so a new width compiles nothing."""
    return strides_of(m)._replace(page_table=m.page_table.strides[1:] if isinstance(m.page_table, Meta) else None)
