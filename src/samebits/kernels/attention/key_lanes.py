"""The order in which attention takes its keys.

A lane is one running softmax over a fixed share of a query's keys, like a split in flash-decoding. Keys come
in tiles of 64 at fixed positions, and tile t belongs to lane t % lanes. A lane takes its tiles from the last
to the first. So lanes have equal work at any length, and a query never has more states than lanes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

TILE = tl.constexpr(64)


class Walk(NamedTuple):
    """The order in which a block takes the tiles from `first` up to `last`.

    It has every `splits`th lane from `split` on, and finishes one lane before it starts the next.
    """

    first: Any
    last: Any
    split: Any
    splits: Any
    longer: Any  # how many of its lanes have one tile more than the others
    steps: Any  # how many tiles it takes in all
    shift: Any  # it begins this many steps after the lane of `first`, and wraps around


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Compute a // b for a from 0 to 2^20, in a sixth of the instructions."""
    return ((tl.cast(a, tl.float32) + 0.5) / tl.cast(b, tl.float32)).to(tl.int32)


@triton.jit
def plan_walk(b: tl.tuple, first: tl.tensor, last: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """A block that folds its lanes takes them all, in order. Others take their share in any order."""
    tiles = tl.maximum(last - first, 0)
    rounds, rest = tiles // c.lanes, tiles % c.lanes
    if c.stores:
        split = tl.program_id(0) // c.kv_heads
        longer = _divide(rest - split + b.splits - 1, b.splits)
        steps = rounds * _divide(c.lanes - split + b.splits - 1, b.splits) + longer
        return Walk(first, last, split, b.splits, longer, steps, tiles * 0)
    else:
        ahead = -first & c.lanes - 1
        return Walk(
            first, last, tiles * 0, tiles * 0 + 1, rest, tiles, ahead * rounds + tl.minimum(ahead, rest)
        )


@triton.jit
def tile_at(walk: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if not c.stores:
        step += tl.where(step + walk.shift < walk.steps, walk.shift, walk.shift - walk.steps)
    rounds = tl.maximum(walk.last - walk.first, 0) // c.lanes
    in_longer = step < walk.longer * (rounds + 1)
    # Without their last tiles, the longer lanes would be like the others.
    size, index = (
        tl.where(in_longer, rounds + 1, tl.maximum(rounds, 1)),
        tl.where(in_longer, step, step - walk.longer),
    )
    lane = _divide(index, size)
    return walk.first + walk.split + lane * walk.splits + (size * (lane + 1) - 1 - index) * c.lanes


@triton.jit
def begins_lane(walk: tl.tuple, tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tile + c.lanes >= walk.last


@triton.jit
def ends_lane(walk: tl.tuple, tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tile - c.lanes < walk.first


@triton.jit
def visits(walk: tl.tuple, key: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Whether a key's lane is one of this block's."""
    lane = key // TILE - walk.first & c.lanes - 1
    return lane - _divide(lane, walk.splits) * walk.splits == walk.split


@triton.jit
def in_lane(lane: tl.tensor, low: tl.tensor, high: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Whether a lane has any of the keys from `low` up to `high`."""
    tiles = tl.where(low < high, tl.cdiv(high, TILE) - low // TILE, 0)
    return (lane - low // TILE & c.lanes - 1) < tiles
