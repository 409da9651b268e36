"""Gumbel noise as a pure function of (seed, sample index, position, token id)."""

import triton
import triton.language as tl


@triton.jit
def gumbel_of_bits(bits: tl.tensor) -> tl.tensor:
    """-ln(-ln(1 - v)) for v = (bits + 1/2) / 2^32. Winners have small v, where a series keeps its digits."""
    v = tl.minimum((bits.to(tl.float32) + 0.5) * (1.0 / (1 << 32)), 1.0 - 1.0 / (1 << 24))
    series = v * tl.fma(v, tl.fma(v, 1.0 / 3.0, 0.5), 1.0)
    return -tl.log(tl.where(v < 1.0 / 128, series, -tl.log(1.0 - v)))


@triton.jit
def gumbel(seed: tl.tensor, sample: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The first word of Philox-4x32-10, keyed by the seed, at counter (token, position, sample, 0)."""
    token = token.to(tl.uint32)
    zero = token * 0
    bits, _, _, _ = tl.philox(seed, token, zero + position.to(tl.uint32), zero + sample.to(tl.uint32), zero)
    return gumbel_of_bits(bits)
