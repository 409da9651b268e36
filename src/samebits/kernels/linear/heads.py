"""out [T, H, N] = x [T, H, K] times the transpose of its head's weight [H, N, K], which is contiguous.

Order of summation: one tensor-core chain over ascending K.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.attention.cache import head_start

BLOCK_N, BLOCK_K = tl.constexpr(64), tl.constexpr(64)


class HeadsArgs(NamedTuple):
    x: Any
    weight: Any
    out: Any


@dataclass(frozen=True)
class HeadsConfig:
    n: int
    k: int
    block_m: int
    pdl: bool


@triton.jit(do_not_specialize=["tokens"])
def heads_kernel(p: HeadsArgs, s: tl.tuple, tokens: tl.int32, c: tl.constexpr) -> None:
    """Axis 0 counts tiles of the output, and axis 1 the heads."""
    tiles: tl.constexpr = triton.cdiv(c.n, BLOCK_N)
    head, first = tl.program_id(1).to(tl.int64), tl.program_id(0) % tiles * BLOCK_N
    token, n = tl.program_id(0) // tiles * c.block_m + tl.arange(0, c.block_m), first + tl.arange(0, BLOCK_N)
    weights = p.weight + (head * c.n + n) * c.k
    if tl.program_id(0) < tiles:
        pdl.prefetch(weights, tl.where(n < c.n, c.k, 0), c)
    pdl.wait(c)
    pdl.release(c)
    inputs = head_start(p.x, s.x, token, head)
    acc = tl.full([BLOCK_N, c.block_m], 0.0, tl.float32)
    for start in range(0, c.k, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        w = tl.load(weights[:, None] + k, (n < c.n)[:, None] & (k < c.k), 0.0)
        x = tl.load(inputs[:, None] + k * s.x[2], (token < tokens)[:, None] & (k < c.k), 0.0)
        acc = tl.dot(w, x.T, acc)
    out = head_start(p.out, s.out, token, head)[None, :] + n[:, None]
    tl.store(out, acc.to(p.out.dtype.element_ty), (n < c.n)[:, None] & (token < tokens)[None, :])
