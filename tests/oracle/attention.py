"""Attention over one sequence, and the merging of attention's results."""

import torch


def attention(q, k, v, sinks=None, scale=None, softcap=None, causal=True, window=None, chunk=None):
    """Return out and the lse of q [T, Hq, D], the last positions of the sequence k, v [L, Hkv, D]."""
    q, group = q.double(), q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("thd,lhd->thl", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)

    key = torch.arange(len(k), device=q.device)
    query = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None, None]
    seen = (key <= query) | (not causal)
    if window is not None:
        seen &= query - key < window
    if chunk is not None:
        seen &= key // chunk == query // chunk
    scores = scores.masked_fill(~seen, -torch.inf)

    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    weights = torch.exp(scores - lse[..., None]).masked_fill(~seen, 0)
    return torch.einsum("thl,lhd->thd", weights, v), lse


def merge_states(outs, lses):
    """Return out and the lse of the states that lie along the first dimension."""
    return (outs.double() * lses.double().softmax(0)[..., None]).sum(0), lses.double().logsumexp(0)
