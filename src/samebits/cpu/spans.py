"""Which keys each query of an `attention` call sees.

A span is some queries of one sequence that share a run of keys, and a stack is spans worked out together.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from samebits.cpu.layout import REMEMBERED_LAYOUTS, BatchLayout, Slots, draft_paths, sequences, slots

# These two bound the memory in use, and change no bit.
STACK_KEYS = 1 << 13
REMEMBERED_DRAFTS = 64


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
    sequence: int
    positions: np.ndarray  # where its keys are stored
    sights: list[tuple[int, int, int]]  # each query's row, its first key among those, and how many it sees


class Stack(NamedTuple):
    """Spans joined end to end."""

    k_at: Slots
    v_at: Slots
    sights: torch.Tensor  # [queries, 3]
    longest: int  # the most keys that a query sees


def _spans(layout: BatchLayout, masking: Masking) -> Iterator[_Span]:
    """Yield the spans of a call. Queries that see no key are left out."""
    for index, rows, length in sequences(layout):
        cached = length - len(rows)
        if length and layout.draft_mask is None:
            highs = range(cached + 1, length + 1) if masking.causal else [length] * len(rows)
            seen = [
                (row, masking.first_key(high), high)
                for row, high in zip(rows, highs, strict=True)
                if high > 0
            ]
            start = seen[0][1]
            yield _Span(
                index, np.arange(start, length), [(row, low - start, high - low) for row, low, high in seen]
            )
        elif length:
            for row, path in zip(rows, draft_paths(layout, index, rows, length), strict=True):
                positions = np.concatenate([np.arange(cached), cached + path.nonzero()[0]])
                positions = positions[masking.first_key(len(positions)) :]
                if len(positions):
                    yield _Span(index, positions, [(row, 0, len(positions))])


def _stack(layout: BatchLayout, spans: list[_Span]) -> Stack:
    owners, positions, seen = zip(*spans, strict=True)
    sizes = list(map(len, positions))
    sights = np.concatenate(seen)
    sights[:, 1] += np.repeat(np.cumsum(sizes) - sizes, list(map(len, seen)))
    at = slots(layout, np.repeat(owners, sizes), np.concatenate(positions))
    return Stack(*at, torch.from_numpy(sights), int(sights[:, 2].max()))


def _stacks(layout: BatchLayout, masking: Masking) -> Iterator[Stack]:
    spans, keys = [], 0
    for span in _spans(layout, masking):
        spans.append(span)
        keys += len(span.positions)
        if keys >= STACK_KEYS:
            yield _stack(layout, spans)
            spans, keys = [], 0
    if spans:
        yield _stack(layout, spans)


@functools.lru_cache(REMEMBERED_LAYOUTS)
def _remembered_stacks(layout: BatchLayout, masking: Masking) -> list[Stack]:
    return list(_stacks(layout, masking))


def stacks(layout: BatchLayout, masking: Masking) -> Iterable[Stack]:
    """The work of a call. Each draft lists all its keys, so many drafts are planned as they are done."""
    small = layout.draft_mask is None or layout.tokens <= REMEMBERED_DRAFTS
    return (_remembered_stacks if small else _stacks)(layout, masking)
