"""ln(1 + e^x), for any float32 x."""

import triton
import triton.language as tl


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # ln(1 + u) for a small u too: the quotient undoes the rounding of 1 + u.
    u = tl.exp(-tl.abs(x))
    rounded = (1.0 + u) - 1.0
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, u, tl.log(1.0 + u) * (u / rounded))
