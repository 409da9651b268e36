"""NVFP4 weights: e2m1 values, with an e4m3 scale for each 16 of a row, and a float32 scale over those.

A run has two side words. The first scales the first half of each 32 columns, and the second the rest.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from samebits.cpu.fixed import widen
from samebits.formats import e2m1
from samebits.formats.base import Loader, Parts
from samebits.formats.tiled import Tiled, TiledWeight
from samebits.kernels import pairs
from samebits.operands import FLOATS, FP8, Scale, need_field
from samebits.ops.checks import Meta
from samebits.settings import as_python

BLOCK = 16
# Kernels take block scales at this fraction of their value, which the row's scale makes up for.
SHRINK = 2.0**-8


class Nvfp4Weight(TiledWeight):
    """An NVFP4 matrix [N, K] whose values are `e2m1 * scales * scale`.

    `blocks` is uint8 [N, K / 16, 8] or [N, K / 2], two values to a byte with the low nibble first.
    `scales` is e4m3 [N, K / 16], and not negative. `scale` is one number, or [N, 1].
    For `experts`, the tensors have a leading dimension E, and `scale` may also be [E, 1, 1].
    """

    def __init__(self, blocks: torch.Tensor, scales: torch.Tensor, scale: Scale = 1.0) -> None:
        need_field("Nvfp4Weight.scales", scales, (FP8,), 2, 3)
        blocks, rows = e2m1.check_blocks("Nvfp4Weight", blocks, scales, BLOCK), [*scales.shape[:-1], 1]
        if isinstance(scale := as_python(scale), int | float):
            scale = torch.tensor(float(scale))
        need_field("Nvfp4Weight.scale", scale, FLOATS)
        if scale.numel() != 1 and list(scale.shape) not in (rows, [*rows[:-2], 1, 1]):
            raise ValueError(f"Nvfp4Weight.scale has shape {list(scale.shape)}; it must be [] or {rows}")
        stored = scales.view(torch.uint8)
        if int(stored.max()) >= 0x7F:
            raise ValueError("Nvfp4Weight.scales holds a negative number or NaN; each must be at least 0")
        halves = F.pad(stored, (0, -stored.shape[-1] % 8)).unflatten(-1, (-1, 4, 2)).mT
        words = halves.flatten(-3).contiguous().view(torch.int32)
        each = (
            scale.detach().to(blocks.device, torch.float32).reshape(scale.shape if scale.numel() > 1 else ())
        )
        stored_as = Nvfp4(blocks.shape[-2], 2 * blocks.shape[-1])
        super().__init__(e2m1.pack(stored_as, blocks, words, (each / SHRINK).expand(rows)))


@triton.jit
def _decode_scale(scales: tl.tensor, word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The scale times 2^118 in BF16, or times 2^6 in FP16. Its bits alone read as 2^-120 or 2^-8 times it."""
    both = e2m1.byte_twice(scales, word)
    if dtype == tl.bfloat16:
        up = pairs.constant(scales, 127 + 119 << 7)
        return pairs.multiply(pairs.multiply(both << 4, up, dtype), up, dtype)
    else:
        return pairs.multiply(both << 7, pairs.constant(scales, 15 + 14 << 10), dtype)


@triton.jit
def _decode(
    planes: tl.tuple, side: tl.tuple, word: tl.tensor, dtype: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    values: tl.tuple = ()
    for half in tl.static_range(2):
        scale = _decode_scale(side[half], word, dtype)
        values += (
            e2m1.times(planes[0], 2 * half, scale, dtype),
            e2m1.times(planes[0], 2 * half + 1, scale, dtype),
        )
    return values


@dataclass(frozen=True, kw_only=True)
class Nvfp4Loader(e2m1.E2m1Loader):
    decode = _decode

    side_words: int = 2

    def tuning_key(self, x_bits: int) -> str:
        return "nvfp4"


@dataclass(frozen=True)
class Nvfp4(Tiled):
    name, weight_type = "nvfp4", Nvfp4Weight

    def values(self, planes: torch.Tensor, side: torch.Tensor, parts: Parts) -> torch.Tensor:
        scales = widen(side.contiguous().view(FP8)).unflatten(2, (2, 4)).mT.flatten(1) * SHRINK
        return (e2m1.unscaled(planes).unflatten(1, (-1, BLOCK)) * scales[..., None]).flatten(1)

    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        return Nvfp4Loader(entries=self.runs)
