"""BF16 weights in about 12 bits each, with no loss.

Nearly all weights of a row lie within 16 binades. Less the row's lowest exponent, then, the top four bits of
their exponents are zero and need no storing. The runs in which some are not have an entry of 64 bytes in a
side `table`, which holds those bits for all the run's weights. So any value survives.

A pair's *residual* is its word less the row's base in both halves, modulo 2^32. Three planes hold the low
bits and sign of residuals j = 0, 1 and 2, and in the gaps those of j = 3. For each 16 runs, a row has two
side words: its base above a bit for each run that is in the table, and the place of the first such run there.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from samebits.formats import tiled
from samebits.formats.base import Loader, Parts
from samebits.formats.tiled import Tiled, TiledLoader, TiledWeight
from samebits.kernels import pairs, pdl
from samebits.kernels.bits import count_bits
from samebits.ops.checks import Meta

ENTRY_RUNS = tl.constexpr(16)
# The sign and the 11 low bits of a half, which the planes hold, and the same for a pair.
KEPT = tl.constexpr(0x87FF)
KEPT_PAIR = 0x87FF87FF - (1 << 32)
NIBBLES = 0x000F000F
# A row's 16 binades end at most this far above its mean exponent, so that an outlier does not lift them.
HEADROOM = 5


class PackedWeight(TiledWeight):
    """A BF16 matrix [N, K], or those of all experts [E, N, K], as `pack` returns it."""

    dtype = torch.bfloat16

    @property
    def device(self) -> torch.device:
        return self._parts.data.device

    @property
    def is_cuda(self) -> bool:
        return self._parts.data.is_cuda

    def unpack(self) -> torch.Tensor:
        """Every bit that `pack` was given."""
        parts = self.parts()
        stored_as, whole = Packed(*parts.format[1:]), parts.data.new_empty(self.shape, dtype=torch.bfloat16)
        height = max(tiled.CHUNK // stored_as.k, 1)
        for index, matrix in enumerate(whole if whole.dim() == 3 else [whole]):
            for first in range(0, stored_as.n, height):
                own = parts.expert(index) if whole.dim() == 3 else parts
                stored_as.dequantize(matrix[first : first + height], first, own)
        return whole


@triton.jit
def _find_in_table(p: tl.tuple, side: tl.tuple, run: tl.tensor, word: tl.tensor) -> tl.tuple:
    bit = 1 << (run & ENTRY_RUNS - 1)
    place = side[1] + count_bits((side[0] & bit - 1).to(tl.uint32))
    return p.weight_table + place.to(tl.int64) * 16 + word, side[0] & bit != 0


@triton.jit
def _decode(
    planes: tl.tuple, side: tl.tuple, word: tl.tensor, dtype: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    base, tops = pairs.high_twice(side[0]), planes[3]
    last = pairs.select(planes[0] >> 11, planes[1] >> 7, 0x000F)
    last = pairs.select(pairs.select(last, planes[2] >> 3, 0x00FF), planes[2] << 1, 0x07FF)
    return (
        pairs.select(planes[0], tops << 11, KEPT) + base,
        pairs.select(planes[1], tops << 7, KEPT) + base,
        pairs.select(planes[2], tops << 3, KEPT) + base,
        pairs.select(last, tops >> 1, KEPT) + base,
    )


@triton.jit
def _prefetch_table(p: tl.tuple, side: tl.tuple, word: tl.tensor) -> None:
    """A row's entries lie side by side, and its four threads ask for two each. Few rows have more."""
    pdl.prefetch_line(p.weight_table + side[1].to(tl.int64) * 16 + word // 4 * 32, word % 4 == 0)


@dataclass(frozen=True, kw_only=True)
class PackedLoader(TiledLoader):
    decode, find_in_table, prefetch_table = _decode, _find_in_table, _prefetch_table
    bits, entry_runs, has_table = 12, ENTRY_RUNS.value, True

    side_words: int = 2

    def tuning_key(self, x_bits: int) -> str:
        return "w12x16"


@dataclass(frozen=True)
class Packed(Tiled):
    name, weight_type, exact_in_halves = "packed", PackedWeight, True

    def input_dtypes(self) -> tuple[torch.dtype, ...]:
        return (torch.bfloat16,)

    def values(self, planes: torch.Tensor, side: torch.Tensor, parts: Parts) -> torch.Tensor:
        heads, firsts = side[..., :1], side[..., 1:]
        marks = heads >> torch.arange(ENTRY_RUNS.value, dtype=torch.int32, device=side.device) & 1
        rare, places = (x.flatten(1)[:, : self.runs] for x in (marks, firsts + marks.cumsum(2) - marks))
        tops = parts.table[places * rare] * rare[..., None]
        first, second, third = planes.unbind(2)
        last = first >> 11 & NIBBLES | second >> 7 & NIBBLES << 4 | third >> 3 & 0x07000700
        kept = (first, second, third, last | (third & 0x40004000) << 1)
        residuals = [x & KEPT_PAIR | (tops >> 4 * j & NIBBLES) << 11 for j, x in enumerate(kept)]
        words = tiled.from_planes(torch.stack(residuals, 2)) + (heads[:, 0] >> 16) * 0x10001
        return words.contiguous().view(torch.bfloat16)

    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        return PackedLoader(entries=-(-self.runs // ENTRY_RUNS.value))
