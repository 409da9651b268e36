"""Multiplying routing weights by a scale for each expert."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl

BLOCK = tl.constexpr(128)


class ScalingArgs(NamedTuple):
    weights: Any
    ids: Any
    scales: Any


@dataclass(frozen=True)
class ScalingConfig:
    experts: int
    active: int
    pdl: bool


@triton.jit(do_not_specialize=["pairs"])
def scaling_kernel(p: ScalingArgs, s: tl.tuple, pairs: tl.int32, c: tl.constexpr) -> None:
    pdl.release(c)
    pdl.wait(c)
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, slot, live = pair // c.active, pair % c.active, pair < pairs
    at = p.weights + token * s.weights[0] + slot * s.weights[1]
    weight, expert = tl.load(at, live), tl.load(p.ids + token * s.ids[0] + slot * s.ids[1], live, 0)
    scale = tl.load(p.scales + tl.minimum(tl.maximum(expert, 0), c.experts - 1) * s.scales[0])
    tl.store(at, weight * scale.to(tl.float32), live)
