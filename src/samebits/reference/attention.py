"""Attention. Keys go in blocks at fixed absolute positions, whose sums are added in ascending order."""

import torch

from samebits.reference.cache import capacity_of, sequences, slots
from samebits.reference.fixed import tiled_matmul, to_tiles, tree_sum, widen

KEY_BLOCK = 128
QUERY_CHUNK = 128


def _blocks(cache: torch.Tensor, at: tuple[torch.Tensor, torch.Tensor], low: int) -> tuple[torch.Tensor, ...]:
    """The entries `at`, which begin at position `low`, as zero-padded blocks [Hkv, KEY_BLOCK, D]."""
    entries = widen(cache[at])
    before = low % KEY_BLOCK
    padded = torch.nn.functional.pad(entries, (0, 0, 0, 0, before, -(before + len(entries)) % KEY_BLOCK))
    return padded.unflatten(0, (-1, KEY_BLOCK)).transpose(1, 2).contiguous().unbind()


def _attend(
    q: torch.Tensor,
    keys: tuple[torch.Tensor, ...],
    values: tuple[torch.Tensor, ...],
    seen: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Queries [Q, Hq, D] over blocks of keys, of which `seen` [Q, keys] are visible."""
    count, kv_heads = len(q), len(keys[0])
    rows = widen(q).unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
    height = rows.shape[1]
    tiles = to_tiles(rows)
    scores = torch.cat([tiled_matmul(tiles, block.mT, height) for block in keys], -1) * scale
    scores.masked_fill_(~seen.repeat_interleave(height // count, 0), -torch.inf)
    top = scores.amax(-1, keepdim=True)
    weights = torch.exp(scores - top.masked_fill(top == -torch.inf, 0)).unflatten(-1, (-1, KEY_BLOCK))
    masses = tree_sum(weights)
    acc, mass = scores.new_zeros(()), scores.new_zeros(())
    for index, block in enumerate(values):
        acc = acc + tiled_matmul(to_tiles(weights[:, :, index]), block, height)
        mass = mass + masses[:, :, index, None]
    both = torch.cat([acc / mass.masked_fill(mass == 0, 1), top + torch.log(mass)], -1)
    both = both.unflatten(1, (count, -1)).transpose(0, 1).flatten(1, 2)
    return both[..., :-1], both[..., -1]


def attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    seq_lens: torch.Tensor,
    page_table: torch.Tensor | None = None,
    q_starts: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    limit: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The unrounded output and the lse. `limit` is the longest sequence allowed."""
    out = widen(q.new_zeros(*q.shape[:2], v_cache.shape[-1]))
    lse = out.new_full(q.shape[:2], -torch.inf)
    capacity = capacity_of(k_cache, page_table)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    for index, rows, length in sequences(
        len(q), seq_lens, q_starts, capacity if limit is None else min(capacity, limit)
    ):
        for first in range(rows.start, rows.stop, QUERY_CHUNK):
            chunk = slice(first, min(first + QUERY_CHUNK, rows.stop))
            after = torch.arange(chunk.start, chunk.stop, device=q.device) + 1 + length - rows.stop
            highs = after if causal else torch.full_like(after, length)
            lows = (after - (window or length)).clamp(min=0)
            low, high = int(lows[0]), int(highs[-1])
            if high <= low:
                continue
            at = slots(k_cache, page_table, index, torch.arange(low, high, device=q.device))
            keys, values = _blocks(k_cache, at, low), _blocks(v_cache, at, low)
            position = torch.arange(len(keys) * KEY_BLOCK, device=q.device) + low - low % KEY_BLOCK
            seen = (position >= lows[:, None]) & (position < highs[:, None])
            out[chunk], lse[chunk] = _attend(q[chunk], keys, values, seen, scale)
    return out, lse
