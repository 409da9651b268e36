"""A pass of `attention` on tiles of 64 or 128 queries, with the sums of `attention_kernel`.

One warp group loads the keys into a ring in shared memory, and the others multiply.
"""

import triton.language as tl

from samebits.attention_args import AttentionArgs
from samebits.kernels import pdl
from samebits.kernels.attention.batch import BatchSizes, unpack
from samebits.kernels.attention.plan import begin, wait_for_inputs
from samebits.kernels.attention.specialized.half_heads import allocate_handover, make_weights, sum_half
from samebits.kernels.attention.specialized.loading import load
from samebits.kernels.attention.specialized.ring import allocate_ring
from samebits.kernels.attention.specialized.whole_heads import attend
from samebits.kernels.gluon import gl, gluon

# The registers of a thread that loads, has whole heads, or sums half. The first group gets what is left.
LOADING, WHOLE, HALF = tl.constexpr(40), tl.constexpr(232), tl.constexpr(176)


@gluon.jit
def specialized_kernel(p: AttentionArgs, s: tl.tuple, sizes: BatchSizes, c: gl.constexpr) -> None:
    b, ring = unpack(sizes), allocate_ring(p, c)
    if c.halves:
        handover = allocate_handover(ring, c)
    queries, _, reader, walk = begin(p, s, b, c)
    wait_for_inputs(c)
    if reader.idle | (walk.steps == 0 if c.stores else False):
        if c.resumes:
            pdl.wait(c)
    elif c.halves:
        gl.warp_specialize(
            [
                (make_weights, (p, s, b, queries, reader, walk, ring, handover, c)),
                (sum_half, (p, s, b, queries, reader, walk, ring, handover, 0, c)),
                (sum_half, (p, s, b, queries, reader, walk, ring, handover, 1, c)),
                (load, (p, s, b, reader, walk, ring, c)),
            ],
            [4, 4, 4],
            [HALF, HALF, LOADING],
        )
    else:
        gl.warp_specialize(
            [
                (attend, (p, s, b, queries, reader, walk, ring, group, c))
                if group < c.groups
                else (load, (p, s, b, reader, walk, ring, c))
                for group in (0, 1, 2)[: c.groups + 1]
            ],
            (4, 4)[: c.groups],
            (WHOLE, LOADING)[2 - c.groups :],
        )
