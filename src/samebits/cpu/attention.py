"""Attention. A query's weights are relative to its top score, and their sum is its mass."""

import torch

from samebits.attention_args import AttentionArgs
from samebits.cpu.cache import head_scale, read
from samebits.cpu.fixed import compiled, readable, widen
from samebits.cpu.layout import read_layout
from samebits.cpu.spans import Masking, Stack, stacks


def _attend_plainly(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    stack: Stack,
    scale: float,
    softcap: float | None,
    sums: tuple[torch.Tensor, ...],
) -> None:
    (out, top, mass), keys, values = sums, k[stack.k_at].to(q.dtype), v[stack.v_at].to(q.dtype)
    for row, low, count in stack.sights.tolist():
        scores = q[row].unflatten(0, (k.shape[2], -1)) @ keys[low : low + count].permute(1, 2, 0) * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        best = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(q.dtype).min)
        weights = torch.exp(scores - best)
        found = weights @ values[low : low + count].transpose(0, 1), best, weights.sum(-1, keepdim=True)
        out[row], top[row], mass[row] = (x.flatten(0, 1) for x in found)


def _gathered(a: AttentionArgs, stack: Stack) -> tuple[torch.Tensor, torch.Tensor, Stack]:
    """The real values of the stack's keys, as a cache of one page."""
    places = torch.arange(len(stack.k_at[0]), device=a.k_cache.device)
    at = torch.zeros_like(places), places
    k, v = read(a.k_cache, a.k_scale, stack.k_at), read(a.v_cache, a.v_scale, stack.v_at)
    return k[None], v[None], stack._replace(k_at=at, v_at=at)


def attention(a: AttentionArgs, masking: Masking, limit: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The unrounded output and the lse. `limit` is the longest sequence allowed."""
    q = widen(a.q)
    if a.q_scale is not None:
        q = q * head_scale(a.q_scale, q)
    q, (tokens, heads, d) = q.contiguous(), q.shape
    out, mass = q.new_zeros(tokens, heads, a.v_cache.shape[3]), q.new_zeros(tokens, heads, 1)
    top = torch.full_like(mass, torch.finfo(q.dtype).min)
    attend = compiled("attention").attend if q.is_cpu and q.dtype == torch.float32 else _attend_plainly
    scale = d**-0.5 if masking.scale is None else masking.scale
    in_place = readable(a.k_cache) and readable(a.v_cache)
    for stack in stacks(read_layout(a, tokens, limit), masking):
        k, v, placed = (a.k_cache, a.v_cache, stack) if in_place else _gathered(a, stack)
        attend(q, k, v, placed, scale, masking.softcap, (out, top, mass))
    if a.sinks is not None:
        sinks = widen(a.sinks)[:, None]
        keys_top, top = top, torch.maximum(top, sinks)
        share = torch.exp(keys_top - top)
        out, mass = out.mul_(share), mass * share + torch.exp(sinks - top)
    # The mass is at least 1, unless the query sees nothing.
    return out.div_(mass.clamp(min=1)), mass.log_().add_(top).squeeze(2)
