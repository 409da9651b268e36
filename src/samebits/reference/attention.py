"""Attention. Keys go in blocks at fixed positions, whose sums are added in ascending order.

Each BLAS call takes one tile of queries and one block of keys, for all KV heads. The rest is done for a whole
stack at once. A block that is hidden from a query adds exactly 0 to its sums.
"""

import torch

from samebits.attention_args import AttentionArgs
from samebits.reference.cache import head_scale, read
from samebits.reference.fixed import row_sum, widen
from samebits.reference.layout import read_layout
from samebits.reference.spans import KEY_BLOCK, QUERY_TILE, Masking, Stack, stacks


def _softmax(
    dots: torch.Tensor, hidden: torch.Tensor, sinks: torch.Tensor | None, scale: float, softcap: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn dots [S, B, T, Hkv, QUERY_TILE, KEY_BLOCK] into weights. Returns each query's mass and its lse."""
    scores = dots.mul_(scale)
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    top = scores.masked_fill_(hidden, -torch.inf).amax((1, -1), keepdim=True)
    top.clamp_(min=torch.finfo(top.dtype).min)
    if sinks is not None:
        top = torch.maximum(top, sinks.view_as(top))
    mass = row_sum(scores.sub_(top).exp_())
    if mass.shape[1] > 1:
        mass = mass.cumsum(1)[:, -1:]
    if sinks is not None:
        mass += torch.exp(sinks.view_as(top) - top)
    return mass, mass.log().add_(top)


def _attend(
    a: AttentionArgs, stack: Stack, q: torch.Tensor, sinks: torch.Tensor | None, masking: Masking
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs [R, Dv] and the lse [R] of the stack's rows q [R, D]."""
    keys, values = read(a.k_cache, a.k_scale, stack.k_at), read(a.v_cache, a.v_scale, stack.v_at)
    (kv_heads, d), dv = keys.shape[2:], values.shape[3]
    # A weight of 0 would not cancel an infinite value.
    by_key = values.view(-1, kv_heads * dv)
    for run in stack.stand_ins:
        by_key[run].zero_()

    dots = q.new_empty(*stack.hidden.shape[:3], kv_heads, QUERY_TILE, KEY_BLOCK)
    products = dots.view(-1, kv_heads, QUERY_TILE, KEY_BLOCK).unbind()
    tiles, blocks = q.view(-1, kv_heads, QUERY_TILE, d).unbind(), keys.permute(0, 2, 3, 1).unbind()
    for (tile, block), product in zip(stack.pairs, products, strict=True):
        torch.bmm(tiles[tile], blocks[block], out=product)

    scale = d**-0.5 if masking.scale is None else masking.scale
    mass, lse = _softmax(dots, stack.hidden, sinks, scale, masking.softcap)

    out = q.new_zeros(q.shape[0], dv)
    tiles, blocks = out.view(-1, kv_heads, QUERY_TILE, dv).unbind(), values.transpose(1, 2).unbind()
    for (tile, block), weights in zip(stack.pairs, products, strict=True):
        tiles[tile].baddbmm_(weights, blocks[block])
    # The mass is at least 1, unless the query sees nothing.
    return out.div_(mass.clamp(min=1).view(-1, 1)), lse.view(-1)


def attention(a: AttentionArgs, masking: Masking, limit: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The unrounded output and the lse. `limit` is the longest sequence allowed."""
    q = widen(a.q)
    if a.q_scale is not None:
        q = q * head_scale(a.q_scale, q)
    (tokens, heads, d), (kv_heads, dv) = q.shape, a.v_cache.shape[2:]
    q, sinks = q.reshape(-1, d), None if a.sinks is None else widen(a.sinks).repeat(tokens)
    out = q.new_zeros(tokens * heads, dv)
    lse = q.new_full([tokens * heads], -torch.inf) if sinks is None else sinks.clone()
    for stack in stacks(read_layout(a, tokens, limit), masking, heads, kv_heads):
        rows = stack.rows
        found = _attend(a, stack, q.index_select(0, rows), None if sinks is None else sinks[rows], masking)
        out.index_copy_(0, rows, found[0])
        lse.index_copy_(0, rows, found[1])
    return out.view(tokens, heads, dv), lse.view(tokens, heads)
