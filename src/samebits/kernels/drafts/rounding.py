"""Rounding 16-bit weights to int4 codes, with the search for each group's levels that `formats/int4` has."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

GROUP_SIZE, ROWS = tl.constexpr(128), tl.constexpr(32)


class RoundingArgs(NamedTuple):
    weight: Any  # [N, K], whose rows are contiguous
    codes: Any  # contiguous uint8 [N, K]
    scales: Any  # these two are contiguous [N, groups]
    zeros: Any


@dataclass(frozen=True)
class RoundingConfig:
    spans: tuple[float, ...]
    least_scale: float
    pdl: bool = False


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Round to the nearest code. Adding 2^23 drops the fraction, faster than a conversion does."""
    return tl.minimum(tl.maximum(x, 0.0), 15.0) + 8388608.0 - 8388608.0


@triton.jit
def rounding_kernel(p: RoundingArgs, s: tl.tuple, n: tl.int32, k: tl.int32, c: tl.constexpr) -> None:
    """A block has one group of a few rows. Sizes are not constants, so all matrices share one binary."""
    groups = tl.cdiv(k, GROUP_SIZE)
    group, row = (
        tl.program_id(0) % groups,
        (tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS),
    )
    column = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    live = (row < n)[:, None] & (column < k)
    x = tl.load(p.weight + row[:, None] * s.weight[0] + column, live, 0.0).to(tl.float32)
    low, high = tl.minimum(tl.min(x, 1), 0.0), tl.maximum(tl.max(x, 1), 0.0)

    least = tl.full([ROWS], float("inf"), tl.float32)
    best_scale, best_zero = high - low, tl.zeros([ROWS], tl.float32)
    for i in tl.static_range(len(c.spans)):
        scale = ((high - low) * (c.spans[i] / 15)).to(p.scales.dtype.element_ty).to(tl.float32)
        scale = tl.maximum(scale, c.least_scale)
        zero = _nearest(-low * c.spans[i] / scale)
        steps = tl.fma(x, (1 / scale)[:, None], zero[:, None])
        errors = tl.abs(_nearest(steps) - steps)
        error = tl.sum(errors * errors * errors, 1) * (c.spans[i] * c.spans[i] * c.spans[i])
        best_scale, best_zero = (
            tl.where(error < least, scale, best_scale),
            tl.where(error < least, zero, best_zero),
        )
        least = tl.minimum(error, least)
    codes = _nearest(tl.fma(x, (1 / best_scale)[:, None], best_zero[:, None]))
    tl.store(p.codes + row[:, None] * k + column, codes.to(tl.uint8), live)
    tl.store(p.scales + row * groups + group, best_scale, row < n)
    tl.store(p.zeros + row * groups + group, best_zero.to(tl.uint8), row < n)
