"""Where a sequence's tokens and states are. A sequence is (first token, count, source, target)."""

import triton
import triton.language as tl

from samebits import delta_args

NO_SLOT = tl.constexpr(delta_args.NO_SLOT)


@triton.jit
def _start(p: tl.tuple, s: tl.tuple, index: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    if p.q_starts is None:
        return index
    else:
        start = tl.load(p.q_starts + index.to(tl.int64) * s.q_starts[0])
        return tl.minimum(tl.maximum(start, 0), tokens)


@triton.jit
def locate(p: tl.tuple, s: tl.tuple, index: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    first = _start(p, s, index, tokens)
    count = tl.maximum(_start(p, s, index + 1, tokens) - first, 0)
    if p.sources is None:
        source = index
    else:
        source = tl.load(p.sources + index.to(tl.int64) * s.sources[0])
    if p.targets is None:
        target = source
    else:
        target = tl.load(p.targets + index.to(tl.int64) * s.targets[0])
    return first.to(tl.int64), count, source, target


@triton.jit
def snapshot_of(p: tl.tuple, s: tl.tuple, index: tl.tensor, count: tl.tensor) -> tl.tuple:
    """After how many of its `count` tokens a sequence's snapshot is taken, and the slot that gets it."""
    slot = tl.load(p.snapshot_slots + index.to(tl.int64) * s.snapshot_slots[0])
    after = tl.load(p.snapshot_counts + index.to(tl.int64) * s.snapshot_counts[0])
    return tl.minimum(tl.maximum(after, 0), count), slot


@triton.jit
def is_slot(slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < slots)


@triton.jit
def tile_owner(
    p: tl.tuple, s: tl.tuple, tile: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """The sequence that has this tile, and the tile's first token within it.

    Sequence i has the tiles from `start // size + i` on, which leaves room for its last, partial one.
    """
    low, high = tile * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = _start(p, s, middle, tokens) // size + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, tl.maximum(tile - _start(p, s, low, tokens) // size - low, 0) * size
