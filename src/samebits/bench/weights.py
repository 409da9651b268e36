"""Random weights in each format, for timing."""

import math

import torch

from samebits.formats import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight, Weight, pack
from samebits.operands import FP8

INT4_GROUP = 128


def int4_scale(k: int) -> float:
    """The scale of every group. It is a power of two, so that each library gets the same exact values."""
    return 2.0 ** -round(math.log2(4.6 * k**0.5))


def random_values(*shape: int, dtype: torch.dtype, filled: bool = True, spread: float = 1.0) -> torch.Tensor:
    """Unless `filled`, they serve only to compile kernels."""
    data = torch.empty(shape, device="cuda", dtype=dtype)
    if not filled:
        return data
    if dtype == torch.uint8:
        return data.random_()
    return data.copy_(torch.empty_like(data, dtype=torch.bfloat16).normal_(0, spread))


def random_weights(
    form: str,
    count: int,
    n: int,
    k: int,
    half: torch.dtype = torch.bfloat16,
    k_major: bool = True,
    filled: bool = True,
) -> Weight:
    """A stack of `count` matrices that leave an input about as large as it was."""

    def matrices(dtype: torch.dtype, spread: float = 1.0) -> torch.Tensor:
        data = random_values(
            count, *((n, k) if k_major else (k, n)), dtype=dtype, filled=filled, spread=spread
        )
        return data if k_major else data.mT

    def scales(*shape: int) -> torch.Tensor:
        return torch.full((count, *shape), k**-0.5, device="cuda")

    if form == "mxfp4":
        exponents = torch.full((count, n, k // 32), 120, device="cuda", dtype=torch.uint8)
        return Mxfp4Weight(random_values(count, n, k // 2, dtype=torch.uint8, filled=filled), exponents)
    if form == "nvfp4":
        blocks = random_values(count, n, k // 2, dtype=torch.uint8, filled=filled)
        return Nvfp4Weight(blocks, blocks.new_ones(count, n, k // 16).to(FP8), k**-0.5 / 3)
    if form == "int4":
        codes = random_values(count, n, k, dtype=torch.uint8, filled=filled).bitwise_and_(15)
        steps = codes.new_full((count, n, -(-k // INT4_GROUP)), int4_scale(k), dtype=half)
        return Int4Weight(codes, steps, group_size=INT4_GROUP)
    if form == "packed":
        return pack(matrices(half, k**-0.5))
    if form == "fp8-block":
        return Fp8Weight(matrices(FP8), scales(-(-n // 128), -(-k // 128)), (128, 128))
    if form in ("fp8-tensor", "fp8-row"):
        return Fp8Weight(matrices(FP8), scales(n if form == "fp8-row" else 1, 1))
    return matrices(half, k**-0.5)
