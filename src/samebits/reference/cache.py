"""Reading a batch's layout on the host, where a value out of range raises."""

from collections.abc import Iterator
from itertools import pairwise

import torch

from samebits.attention_args import AttentionArgs

Slots = tuple[torch.Tensor, torch.Tensor]


def _capacity(a: AttentionArgs, limit: int | None) -> int:
    size = a.k_cache.shape[1] * (1 if a.page_table is None else a.page_table.shape[1])
    if a.beam_indices is not None:
        size = min(size, a.beam_indices.shape[2])
    return size if limit is None else min(size, limit)


def _check_groups(a: AttentionArgs, capacity: int) -> None:
    starts, lengths = a.group_starts.tolist(), a.prefix_lens.tolist()
    if starts[0] < 0 or starts[-1] > len(a.seq_lens) or starts != sorted(starts):
        raise ValueError(f"shared_prefix[0] is {starts}; it must never fall, from 0 to S, {len(a.seq_lens)}")
    for index, length in enumerate(lengths):
        if not 0 <= length <= capacity:
            raise ValueError(f"shared_prefix[1][{index}] is {length}; it must be from 0 to {capacity}")


def sequences(a: AttentionArgs, tokens: int, limit: int | None = None) -> Iterator[tuple[int, slice, int]]:
    """Each sequence that has new tokens: its index, their rows, and its length, which is at most `limit`."""
    capacity = _capacity(a, limit)
    starts = list(range(tokens + 1)) if a.q_starts is None else a.q_starts.tolist()
    if starts[0] != 0 or starts[-1] > tokens or starts != sorted(starts):
        raise ValueError(f"q_starts is {starts}; it must start at 0, never fall, and end by T, {tokens}")
    if a.group_starts is not None:
        _check_groups(a, capacity)
    for index, ((first, end), length) in enumerate(zip(pairwise(starts), a.seq_lens.tolist(), strict=True)):
        if not 0 <= length <= capacity:
            raise ValueError(f"seq_lens[{index}] is {length}; it must be from 0 to {capacity}")
        if end > first:
            yield index, slice(first, end), length


def draft_paths(a: AttentionArgs, sequence: int, rows: slice, length: int) -> torch.Tensor:
    """Whether each of a sequence's drafts sees each other one."""
    count, most = rows.stop - rows.start, min(length, 32 * a.draft_mask.shape[1])
    if count > most:
        raise ValueError(
            f"sequence {sequence} has {count} drafts; seq_lens and draft_mask have room for {most}"
        )
    draft = torch.arange(count, device=a.draft_mask.device)
    return (a.draft_mask[rows][:, draft // 32] >> draft % 32 & 1).bool()


def _in_range(name: str, noun: str, values: torch.Tensor, count: int) -> torch.Tensor:
    wrong = (values < 0) | (values >= count)
    if wrong.any():
        raise ValueError(f"{name} holds {noun} {values[wrong][0]}; it must be from 0 to {count - 1}")
    return values.long()


def slots(a: AttentionArgs, sequence: int, positions: torch.Tensor) -> tuple[Slots, Slots]:
    """The indices into the first two dimensions of each cache, of some positions of a sequence."""
    owners = torch.full_like(positions, sequence)
    if a.beam_indices is not None:
        width = a.beam_indices.shape[1]
        request, beam = divmod(sequence, width)
        beams = a.beam_indices[request, beam, positions]
        owners = request * width + _in_range(f"beam_indices[{request}, {beam}]", "beam", beams, width)
    if a.page_table is None:
        return (owners, positions), (owners, positions)

    def paged(name: str, cache: torch.Tensor) -> Slots:
        pages = getattr(a, name)[owners, positions // cache.shape[1]]
        return _in_range(f"{name}[{sequence}]", "page", pages, len(cache)), positions % cache.shape[1]

    keys = paged("page_table", a.k_cache)
    return keys, keys if a.v_page_table is None else paged("v_page_table", a.v_cache)


def by_token(scale: object) -> bool:
    return isinstance(scale, torch.Tensor) and scale.dim() == 3


def head_scale(scale: torch.Tensor | float | None, like: torch.Tensor) -> torch.Tensor:
    """A scale for the tensor, each head or each token and head, to broadcast against `like` [T, H, D]."""
    return torch.as_tensor(1.0 if scale is None else scale).detach().to(like)[..., None]
