"""A batch's layout, read on the host, where a value out of range raises.

A `BatchLayout` holds values and no tensors, so the indices worked out from it serve every layer of a step.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from samebits.attention_args import AttentionArgs

Slots = tuple[torch.Tensor, torch.Tensor]

# Enough for each kind of layer in a model.
REMEMBERED_LAYOUTS = 4


class FrozenTable(NamedTuple):
    """A copy of a tensor of integers, which can be hashed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    data: bytes

    @classmethod
    def of(cls, x: torch.Tensor | None) -> Any:
        if x is None:
            return None
        array = x.numpy()
        return cls(array.shape, array.dtype, array.tobytes())

    def at(self, *index: Any) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self.data)[index].astype(np.int64)


class BatchLayout(NamedTuple):
    """None stands for a table not in use."""

    tokens: int
    starts: tuple[int, ...]
    lengths: tuple[int, ...]
    capacity: int
    k_pages: tuple[int, ...]  # their number and size
    v_pages: tuple[int, ...]
    page_table: FrozenTable
    v_page_table: FrozenTable
    beam_indices: FrozenTable
    draft_mask: FrozenTable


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


def read_layout(a: AttentionArgs, tokens: int, limit: int | None = None) -> BatchLayout:
    """`limit` is the longest sequence allowed."""
    capacity = _capacity(a, limit)
    starts = list(range(tokens + 1)) if a.q_starts is None else a.q_starts.tolist()
    if starts[0] != 0 or starts[-1] > tokens or starts != sorted(starts):
        raise ValueError(f"q_starts is {starts}; it must start at 0, never fall, and end by T, {tokens}")
    if a.group_starts is not None:
        _check_groups(a, capacity)
    pages = a.k_cache.shape[:2], a.v_cache.shape[:2]
    tables = map(FrozenTable.of, (a.page_table, a.v_page_table, a.beam_indices, a.draft_mask))
    return BatchLayout(tokens, tuple(starts), tuple(a.seq_lens.tolist()), capacity, *pages, *tables)


def sequences(layout: BatchLayout) -> Iterator[tuple[int, range, int]]:
    """For each sequence that has new tokens, yield its index, those tokens' rows, and its length."""
    for index, ((first, end), length) in enumerate(zip(pairwise(layout.starts), layout.lengths, strict=True)):
        if not 0 <= length <= layout.capacity:
            raise ValueError(f"seq_lens[{index}] is {length}; it must be from 0 to {layout.capacity}")
        if end > first:
            yield index, range(first, end), length


def draft_paths(layout: BatchLayout, sequence: int, rows: range, length: int) -> np.ndarray:
    """Whether each of a sequence's drafts sees each other one."""
    count, most = len(rows), min(length, 32 * layout.draft_mask.shape[1])
    if count > most:
        raise ValueError(
            f"sequence {sequence} has {count} drafts; seq_lens and draft_mask have room for {most}"
        )
    draft = np.arange(count)
    return layout.draft_mask.at(rows.start + draft[:, None], draft // 32) >> draft % 32 & 1 == 1


def _look_up(layout: BatchLayout, name: str, noun: str, count: int, *at: np.ndarray) -> np.ndarray:
    """The entries `at` of a table whose values must be from 0 to `count` - 1."""
    values = getattr(layout, name).at(*at)
    wrong = (values < 0) | (values >= count)
    if wrong.any():
        row = [int(index[wrong][0]) for index in np.broadcast_arrays(*at)[:-1]]
        raise ValueError(f"{name}{row} holds {noun} {values[wrong][0]}; it must be from 0 to {count - 1}")
    return values


def slots(layout: BatchLayout, owners: np.ndarray, positions: np.ndarray) -> tuple[Slots, Slots]:
    """The indices into the first two dimensions of each cache, of `positions` in the sequences `owners`."""
    if layout.beam_indices is not None:
        width = layout.beam_indices.shape[1]
        request, beam = np.divmod(owners, width)
        owners = request * width + _look_up(layout, "beam_indices", "beam", width, request, beam, positions)

    def find(name: str, count: int, size: int) -> Slots:
        pages, offsets = owners, positions
        if layout.page_table is not None:
            columns, offsets = np.divmod(positions, size)
            pages = _look_up(layout, name, "page", count, owners, columns)
        return torch.from_numpy(pages), torch.from_numpy(offsets)

    keys = find("page_table", *layout.k_pages)
    return keys, keys if layout.v_page_table is None else find("v_page_table", *layout.v_pages)
