"""Attention. A query's softmax weights are relative to its largest score, `row_max`, and sum to `row_sum`."""

import torch

from samebits.attention_args import AttentionArgs
from samebits.cpu.cache import head_scale, read
from samebits.cpu.fixed import compiled, readable, widen
from samebits.cpu.layout import read_layout
from samebits.cpu.spans import Masking, Stack, stacks


def _gathered(a: AttentionArgs, stack: Stack) -> tuple[torch.Tensor, torch.Tensor, Stack]:
    """Return the stack's dequantised keys and values as caches of one page, and the stack placed there."""
    places = torch.arange(len(stack.k_at[0]), device=a.k_cache.device)
    at = torch.zeros_like(places), places
    k, v = read(a.k_cache, a.k_scale, stack.k_at), read(a.v_cache, a.v_scale, stack.v_at)
    return k[None], v[None], stack._replace(k_at=at, v_at=at)


def attention(a: AttentionArgs, masking: Masking, limit: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the unrounded output and the lse. `limit` is the longest sequence allowed."""
    q = widen(a.q)
    if a.q_scale is not None:
        q = q * head_scale(a.q_scale, q)
    q, (tokens, heads, d) = q.contiguous(), q.shape
    out, row_sum = q.new_zeros(tokens, heads, a.v_cache.shape[3]), q.new_zeros(tokens, heads, 1)
    row_max = torch.full_like(row_sum, torch.finfo(q.dtype).min)
    attend = compiled("attention").attend
    scale = d**-0.5 if masking.scale is None else masking.scale
    in_place = readable(a.k_cache) and readable(a.v_cache)
    for stack in stacks(read_layout(a, tokens, limit), masking):
        k, v, placed = (a.k_cache, a.v_cache, stack) if in_place else _gathered(a, stack)
        attend(q, k, v, placed, scale, masking.softcap, (out, row_max, row_sum))
    if a.sinks is not None:
        sinks = widen(a.sinks)[:, None]
        keys_max, row_max = row_max, torch.maximum(row_max, sinks)
        share = torch.exp(keys_max - row_max)
        out, row_sum = out.mul_(share), row_sum * share + torch.exp(sinks - row_max)
    # The row_sum is at least 1, unless the query sees nothing.
    return out.div_(row_sum.clamp(min=1)), row_sum.log_().add_(row_max).squeeze(2)
