"""What MXFP4 and NVFP4 share: e2m1 values, a byte of scale for each block, and a float32 scale for each row.

A value times its block's scale is exact in 16 bits. The row's scale multiplies the finished sums.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from samebits.formats import tiled
from samebits.formats.base import Parts
from samebits.formats.tiled import RUN, Tiled, TiledLoader
from samebits.kernels import pairs
from samebits.operands import need_field

# The values of the codes from 0 to 7. The fourth bit is the sign.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def check_blocks(name: str, blocks: Any, scales: torch.Tensor, width: int) -> torch.Tensor:
    """Check the values against their `scales`, of which one serves `width`. Returns them as [..., K / 2]."""
    need_field(f"{name}.blocks", blocks, (torch.uint8,), 2, 3, 4)
    *rows, count = scales.shape
    fits = blocks.shape in ((*rows, count, width // 2), (*rows, count * width // 2))
    if not (fits and scales.numel() and scales.device == blocks.device):
        raise ValueError(
            f"{name}.scales has shape {[*rows, count]} and blocks {list(blocks.shape)}; scales must be "
            f"[N, K / {width}], with blocks [N, K / {width}, {width // 2}] or [N, K / 2] on its device"
        )
    return blocks.reshape(*rows, -1)


def pack(stored_as: Tiled, blocks: torch.Tensor, scales: torch.Tensor, row_scales: torch.Tensor) -> Parts:
    """From two codes to a byte, low nibble first, and side words [..., N, runs x words]."""
    data = []
    for chunk in tiled.chunks(blocks, stored_as.runs * RUN.value // 2):
        data.append(tiled.by_unit(tiled.pack_nibbles(torch.stack([chunk & 15, chunk >> 4], 2).flatten(1))))
    words = tiled.padded(scales, scales.shape[-1]).flatten(0, -2).unflatten(1, (stored_as.runs, -1))
    side = tiled.stacked_like([tiled.by_unit(words)], blocks)
    return Parts(stored_as.key, tiled.stacked_like(data, blocks), row_scales.contiguous(), side)


def unscaled(planes: torch.Tensor) -> torch.Tensor:
    """The float32 values [R, runs x 128] of the codes."""
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=planes.device)
    return table[tiled.unpack_nibbles(planes).int()]


@triton.jit
def byte_twice(scales: tl.tensor, word: tl.tensor) -> tl.tensor:
    """The byte that scales each word of a plane, in both halves."""
    return pairs.shuffle(scales, word % 4 * 0x0101 + 0x4040)


@triton.jit
def times(codes: tl.tensor, j: tl.constexpr, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Plane j of the values, times `scale` and times 2^-126 in BF16, or 2^-14 in FP16.

    That is what a code reads as, the subnormal too, in the sign and the lowest bits of the exponent.
    """
    nibbles = codes >> j // 2 * 8 & 0x000F000F << j % 2 * 4
    if dtype == tl.bfloat16:
        tiny = nibbles * (0x1040 >> j % 2 * 4) & pairs.constant(codes, 0x81C0)
    else:
        tiny = pairs.select(nibbles << 9 - j % 2 * 4, nibbles << 12 - j % 2 * 4, 0x0E00) & pairs.constant(
            codes, 0x8E00
        )
    return pairs.multiply(tiny, scale, dtype)


@dataclass(frozen=True, kw_only=True)
class E2m1Loader(TiledLoader):
    bits = 4

    row_scales: bool = True
