"""Attention. Keys go in blocks at fixed positions, whose sums are added in ascending order."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from samebits.attention_args import AttentionArgs
from samebits.reference.cache import Slots, by_token, draft_paths, head_scale, sequences, slots
from samebits.reference.fixed import tiled_matmul, to_tiles, tree_sum, widen

KEY_BLOCK = 128
QUERY_CHUNK = 128

Blocks = tuple[torch.Tensor, ...]


class Masking(NamedTuple):
    """How a dot becomes a score, and which keys a query sees."""

    scale: float | None = None
    softcap: float | None = None
    causal: bool = True
    window: int | None = None
    chunk: int | None = None


def _blocks(cache: torch.Tensor, scale: torch.Tensor | None, at: Slots, low: int) -> Blocks:
    """The real entries `at`, which begin at position `low`, as zero-padded blocks [Hkv, KEY_BLOCK, D]."""
    entries = widen(cache[at])
    if scale is not None:
        entries *= head_scale(scale[at] if by_token(scale) else scale, entries)
    before = low % KEY_BLOCK
    padded = torch.nn.functional.pad(entries, (0, 0, 0, 0, before, -(before + len(entries)) % KEY_BLOCK))
    return padded.unflatten(0, (-1, KEY_BLOCK)).transpose(1, 2).contiguous().unbind()


def _attend(
    q: torch.Tensor, keys: Blocks, values: Blocks, seen: torch.Tensor, sinks: torch.Tensor, masking: Masking
) -> tuple[torch.Tensor, torch.Tensor]:
    """Queries [Q, Hq, D] over blocks of keys, of which `seen` [Q, keys] are visible."""
    count, kv_heads = len(q), len(keys[0])
    rows = q.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
    height = rows.shape[1]
    tiles = to_tiles(rows)
    scores = torch.cat([tiled_matmul(tiles, block.mT, height) for block in keys], -1)
    scores *= q.shape[-1] ** -0.5 if masking.scale is None else masking.scale
    if masking.softcap is not None:
        scores = torch.tanh(scores / masking.softcap) * masking.softcap
    scores.masked_fill_(~seen.repeat_interleave(height // count, 0), -torch.inf)
    sinks = sinks.view(kv_heads, -1, 1).repeat(1, count, 1)
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    base = top.masked_fill(top == -torch.inf, 0)
    weights = torch.exp(scores - base).unflatten(-1, (-1, KEY_BLOCK))
    masses = tree_sum(weights)
    acc, mass = scores.new_zeros(()), torch.exp(sinks - base)
    for index, block in enumerate(values):
        acc = acc + tiled_matmul(to_tiles(weights[:, :, index]), block, height)
        mass = mass + masses[:, :, index, None]
    both = torch.cat([acc / mass.masked_fill(mass == 0, 1), top + torch.log(mass)], -1)
    both = both.unflatten(1, (count, -1)).transpose(0, 1).flatten(1, 2)
    return both[..., :-1], both[..., -1]


def _spans(a: AttentionArgs, index: int, rows: slice, length: int) -> Iterator[tuple[slice, torch.Tensor]]:
    """Queries that can go together, and where the keys up to the last of them are stored."""
    stored = torch.arange(length, device=a.q.device)
    if a.draft_mask is None:
        for first in range(rows.start, rows.stop, QUERY_CHUNK):
            end = min(first + QUERY_CHUNK, rows.stop)
            yield slice(first, end), stored[: max(length - (rows.stop - end), 0)]
    elif length:
        paths = draft_paths(a, index, rows, length)
        cached, drafts = stored.split([length - len(paths), len(paths)])
        for row, path in enumerate(paths, rows.start):
            yield slice(row, row + 1), torch.cat([cached, drafts[path]])


def attention(a: AttentionArgs, masking: Masking, limit: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The unrounded output and the lse. `limit` is the longest sequence allowed."""
    q, device = widen(a.q), a.q.device
    if a.q_scale is not None:
        q = q * head_scale(a.q_scale, q)
    sinks = q.new_full(q.shape[1:2], -torch.inf) if a.sinks is None else widen(a.sinks).contiguous()
    out, lse = q.new_zeros(*q.shape[:2], a.v_cache.shape[-1]), sinks.repeat(len(q), 1)
    for index, rows, length in sequences(a, len(q), limit):
        for span, stored in _spans(a, index, rows, length):
            highs = torch.arange(span.start, span.stop, device=device) + 1 + len(stored) - span.stop
            if not masking.causal:
                highs, stored = torch.full_like(highs, length), torch.arange(length, device=device)
            lows = (highs - (masking.window or length)).clamp(min=0)
            if masking.chunk is not None:
                lows = torch.maximum(lows, (highs - 1) // masking.chunk * masking.chunk)
            low = int(lows[0])
            if len(stored) <= low:
                continue
            k_at, v_at = slots(a, index, stored[low:])
            keys, values = _blocks(a.k_cache, a.k_scale, k_at, low), _blocks(a.v_cache, a.v_scale, v_at, low)
            position = torch.arange(len(keys) * KEY_BLOCK, device=device) + low - low % KEY_BLOCK
            seen = (position >= lows[:, None]) & (position < highs[:, None])
            out[span], lse[span] = _attend(q[span], keys, values, seen, sinks, masking)
    return out, lse
