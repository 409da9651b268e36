"""A tiled format's side words and table (see `formats/tiled.py`), as kernels read them."""

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.linear.fragments import UNIT


@triton.jit
def side_entry(p: tl.tuple, unit: tl.tensor, row: tl.tensor, run: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Where the side words of a run begin, for a row of a unit. A run past the end gets the last ones."""
    words: tl.constexpr = c.loader.side_words
    entry = tl.minimum(tl.cast(run, tl.uint32) // c.loader.entry_runs, c.loader.entries - 1).to(tl.int32)
    return p.weight_side + (unit * (c.loader.entries * UNIT) + row) * words + entry * (UNIT * words)


@triton.jit
def load_side(p: tl.tuple, unit: tl.tensor, row: tl.tensor, run: tl.tensor, c: tl.constexpr) -> tl.tuple:
    at = side_entry(p, unit, row, run, c)
    side: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(c.loader.side_words)):
        side += (tl.load(at + index),)
    return side


@triton.jit
def load_table_plane(
    p: tl.tuple, side: tl.tuple, run: tl.tensor, word: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """A tuple of it, which is empty if the format has no table."""
    if c.loader.has_table:
        at, stored = c.loader.find_in_table(p, side, run, word)
        return (tl.load(at, stored, 0),)
    else:
        return ()


@triton.jit
def prefetch_side(p: tl.tuple, unit: tl.tensor, row: tl.tensor, chosen: tl.tensor, c: tl.constexpr) -> None:
    """Ask L2 for the side words of the `chosen` rows. Each row asks for an eighth of its unit's."""
    count: tl.constexpr = c.loader.entries * c.loader.side_words
    # A request covers whole 16 bytes, so it may not start or end between them.
    share: tl.constexpr = triton.cdiv(count, 4) * 4
    start = p.weight_side + unit * (UNIT * count) + row * share
    pdl.prefetch(start, tl.where(chosen, tl.minimum(share, UNIT * count - row * share), 0), c)
