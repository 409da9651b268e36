"""RoPE, and appending to the cache."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from samebits.attention_args import AttentionArgs
from samebits.cpu.cache import by_token, write
from samebits.cpu.fixed import untracked, widen
from samebits.cpu.layout import (
    REMEMBERED_LAYOUTS,
    BatchLayout,
    Slots,
    draft_paths,
    read_layout,
    sequences,
    slots,
)
from samebits.cpu.norm import rms_norm


class _Places(NamedTuple):
    positions: torch.Tensor  # of every row, for RoPE
    stored: torch.Tensor | None  # the rows that go into the cache, unless all do
    k_at: Slots
    v_at: Slots


@functools.lru_cache(REMEMBERED_LAYOUTS)
def _place(layout: BatchLayout, table_rows: int | None) -> _Places:
    owners, places, positions = np.zeros((3, layout.tokens), np.int64)
    stored = np.zeros(layout.tokens, bool)
    for index, rows, length in sequences(layout):
        if table_rows is not None and length > table_rows:
            raise ValueError(f"seq_lens[{index}] is {length}; rope.table has only {table_rows} positions")
        cached = max(length - len(rows), 0)
        new = slice(rows.stop - (length - cached), rows.stop)
        stored[new], owners[new] = True, index
        positions[new] = places[new] = np.arange(cached, length)
        if layout.draft_mask is not None and length:
            positions[new] = cached + draft_paths(layout, index, rows, length).sum(1) - 1
    return _Places(
        torch.from_numpy(positions.clip(min=0)),
        None if stored.all() else torch.from_numpy(stored),
        *slots(layout, owners[stored], places[stored]),
    )


def _rotate(x: torch.Tensor, angles: torch.Tensor, style: str | None, start: int) -> None:
    """Rotate heads x [T, H, D] in place, by rows [T, R] of the table."""
    rotated = x if angles.shape[1] == x.shape[2] else x[..., start : start + angles.shape[1]]
    real = widen(rotated)
    cos, sin = widen(angles).unsqueeze(1).chunk(2, -1)
    a, b = real.chunk(2, -1) if style == "neox" else (real[..., ::2], real[..., 1::2])
    a_sin, b_sin = a * sin, b * sin
    a.mul_(cos).sub_(b_sin)
    b.mul_(cos).add_(a_sin)
    rotated.copy_(real)


def append_kv(
    a: AttentionArgs, latent: bool, style: str | None, start: int, q_eps: float | None, k_eps: float | None
) -> torch.Tensor | None:
    """Store the new tokens in the cache, and return q after its norm and RoPE, if there is a q."""
    tokens, kv_heads, _ = a.k.shape
    positions, stored, k_at, v_at = _place(
        read_layout(a, tokens), None if a.table is None else a.table.shape[0]
    )
    given = ((a.k, a.k_weight, k_eps), (a.q, a.q_weight, q_eps))
    normed = [x if eps is None else rms_norm(x, weight, eps) for x, weight, eps in given if x is not None]
    heads = untracked(torch.cat(normed, 1))
    if a.table is not None:
        _rotate(heads, a.table.index_select(0, positions), style, start)
    k, q = heads.split_with_sizes([kv_heads, heads.shape[1] - kv_heads], 1)

    write(k if stored is None else k[stored], a.k_cache, a.k_scale, k_at)
    if not latent:
        write(a.v if stored is None else a.v[stored], a.v_cache, a.v_scale, v_at)
    elif by_token(a.v_scale):
        a.v_scale[v_at] = a.k_scale[k_at]
    return None if a.q is None else q.contiguous()
