"""The order in which attention takes its keys.

Keys come in tiles of 64 at fixed positions, and tile t belongs to lane t % lanes. A lane takes its tiles from
the last to the first. So lanes have equal work at any length, and a query never has more states than lanes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

TILE = tl.constexpr(64)


class Walk(NamedTuple):
    """A block's way through the tiles from `first` up to `last`: every `splits`th lane, each to its end."""

    first: Any
    last: Any
    splits: Any
    start: Any  # the tile that it begins on
    steps: Any


@triton.jit
def _latest(first: tl.tensor, last: tl.tensor, offset: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """The last tile in the lane of tile first + offset, or in that of `first` if there is no such lane."""
    offset = tl.where(offset < tl.minimum(last - first, c.lanes), offset, 0)
    return last - 1 - (last - 1 - first - offset & c.lanes - 1)


@triton.jit
def plan_walk(b: tl.tuple, first: tl.tensor, last: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """A block that folds its lanes takes them all, in order. Others take their share in any order."""
    tiles = tl.maximum(last - first, 0)
    if c.stores:
        split = tl.program_id(1)
        rounds, rest = tiles // c.lanes, tl.maximum(tiles % c.lanes - split, 0)
        steps = rounds * tl.cdiv(c.lanes - split, b.splits) + tl.cdiv(rest, b.splits)
        return Walk(first, last, b.splits, _latest(first, last, split, c), steps)
    else:
        return Walk(
            first, last, tl.full([], 1, tl.int32), _latest(first, last, -first & c.lanes - 1, c), tiles
        )


@triton.jit
def begins_lane(walk: tl.tuple, tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tile + c.lanes >= walk.last


@triton.jit
def ends_lane(walk: tl.tuple, tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tile - c.lanes < walk.first


@triton.jit
def next_tile(walk: tl.tuple, tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    next_lane = _latest(walk.first, walk.last, tile - walk.first + walk.splits, c)
    return tl.where(ends_lane(walk, tile, c), next_lane, tile - c.lanes)


@triton.jit
def visits(walk: tl.tuple, key: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Whether a key's lane is one of this block's."""
    return (key // TILE - walk.first & c.lanes - 1) % walk.splits == tl.program_id(1)


@triton.jit
def in_lane(lane: tl.tensor, low: tl.tensor, high: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Whether a lane has any of the keys from `low` up to `high`."""
    return (low < high) & ((lane - low // TILE & c.lanes - 1) < tl.cdiv(high, TILE) - low // TILE)
