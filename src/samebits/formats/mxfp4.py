"""MXFP4 weights: e2m1 values, with a power of two for each 32 of a row.

A row's scale is its largest power, and a block's byte counts down from there, so that FP16 has the range too.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from samebits.formats import e2m1
from samebits.formats.base import Loader, Parts
from samebits.formats.tiled import Tiled, TiledWeight
from samebits.kernels import pairs
from samebits.operands import need_field
from samebits.ops.checks import Meta

BLOCK = 32
# The byte of a row's largest blocks. As a BF16 exponent it is 2^126.
TOP = tl.constexpr(253)


class Mxfp4Weight(TiledWeight):
    """An MXFP4 matrix [N, K].

    `blocks` is uint8 [N, K / 32, 16] or [N, K / 2], two values to a byte with the low nibble first.
    `scales` is uint8 [N, K / 32], each meaning 2^(byte - 127).
    For `experts`, both have a leading dimension E.
    """

    def __init__(self, blocks: torch.Tensor, scales: torch.Tensor) -> None:
        need_field("Mxfp4Weight.scales", scales, (torch.uint8,), 2, 3)
        blocks = e2m1.check_blocks("Mxfp4Weight", blocks, scales, BLOCK)
        tops = scales.amax(-1, keepdim=True)
        counted = (TOP.value - (tops - scales).short()).clamp(min=0).to(torch.uint8)
        words = F.pad(counted, (0, -scales.shape[-1] % 4)).contiguous().view(torch.int32)
        # The byte 0 is a subnormal, and 255 is not a number.
        powers = (tops.int() << 23).clamp(min=1 << 22).view(torch.float32).masked_fill(tops == 255, torch.nan)
        super().__init__(e2m1.pack(Mxfp4(blocks.shape[-2], 2 * blocks.shape[-1]), blocks, words, powers))


@triton.jit
def _decode(
    planes: tl.tuple, side: tl.tuple, word: tl.tensor, dtype: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    scale = e2m1.byte_twice(side[0], word) << 7
    if dtype == tl.float16:
        half = ((scale << 16).to(tl.float32, bitcast=True) * 2.0**-112).to(tl.float16)
        scale = pairs.low_twice(half.to(tl.uint16, bitcast=True).to(tl.int32))
    values: tl.tuple = ()
    for j in tl.static_range(4):
        values += (e2m1.times(planes[0], j, scale, dtype),)
    return values


@dataclass(frozen=True, kw_only=True)
class Mxfp4Loader(e2m1.E2m1Loader):
    decode = _decode

    def tuning_key(self, x_bits: int) -> str:
        return "mxfp4"


@dataclass(frozen=True)
class Mxfp4(Tiled):
    name, weight_type = "mxfp4", Mxfp4Weight

    def values(self, planes: torch.Tensor, side: torch.Tensor, parts: Parts) -> torch.Tensor:
        counted = side.flatten(1).contiguous().view(torch.uint8).int()
        powers = (counted << 23).view(torch.float32) * 2.0 ** (127 - TOP.value)
        return (e2m1.unscaled(planes).unflatten(1, (-1, BLOCK)) * powers[..., None]).flatten(1)

    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        return Mxfp4Loader(entries=self.runs)
