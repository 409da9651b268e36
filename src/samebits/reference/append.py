"""RoPE and the cache's store."""

import torch

from samebits.operands import Norm, Rope
from samebits.reference.cache import capacity_of, sequences, slots
from samebits.reference.fixed import widen
from samebits.reference.rows import rms_norm


def rotate(x: torch.Tensor, positions: torch.Tensor, rope: Rope, norm: Norm | None) -> torch.Tensor:
    """Heads x [T, H, D] at positions [T], normalised and rotated."""
    if norm is not None:
        x = rms_norm(x, norm.weight, norm.eps)
    real = widen(x).clone()
    cos, sin = rope.table[positions, None].to(real.dtype).chunk(2, -1)
    turning = real[..., : rope.table.shape[1]]
    a, b = turning.chunk(2, -1) if rope.style == "neox" else (turning[..., ::2], turning[..., 1::2])
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return real.to(x.dtype)


def append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    seq_lens: torch.Tensor,
    page_table: torch.Tensor | None,
    q_starts: torch.Tensor | None,
    q: torch.Tensor | None,
    rope: Rope | None,
) -> torch.Tensor | None:
    positions = torch.full([len(k)], -1, device=k.device)
    at = torch.zeros(2, len(k), dtype=torch.long, device=k.device)
    for index, rows, length in sequences(len(k), seq_lens, q_starts, capacity_of(k_cache, page_table)):
        if rope is not None and length > len(rope.table):
            raise ValueError(
                f"seq_lens[{index}] is {length}; rope.table has only {len(rope.table)} positions"
            )
        placed = slice(max(rows.start, rows.stop - length), rows.stop)
        positions[placed] = torch.arange(length - (placed.stop - placed.start), length)
        at[:, placed] = torch.stack(slots(k_cache, page_table, index, positions[placed]))
    if rope is not None:
        k = rotate(k, positions.clamp(min=0), rope, rope.k_norm)
    stored = positions >= 0
    k_cache[tuple(at[:, stored])], v_cache[tuple(at[:, stored])] = k.detach()[stored], v.detach()[stored]
    if q is None:
        return None
    return q.clone() if rope is None else rotate(q, positions.clamp(min=0), rope, rope.q_norm)
