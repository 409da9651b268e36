"""Random sequences, laid out in caches whose every unused slot is NaN."""

from dataclasses import dataclass
from itertools import accumulate

import torch

import samebits as sb


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@dataclass
class Sequence:
    q: torch.Tensor  # for every position
    k: torch.Tensor
    v: torch.Tensor

    def __len__(self):
        return len(self.k)

    def cut(self, length):
        return Sequence(self.q[:length], self.k[:length], self.v[:length])


def random_sequence(length, device, heads=(8, 2), d=64, dv=None, dtype=torch.bfloat16):
    shapes = [(heads[0], d), (heads[1], d), (heads[1], dv or d)]
    return Sequence(*(torch.randn(length, *shape, device=device).to(dtype) for shape in shapes))


def ramp(length, device):
    """q = 0 and V[t] = t, so out is the mean visible position and lse is ln(count)."""
    sequence = random_sequence(length, device, (2, 1), 16)
    sequence.q.zero_()
    sequence.v[:] = torch.arange(length, device=device)[:, None, None]
    return sequence


def lay_out(sequences, page_size=16, head_major=False, fill=torch.nan):
    """The keyword arguments of `attention` for shuffled pages, or with no page size a contiguous cache."""
    device = sequences[0].k.device
    longest = max(map(len, sequences))
    size = page_size or longest + 3
    width = -(-longest // size) + bool(page_size)
    order = torch.randperm(len(sequences) * width) if page_size else torch.arange(len(sequences))
    table = order.view(len(sequences), -1).to(device)

    def cache(name):
        first = getattr(sequences[0], name)
        data = first.new_full((len(order), size, *first.shape[1:]), fill)
        if head_major:
            data = data.transpose(1, 2).contiguous().transpose(1, 2)
        for pages, sequence in zip(table, sequences, strict=True):
            position = torch.arange(len(sequence), device=device)
            data[pages[position // size], position % size] = getattr(sequence, name)
        return data

    layout = {
        "k_cache": cache("k"),
        "v_cache": cache("v"),
        "seq_lens": ints(list(map(len, sequences)), device),
    }
    if page_size:
        unused = torch.arange(width, device=device) * size >= layout["seq_lens"][:, None]
        layout["page_table"] = table.masked_fill(unused, -1).int()
    return layout


def attend(sequences, counts=None, layout=None, **options):
    """Attention for each sequence's last `counts` queries, or its last one. Returns float32 out and lse."""
    layout = layout or lay_out(sequences)
    q = torch.cat([s.q[len(s) - n :] for s, n in zip(sequences, counts or [1] * len(sequences), strict=True)])
    if counts:
        options = {"q_starts": ints([0, *accumulate(counts)], q.device), "max_q_len": max(counts), **options}
    return sb.attention(q, **layout, **{"out_dtype": torch.float32, "return_lse": True, **options})


def plain_attention(sequence, count, dtype, window=None, causal=True, scale=None):
    """SDPA for the last `count` queries, and their lse in float64."""
    length, group = len(sequence), sequence.q.shape[1] // sequence.k.shape[1]
    q = sequence.q[length - count :].transpose(0, 1).to(dtype)
    k, v = (t.repeat_interleave(group, 1).transpose(0, 1).to(dtype) for t in (sequence.k, sequence.v))
    back = torch.arange(length - count, length, device=q.device)[:, None] - torch.arange(
        length, device=q.device
    )
    seen = ((back >= 0) | (not causal)) & (back < (window or length))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    # The peer is a fused SDPA, which the CPU offers only when Dv = D.
    padded = torch.nn.functional.pad(v, (0, k.shape[-1] - v.shape[-1]))
    out = torch.nn.functional.scaled_dot_product_attention(q[None], k[None], padded[None], seen, scale=scale)
    out = out[0, ..., : v.shape[-1]]
    scores = (q.double() @ k.double().mT * scale).masked_fill(~seen, -torch.inf)
    return out.transpose(0, 1), scores.logsumexp(-1).T
