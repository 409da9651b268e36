"""Random sequences, laid out in caches whose every unused slot is NaN."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

import samebits as sb


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@dataclass
class Sequence:
    q: torch.Tensor  # for every position
    k: torch.Tensor  # as stored
    v: torch.Tensor
    k_scale: torch.Tensor | None = None  # for each token and head
    v_scale: torch.Tensor | None = None

    def __len__(self):
        return len(self.k)

    def pick(self, positions):
        return Sequence(*(t if t is None else t[positions] for t in vars(self).values()))

    def cut(self, length):
        return self.pick(slice(length))


def joined(sequences):
    return Sequence(
        *(
            None if ts[0] is None else torch.cat(ts)
            for ts in zip(*(vars(s).values() for s in sequences), strict=True)
        )
    )


def draft_mask(parents, device):
    """The mask of some trees, each given by its nodes' parents, and every node's path."""
    paths = []
    for tree in parents:
        own = []
        for node, parent in enumerate(tree):
            own.append([*(own[parent] if parent >= 0 else []), node])
        paths += own
    words = range(-(-max(map(len, parents)) // 32))
    rows = [[sum(1 << node % 32 for node in path if node // 32 == word) for word in words] for path in paths]
    return torch.tensor(rows, device=device).int(), paths


def random_sequence(length, device, heads=(8, 2), d=64, dv=None, dtype=torch.bfloat16):
    shapes = [(heads[0], d), (heads[1], d), (heads[1], dv or d)]
    return Sequence(*(torch.randn(length, *shape, device=device).to(dtype) for shape in shapes))


def ramp(length, device):
    """q = 0 and V[t] = t, so out is the mean visible position and lse is ln(count)."""
    sequence = random_sequence(length, device, (2, 1), 16)
    sequence.q.zero_()
    sequence.v[:] = torch.arange(length, device=device)[:, None, None]
    return sequence


def lay_out(sequences, page_size=16, head_major=False, fill=torch.nan, v_table=False):
    """The keyword arguments of `attention` for shuffled pages, or with no page size a contiguous cache."""
    device = sequences[0].k.device
    lengths = ints(list(map(len, sequences)), device)
    size = page_size or int(lengths.max()) + 3
    width = -(-int(lengths.max()) // size) + bool(page_size)
    pages = len(sequences) * width
    owner, position = (torch.arange(width * size, device=device) < lengths[:, None]).nonzero().T
    layout, stored = {"seq_lens": lengths}, joined([replace(s, q=None) for s in sequences])
    for side in "kv":
        if side == "k" or v_table:
            table = (torch.randperm(pages) if page_size else torch.arange(pages)).view(-1, width).to(device)
            if page_size:
                unused = torch.arange(width, device=device) * size >= lengths[:, None]
                layout["page_table" if side == "k" else "v_page_table"] = table.masked_fill(unused, -1).int()
        for name, new in (
            (f"{side}_cache", getattr(stored, side)),
            (f"{side}_scale", getattr(stored, f"{side}_scale")),
        ):
            if new is not None:
                data = new.new_full((pages, size, *new.shape[1:]), fill if new.is_floating_point() else 99)
                layout[name] = data.transpose(1, 2).contiguous().transpose(1, 2) if head_major else data
                layout[name][table[owner, position // size], position % size] = new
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
