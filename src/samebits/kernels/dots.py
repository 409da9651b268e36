"""Making a pipelined loop wait for its dot."""

import triton
import triton.language as tl

COPY = tl.constexpr("mov.b32 $0, $1;")


@triton.jit
def settled(acc: tl.tensor) -> tl.tensor:
    """A dot's result, once the dot has ended.

    Triton 3.6 leaves a dot running if only the next step's dot, or a branch, uses its result. Any other use
    makes it wait, even this copy, which costs nothing once compiled.
    """
    return tl.inline_asm_elementwise(COPY, "=r,r", [acc], tl.float32, is_pure=True, pack=1)
