"""RoPE and the cache's store."""

import torch

from samebits.attention_args import AttentionArgs
from samebits.reference.cache import Slots, by_token, draft_paths, head_scale, sequences, slots
from samebits.reference.fixed import widen
from samebits.reference.rows import LIMITS, narrow, rms_norm


def _rotate(x: torch.Tensor, angles: torch.Tensor, style: str | None, start: int) -> torch.Tensor:
    """Heads x [T, H, D] turned by rows [T, R] of the table."""
    real = widen(x).clone()
    cos, sin = angles[:, None].to(real.dtype).chunk(2, -1)
    turning = real[..., start : start + angles.shape[1]]
    a, b = turning.chunk(2, -1) if style == "neox" else (turning[..., ::2], turning[..., 1::2])
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return real.to(x.dtype)


def _store(x: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor | float | None, at: Slots) -> None:
    if cache.dtype in LIMITS:
        real = widen(x)
        if isinstance(scale, torch.Tensor) and by_token(scale):
            scale[at] = (real.abs().amax(-1) / LIMITS[cache.dtype][1]).clamp(min=2.0**-126)
            scale = scale[at]
        x = narrow(real / head_scale(scale, real), cache.dtype)
    cache[at] = x.detach()


def append_kv(
    a: AttentionArgs, latent: bool, style: str | None, start: int, q_eps: float | None, k_eps: float | None
) -> torch.Tensor | None:
    positions = torch.full([len(a.k)], -1, device=a.k.device)
    stored, at = positions >= 0, positions.new_zeros(2, 2, len(a.k))
    for index, rows, length in sequences(a, len(a.k)):
        if a.table is not None and length > len(a.table):
            raise ValueError(f"seq_lens[{index}] is {length}; rope.table has only {len(a.table)} positions")
        placed = slice(max(rows.start, rows.stop - length), rows.stop)
        cached = length - (placed.stop - placed.start)
        positions[placed], stored[placed] = torch.arange(cached, length), True
        at[..., placed] = torch.stack([torch.stack(pair) for pair in slots(a, index, positions[placed])])
        if a.draft_mask is not None and length:
            positions[rows] = cached + draft_paths(a, index, rows, length).sum(1) - 1

    def turned(x: torch.Tensor, weight: torch.Tensor, eps: float | None) -> torch.Tensor:
        x = x if eps is None else rms_norm(x, weight, eps)
        return x.clone() if a.table is None else _rotate(x, a.table[positions.clamp(min=0)], style, start)

    k_at, v_at = ((pair[0, stored], pair[1, stored]) for pair in at)
    _store(turned(a.k, a.k_weight, k_eps)[stored], a.k_cache, a.k_scale, k_at)
    if not latent:
        _store(a.v[stored], a.v_cache, a.v_scale, v_at)
    elif by_token(a.v_scale):
        a.v_scale[v_at] = a.k_scale[k_at]
    return None if a.q is None else turned(a.q, a.q_weight, q_eps)
