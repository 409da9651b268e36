"""Adding a normalised sublayer's output to the residual stream, which some families then scale."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.norm import prefetch_norm, row_statistics


class AddNormArgs(NamedTuple):
    x: Any
    norm_weight: Any
    hidden: Any
    scale: Any


@triton.jit(do_not_specialize=["rows"])
def add_norm_kernel(p: AddNormArgs, s: tl.tuple, rows: tl.int32, c: tl.constexpr) -> None:
    """The norm, the sum and the product are each rounded. A row has at most `norm.SPAN` columns."""
    pdl.release(c)
    prefetch_norm(p, s, c)
    pdl.wait(c)
    m = tl.program_id(0).to(tl.int64) * c.block_m + tl.arange(0, c.block_m)
    tiles = row_statistics(p, s, m, m < rows, c)[2]
    sums: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        k = i * tiles[i].shape[1] + tl.arange(0, tiles[i].shape[1])[None, :]
        at, mask = p.hidden + m[:, None] * s.hidden[0] + k * s.hidden[1], (m < rows)[:, None] & (k < c.k)
        total = (tl.load(at, mask).to(tl.float32) + tiles[i].to(tl.float32)).to(tiles[i].dtype)
        if p.scale is not None:
            total = (total.to(tl.float32) * tl.load(p.scale).to(tl.float32)).to(total.dtype)
        sums += ((at, total, mask),)
    # The stores come last, so that all the loads are in flight at once.
    for i in tl.static_range(len(sums)):
        tl.store(sums[i][0], sums[i][1], sums[i][2])
