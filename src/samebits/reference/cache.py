"""Reading a batch's layout on the host, where a value out of range raises."""

from collections.abc import Iterator
from itertools import pairwise

import torch


def sequences(
    tokens: int, seq_lens: torch.Tensor, q_starts: torch.Tensor | None, capacity: int
) -> Iterator[tuple[int, slice, int]]:
    """Each sequence that has new tokens: its index, their rows, and its length."""
    starts = list(range(tokens + 1)) if q_starts is None else q_starts.tolist()
    if starts[0] != 0 or starts[-1] > tokens or starts != sorted(starts):
        raise ValueError(f"q_starts is {starts}; it must start at 0, never fall, and end by T, {tokens}")
    for index, ((first, end), length) in enumerate(zip(pairwise(starts), seq_lens.tolist(), strict=True)):
        if not 0 <= length <= capacity:
            raise ValueError(f"seq_lens[{index}] is {length}; it must be from 0 to {capacity}")
        if end > first:
            yield index, slice(first, end), length


def capacity_of(cache: torch.Tensor, page_table: torch.Tensor | None) -> int:
    return cache.shape[1] * (1 if page_table is None else page_table.shape[1])


def slots(
    cache: torch.Tensor, page_table: torch.Tensor | None, sequence: int, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices into a cache's first two dimensions of some positions of a sequence."""
    if page_table is None:
        return torch.full_like(positions, sequence), positions
    pages = page_table[sequence, positions // cache.shape[1]].long()
    wrong = (pages < 0) | (pages >= len(cache))
    if wrong.any():
        raise ValueError(
            f"page_table[{sequence}] holds page {pages[wrong][0]}; it must be from 0 to {len(cache) - 1}"
        )
    return pages, positions % cache.shape[1]
