"""The two kernels that pack BF16 weights on a GPU. `packed.py` describes what they write.

A tile is the 16 runs of one row that share two side words. Sizes are not constants, so that a model's
matrices share one binary.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.formats import packed
from samebits.formats.packed import ENTRY_RUNS
from samebits.kernels.bits import count_bits
from samebits.kernels.linear.fragments import PLANE_WORDS, RUN, UNIT

HEADROOM, KEPT_PAIR, NIBBLES = map(tl.constexpr, (packed.HEADROOM, packed.KEPT_PAIR, packed.NIBBLES))


class PackingArgs(NamedTuple):
    bits: Any  # int16 [E, N, K]
    heads: Any  # the first side words, [padded rows, entries]
    counts: Any  # of each tile's runs that go in the table. The second kernel gets their running total.
    data: Any = None
    table: Any = None


@dataclass(frozen=True)
class PackingConfig:
    pdl: bool = False


@triton.jit
def _load_tile(
    p: tl.tuple, s: tl.tuple, row: tl.tensor, entry: tl.tensor, n: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """Returns a tile's weights [16, 128] as unsigned numbers, and which of them are not padding."""
    height = tl.cdiv(n, 2 * UNIT) * 2 * UNIT
    column = (entry * ENTRY_RUNS + tl.arange(0, ENTRY_RUNS)[:, None]) * RUN + tl.arange(0, RUN)[None, :]
    start = p.bits + (row // height).to(tl.int64) * s.bits[0] + (row % height).to(tl.int64) * s.bits[1]
    live = (column < k) & (row % height < n)
    return tl.load(start + column.to(tl.int64) * s.bits[2], live, 0).to(tl.int32) & 0xFFFF, live


@triton.jit
def _residuals(halves: tl.tensor, live: tl.tensor, base: tl.tensor) -> tl.tensor:
    """Those of a tile's pairs, [16, 64]."""
    low, high = tl.split(tl.reshape(tl.where(live, halves, base), [ENTRY_RUNS, RUN // 2, 2]))
    return (low | high << 16) - base * 0x10001


@triton.jit
def marks_kernel(p: PackingArgs, s: tl.tuple, n: tl.int32, k: tl.int32, c: tl.constexpr) -> None:
    """A block finds one row's base, and then marks the runs that need the table."""
    row, entries = tl.program_id(0), tl.cdiv(k, ENTRY_RUNS * RUN)
    total, nonzero, top = 0, 0, 0
    for entry in range(entries):
        exponents = _load_tile(p, s, row, entry, n, k)[0] >> 7 & 0xFF
        total += tl.sum(exponents)
        nonzero += tl.sum(tl.minimum(exponents, 1))
        top = tl.maximum(top, tl.max(exponents))
    top = tl.minimum(top, total // tl.maximum(nonzero, 1) + HEADROOM)
    base = tl.minimum(tl.maximum(top - 15, 0), 239) << 7
    for entry in range(entries):
        halves, live = _load_tile(p, s, row, entry, n, k)
        rare = tl.minimum(tl.max(_residuals(halves, live, base) & ~KEPT_PAIR, 1), 1)
        at = row.to(tl.int64) * entries + entry
        tl.store(p.heads + at, base << 16 | tl.sum(rare << tl.arange(0, ENTRY_RUNS)))
        tl.store(p.counts + at, tl.sum(rare))


@triton.jit
def planes_kernel(p: PackingArgs, s: tl.tuple, n: tl.int32, k: tl.int32, c: tl.constexpr) -> None:
    """A block writes one tile's planes, and its entries of the table."""
    tile, entries, runs = tl.program_id(0), tl.cdiv(k, ENTRY_RUNS * RUN), tl.cdiv(k, RUN)
    row, entry, head = tile // entries, tile % entries, tl.load(p.heads + tile)
    halves, live = _load_tile(p, s, row, entry, n, k)
    # A run's pairs count r, then j, then t, and a plane's words count t and then r.
    residuals = tl.reshape(_residuals(halves, live, head >> 16), [ENTRY_RUNS, 4, 4, 4])
    even, odd = tl.split(tl.reshape(tl.permute(residuals, (0, 3, 1, 2)), [ENTRY_RUNS, PLANE_WORDS, 2, 2]))
    first, third = tl.split(even)
    second, last = tl.split(odd)

    index, word = tl.arange(0, ENTRY_RUNS)[:, None], tl.arange(0, PLANE_WORDS)[None, :]
    run = entry * ENTRY_RUNS + index
    plane = p.data + (((row // UNIT).to(tl.int64) * runs + run) * 3 * UNIT + row % UNIT) * PLANE_WORDS + word
    step: tl.constexpr = UNIT * PLANE_WORDS
    tl.store(plane, first & KEPT_PAIR | (last & NIBBLES) << 11, run < runs)
    tl.store(plane + step, second & KEPT_PAIR | (last & NIBBLES << 4) << 7, run < runs)
    gaps = (last & 0x07000700) << 3 | last >> 1 & 0x40004000
    tl.store(plane + 2 * step, third & KEPT_PAIR | gaps, run < runs)

    tops = first >> 11 & NIBBLES | (second >> 11 & NIBBLES) << 4
    tops |= (third >> 11 & NIBBLES) << 8 | (last >> 11 & NIBBLES) << 12
    later = (head & 0xFFFF) >> index
    place = tl.load(p.counts + tile) - count_bits(later.to(tl.uint32))
    tl.store(p.table + place.to(tl.int64) * PLANE_WORDS + word, tops, later & 1 != 0)
