"""The gated norm on the delta rule's output. A head's squares are added by `tree_sum`."""

import triton
import triton.language as tl

from samebits.kernels.reductions import tree_sum


@triton.jit
def write_output(
    p: tl.tuple, s: tl.tuple, first: tl.tensor, count: tl.tensor, head: tl.tensor, c: tl.constexpr
) -> None:
    """The norm of each read times the SiLU of its gate, for up to `c.tile` of `count` tokens from `first`."""
    at, column = tl.arange(0, c.tile)[:, None], tl.arange(0, c.value_dim)[None, :]
    token, live = first + at, at < count
    place = (token * c.value_heads + head) * c.value_dim + column
    read = tl.load(p.reads + place, live, 0.0)
    channel = (head * c.value_dim + column).to(tl.int64)
    gate = tl.load(p.gate + token * s.gate[0] + channel * s.gate[1], live, 0.0).to(tl.float32)
    weight = tl.load(p.norm + column * s.norm[0]).to(tl.float32)
    scale = tl.div_rn(1.0, tl.sqrt_rn(tree_sum(read * read) * (1.0 / c.value_dim) + c.eps))
    out = read * scale[:, None] * weight * (gate * tl.sigmoid(gate))
    tl.store(p.out + place, out.to(p.out.dtype.element_ty), live)
