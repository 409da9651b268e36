"""The gated delta rule. All but the recurrence is elementwise, or a sum along one row."""

from itertools import pairwise

import torch

from samebits.cpu.fixed import compiled, row_sum, untracked, widen
from samebits.cpu.linear import sigmoid, softplus
from samebits.cpu.norm import rms_norm
from samebits.delta_args import NO_SLOT, UNIT_EPS, DeltaArgs, Heads


def by_head(channels: torch.Tensor, heads: Heads) -> torch.Tensor:
    """From [N, channels], each value head's query, key and value side by side, as [N, Hv, inputs]."""
    keys = heads.key_heads * heads.key_dim
    q, k, v = channels.split_with_sizes([keys, keys, heads.channels - 2 * keys], 1)
    shared = torch.cat([x.unflatten(1, (heads.key_heads, heads.key_dim)) for x in (q, k)], 2)
    own = shared.repeat_interleave(heads.value_heads // heads.key_heads, 1)
    return torch.cat([own, v.unflatten(1, (heads.value_heads, heads.value_dim))], 2)


def _sequences(p: DeltaArgs) -> torch.Tensor:
    """The fields of `cpu.jit.delta`'s table, for each sequence, once they have been checked."""
    tokens = len(p.qkv)
    starts = list(range(tokens + 1)) if p.q_starts is None else p.q_starts.tolist()
    if starts[0] or starts[-1] != tokens or starts != sorted(starts):
        raise ValueError(f"q_starts must rise from 0 to {tokens}, the number of tokens")
    counts, none = [end - first for first, end in pairwise(starts)], [NO_SLOT] * (len(starts) - 1)
    own = none if p.matrices is None else list(range(len(counts)))
    sources = own if p.sources is None else p.sources.tolist()
    targets = sources if p.targets is None else p.targets.tolist()
    afters, saves = counts, none
    if p.snapshot_slots is not None:
        afters, saves = p.snapshot_counts.tolist(), p.snapshot_slots.tolist()
    for name, slots in (("sources", sources), ("targets", targets), ("snapshots[1]", saves)):
        for slot in slots:
            if slot != NO_SLOT and not 0 <= slot < len(p.matrices):
                raise ValueError(f"{name} holds {slot}; it must be from -1 to {len(p.matrices) - 1}")
    afters = [min(max(after, 0), count) for after, count in zip(afters, counts, strict=True)]
    columns = [starts[:-1], counts, sources, targets, afters, saves]
    return torch.tensor(columns, dtype=torch.int64, device="cpu").T.contiguous()


def _convolve(p: DeltaArgs, heads: Heads, table: torch.Tensor) -> torch.Tensor:
    """The inputs [T, Hv, inputs] after the convolution and SiLU. This also writes the new histories."""
    kept, (firsts, counts, sources, targets, afters, saves) = heads.taps - 1, table.T
    order = torch.arange(len(table), device="cpu")
    # In `rows`, each sequence's history lies just ahead of its tokens.
    rows = p.qkv.new_zeros(len(p.qkv) + kept * len(table), heads.value_heads, heads.inputs)
    oldest = torch.arange(len(p.qkv), device="cpu") + kept * order.repeat_interleave(counts)
    rows[oldest + kept] = by_head(untracked(p.qkv), heads)
    if p.history is not None:
        history = untracked(p.history)
        places = (firsts + kept * order)[:, None] + torch.arange(kept, device="cpu")
        rows[places[sources >= 0]] = history[sources[sources >= 0]].transpose(1, 2)
        for after, slots in ((afters, saves), (counts, targets)):
            history[slots[slots >= 0]] = rows[(places + after[:, None])[slots >= 0]].transpose(1, 2)
    total = torch.zeros(len(p.qkv), heads.value_heads, heads.inputs, dtype=torch.float32, device="cpu")
    for tap, weights in enumerate(by_head(widen(p.conv).T, heads)):
        total += rows[oldest + tap] * weights
    return total.mul_(sigmoid(total))


def _with_length(x: torch.Tensor, length: float) -> torch.Tensor:
    return x * (length / row_sum(x * x).add_(UNIT_EPS).sqrt_())


def delta_rule(p: DeltaArgs, heads: Heads, eps: float) -> torch.Tensor:
    """The float32 output, or with no gate, the reads that it would be made from."""
    table = _sequences(p)
    q, k, v = _convolve(p, heads, table).split_with_sizes([heads.key_dim, heads.key_dim, heads.value_dim], 2)
    q, k = _with_length(q, heads.key_dim**-0.5), _with_length(k, 1)
    decay = torch.exp(-widen(p.a_log).exp() * softplus(widen(p.a) + widen(p.dt_bias)))
    records = torch.cat([q, k, v, decay[..., None], sigmoid(widen(p.b))[..., None], row_sum(q * k)], 2)
    reads = compiled("delta").scan(records, table, p.matrices, heads)
    if p.gate is None:
        return reads
    gate = widen(p.gate)
    return rms_norm(reads, p.norm, eps).flatten(1).mul_(gate * sigmoid(gate))
