"""Which keys each query of an `attention` call sees, and which queries are worked out together.

A span is some queries of one sequence, and a stack is some spans of one size.
"""

import functools
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from samebits.reference.layout import REMEMBERED_LAYOUTS, Layout, Slots, draft_paths, sequences, slots

QUERY_TILE, KEY_BLOCK = 8, 64
# These two bound the memory in use, and change no bit.
SPAN_QUERIES = 64
STACK_BLOCKS = 64


class Masking(NamedTuple):
    """How a dot becomes a score, and which keys a query sees."""

    scale: float | None = None
    softcap: float | None = None
    causal: bool = True
    window: int | None = None
    chunk: int | None = None

    def first_key(self, end: int) -> int:
        """The first position seen by a query whose keys stop at `end`."""
        first = 0 if self.window is None else end - self.window
        return max(first, 0 if self.chunk is None else (end - 1) // self.chunk * self.chunk, 0)


class _Span(NamedTuple):
    """Queries of one sequence, from `row` on. Each sees the positions from its low up to its high."""

    sequence: int
    row: int
    lows: list[int]
    highs: list[int]
    drafts: np.ndarray | None = None  # where a draft's last keys, those of its path, are stored

    @property
    def start(self) -> int:
        """The position at which its first block of keys begins."""
        return self.lows[0] // KEY_BLOCK * KEY_BLOCK

    @property
    def blocks(self) -> int:
        return -((self.start - self.highs[-1]) // KEY_BLOCK)

    def stored(self) -> np.ndarray:
        """Where the keys of its blocks are stored. The nearest key stands in for one that no query sees."""
        low, high = self.lows[0], self.highs[-1]
        positions = np.arange(self.start, self.start + self.blocks * KEY_BLOCK)
        if self.drafts is not None:
            drafts = self.drafts[low - high :]
            positions[high - self.start - len(drafts) : high - self.start] = drafts
        positions[: low - self.start] = positions[low - self.start]
        positions[high - self.start :] = positions[high - self.start - 1]
        return positions


class Stack(NamedTuple):
    """S spans, each with T tiles of queries and B blocks of keys."""

    rows: torch.Tensor  # of q [tokens x Hq, D], that fill [S, T, Hkv, QUERY_TILE]. A span's last one repeats.
    k_at: Slots  # [S x B, KEY_BLOCK]
    v_at: Slots
    stand_ins: list[slice]  # the runs of those keys that no query sees
    hidden: torch.Tensor  # [S, B, T, 1, QUERY_TILE, KEY_BLOCK]
    pairs: list[tuple[int, int]]  # the tile and the block of each of [S, B, T]


def _spans(layout: Layout, masking: Masking) -> Iterator[_Span]:
    for index, rows, length in sequences(layout):
        cached = length - len(rows)
        if layout.draft_mask is None:
            highs = list(range(cached + 1, length + 1)) if masking.causal else [length] * len(rows)
            for first in range(0, len(rows), SPAN_QUERIES):
                some = highs[first : first + SPAN_QUERIES]
                yield _Span(index, rows[first], list(map(masking.first_key, some)), some)
        elif length:
            for row, path in zip(rows, draft_paths(layout, index, rows, length), strict=True):
                drafts = cached + path.nonzero()[0]
                high = cached + len(drafts)
                yield _Span(index, row, [masking.first_key(high)], [high], drafts)


def _stack(layout: Layout, spans: list[_Span], heads: int, kv_heads: int) -> Stack:
    group, blocks = heads // kv_heads, spans[0].blocks
    height = len(spans[0].highs) * group
    places = np.minimum(np.arange(height + -height % QUERY_TILE), height - 1).reshape(-1, 1, QUERY_TILE)
    query, member = np.divmod(places, group)
    within = query * heads + np.arange(0, heads, group)[:, None] + member
    rows = np.add.outer([span.row * heads for span in spans], within)

    keys = np.arange(blocks * KEY_BLOCK)
    lows = np.array([span.lows for span in spans]) - [[span.start] for span in spans]
    highs = np.array([span.highs for span in spans]) - [[span.start] for span in spans]
    unseen = ((keys < lows[:, :1]) | (keys >= highs[:, -1:])).ravel()
    edges = np.flatnonzero(np.diff(unseen, prepend=False, append=False)).tolist()
    stand_ins = list(map(slice, edges[::2], edges[1::2]))
    keys = keys.reshape(blocks, 1, 1, 1, KEY_BLOCK)
    hidden = (keys < lows[:, None, query, None]) | (keys >= highs[:, None, query, None])

    owners = np.repeat([[span.sequence] for span in spans], blocks, 0)
    k_at, v_at = slots(layout, owners, np.reshape([span.stored() for span in spans], (-1, KEY_BLOCK)))
    pairs = [(s * len(places) + t, s * blocks + b) for s, b, t in product(*map(range, hidden.shape[:3]))]
    return Stack(torch.from_numpy(rows.ravel()), k_at, v_at, stand_ins, torch.from_numpy(hidden), pairs)


def _stacks(layout: Layout, masking: Masking, heads: int, kv_heads: int) -> Iterator[Stack]:
    """Every span that sees a key, among others with as many queries and blocks."""
    alike: dict[tuple[int, int], list[_Span]] = {}
    for span in _spans(layout, masking):
        if span.highs[-1] > span.lows[0]:
            alike.setdefault((len(span.highs), span.blocks), []).append(span)
    for (_, blocks), spans in alike.items():
        most = max(STACK_BLOCKS // blocks, 1)
        for first in range(0, len(spans), most):
            yield _stack(layout, spans[first : first + most], heads, kv_heads)


@functools.lru_cache(REMEMBERED_LAYOUTS)
def _remembered_stacks(layout: Layout, masking: Masking, heads: int, kv_heads: int) -> list[Stack]:
    return list(_stacks(layout, masking, heads, kv_heads))


def stacks(layout: Layout, masking: Masking, heads: int, kv_heads: int) -> Iterable[Stack]:
    """The work of a call. That of a long prefill is too large to keep, and is planned as it is done."""
    plan = _remembered_stacks if layout.tokens <= SPAN_QUERIES else _stacks
    return plan(layout, masking, heads, kv_heads)
