"""The gradients of attention, from its output and its log-sum-exp.

A sink is in the log-sum-exp and has no value, so it changes no formula for the queries, keys and values.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from samebits.attention_args import AttentionArgs
from samebits.cpu.spans import Masking
from samebits.operands import BYTES
from samebits.ops.attention.cache import MAX_HEAD_SIZE
from samebits.ops.autograd import Run, backward_pass, has_no_gradient
from samebits.settings import as_python

# The most scores that are in memory at a time.
CHUNK_SCORES = 1 << 25
# With any of these, the op has no gradient.
_WITHOUT_GRADIENT = ("k", "q_scale", "out_scale", "draft_mask", "beam_indices", "group_starts", "out")


def _sinks_gradient(sinks: torch.Tensor, lse: torch.Tensor, baselines: torch.Tensor) -> torch.Tensor:
    """A query's baseline is the mean gradient of its softmax weights, less the gradient of its lse."""
    return -((sinks - lse).exp() * baselines).sum(0)


def _hidden(positions: torch.Tensor, keys: torch.Tensor, masking: Masking) -> torch.Tensor:
    """Which keys each query does not see."""
    hidden = (keys > positions) & masking.causal
    if masking.window is not None:
        hidden |= keys <= positions - masking.window
    if masking.chunk is not None:
        hidden |= keys // masking.chunk != positions // masking.chunk
    return hidden


def _sequence_gradients(
    queries: tuple[torch.Tensor, ...], k: torch.Tensor, v: torch.Tensor, masking: Masking
) -> tuple[torch.Tensor, ...]:
    """The queries' baselines and the gradients of q, k and v, in float32.

    The queries are the last positions of k and v [L, Hkv, D]. `queries` holds q, the output's gradient, the
    log-sum-exp and its gradient.
    """
    (tokens, heads, d), (length, kv_heads, _) = queries[0].shape, k.shape
    q, d_out, lse, d_lse = (x.float().unflatten(1, (kv_heads, -1)) for x in queries)
    k, v, scale = k.float(), v.float(), d**-0.5 if masking.scale is None else masking.scale
    baselines, d_q, d_k, d_v = map(torch.zeros_like, (lse, q, k, v))
    cached, step = length - tokens, max(CHUNK_SCORES // max(heads * length, 1), 1)
    places = torch.arange(min(cached, 0), length, device=q.device)
    for first in range(0, tokens if length else 0, step):
        rows = slice(first, min(first + step, tokens))
        end = max(cached + rows.stop, 0) if masking.causal else length
        keys = slice(masking.first_key(max(cached + first + 1, 1)), end)
        hidden = _hidden(places[-tokens:][rows, None, None, None], places[-length:][keys], masking)
        scores = torch.einsum("thgd,lhd->thgl", q[rows], k[keys]) * scale
        if masking.softcap is not None:
            scores = masking.softcap * torch.tanh(scores / masking.softcap)
        weights = (scores - lse[rows, ..., None]).exp_().masked_fill_(hidden, 0)
        d_v[keys] += torch.einsum("thgl,thgd->lhd", weights, d_out[rows])
        d_scores = torch.einsum("thgd,lhd->thgl", d_out[rows], v[keys])
        baselines[rows] = (d_scores * weights).sum(3) - d_lse[rows]
        d_scores.sub_(baselines[rows, ..., None]).mul_(weights).mul_(scale)
        if masking.softcap is not None:
            d_scores *= 1 - (scores / masking.softcap).square()
        d_q[rows] = torch.einsum("thgl,lhd->thgd", d_scores, k[keys])
        d_k[keys] += torch.einsum("thgl,thgd->lhd", d_scores, q[rows])
    return baselines.flatten(1), d_q.flatten(1, 2), d_k, d_v


def _slots(
    table: torch.Tensor | None, sequence: int, positions: torch.Tensor, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if table is None:
        return torch.full_like(positions, sequence), positions
    return table[sequence, positions // page_size].long(), positions % page_size


class _CachedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, args: Any, options: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """`inputs` are those of `args` that may need a gradient: q, the two caches and the sinks."""
        masking, out_dtype, _, *others = options
        out, lse = run(args, (masking, out_dtype, True, *others))
        a, ctx.masking = AttentionArgs(*args), Masking(*as_python(masking))
        v_table = a.page_table if a.v_page_table is None else a.v_page_table
        ctx.save_for_backward(*inputs, a.seq_lens, a.q_starts, a.page_table, v_table, lse)
        return out, lse

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[Any, ...]:
        q, k_cache, v_cache, sinks, seq_lens, q_starts, k_table, v_table, lse = ctx.saved_tensors
        baselines, d_q = torch.zeros_like(lse), torch.zeros_like(q)
        d_caches = [
            cache.new_zeros(cache.shape, dtype=torch.float32) if wanted else None
            for cache, wanted in zip((k_cache, v_cache), ctx.needs_input_grad[4:6], strict=True)
        ]
        starts = range(len(q) + 1) if q_starts is None else q_starts.tolist()
        for sequence, ((first, end), length) in enumerate(
            zip(pairwise(starts), seq_lens.tolist(), strict=True)
        ):
            if first == end:
                continue
            # A key that no query sees may have no page, so the oldest one that is seen stands in for it.
            oldest = ctx.masking.first_key(max(length - (end - first) + 1, 1))
            positions = torch.arange(length, device=q.device).clamp(min=oldest)
            k_at, v_at = (
                _slots(table, sequence, positions, k_cache.shape[1]) for table in (k_table, v_table)
            )
            queries = tuple(x[first:end] for x in (q, d_out, lse, d_lse))
            found = _sequence_gradients(queries, k_cache[k_at], v_cache[v_at], ctx.masking)
            baselines[first:end], d_q[first:end], *d_pair = found
            for d_cache, at, gradient in zip(d_caches, (k_at, v_at), d_pair, strict=True):
                if d_cache is not None:
                    d_cache.index_put_(at, gradient, accumulate=True)
        inside = slice(starts[0], starts[-1])
        d_sinks = None if sinks is None else _sinks_gradient(sinks, lse[inside], baselines[inside])
        return None, None, None, d_q, *d_caches, d_sinks


def record_attention(run: Run, args: tuple[Any, ...], options: Any) -> tuple[torch.Tensor, ...] | None:
    a, (_, out_dtype, *_) = AttentionArgs(*args), options
    dtypes = (getattr(a.q, "dtype", None), getattr(a.k_cache, "dtype", None), out_dtype)
    if any(getattr(a, name) is not None for name in _WITHOUT_GRADIENT) or any(x in BYTES for x in dtypes):
        return None
    if has_no_gradient(a.k_cache) or has_no_gradient(a.v_cache):
        return None
    return _CachedAttention.apply(run, args, options, a.q, a.k_cache, a.v_cache, a.sinks)


class Sequences(NamedTuple):
    """Whole sequences that lie end to end."""

    starts: list[int]  # of each, and then the end of the last
    on_device: torch.Tensor  # the same in int32

    @property
    def longest(self) -> int:
        return max(end - first for first, end in pairwise(self.starts))


def _flash_gradients(
    d_out: torch.Tensor, saved: tuple[torch.Tensor, ...], sequences: Sequences, masking: Masking
) -> tuple[torch.Tensor, ...]:
    """By the FlashAttention that torch ships. It reads its two random states only for dropout."""
    q, k, v, out, lse = saved
    no_state, starts, longest = q.new_empty(2, dtype=torch.uint64), sequences.on_device, sequences.longest
    return torch.ops.aten._flash_attention_backward(
        *(d_out, q, k, v, out, lse.T.contiguous(), starts, starts, longest, longest, 0.0, True),
        *(no_state, no_state),
        scale=masking.scale,
        window_size_left=-1 if masking.window is None else min(masking.window - 1, longest),
        window_size_right=-1 if masking.window is None else 0,
    )


class PackedAttention(torch.autograd.Function):
    """Causal attention within each of some `Sequences`. `attend(q, k, v)` returns its output and lse."""

    @staticmethod
    def forward(
        ctx: Any, attend: Callable[..., Any], sequences: Sequences, masking: Masking, *inputs: Any
    ) -> torch.Tensor:
        """`inputs` are q, k and v, each [T, heads, D], and the sinks."""
        out, lse = attend(*inputs[:3])
        ctx.sequences, ctx.masking = sequences, masking
        ctx.save_for_backward(*inputs, out, lse)
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        (q, k, v, sinks, out, lse), masking = ctx.saved_tensors, ctx.masking
        whole_chunk = masking.chunk is None or masking.chunk >= ctx.sequences.longest
        if q.is_cuda and q.shape[2] == v.shape[2] <= MAX_HEAD_SIZE and whole_chunk:
            gradients = list(_flash_gradients(d_out, (q, k, v, out, lse), ctx.sequences, masking))
            baselines = lse if sinks is None else (d_out.float() * out).sum(2)
        else:
            queries = (q, d_out, lse, torch.zeros_like(lse))
            baselines, *gradients = (x.new_empty(x.shape) for x in (lse, q, k, v))
            for first, end in pairwise(ctx.sequences.starts):
                own = tuple(x[first:end] for x in queries)
                parts = _sequence_gradients(own, k[first:end], v[first:end], masking)
                for whole, part in zip((baselines, *gradients), parts, strict=True):
                    whole[first:end] = part
        d_sinks = None if sinks is None else _sinks_gradient(sinks, lse, baselines)
        return None, None, None, *gradients, d_sinks
