"""Programmatic dependent launch: overlapping a kernel's start with the end of the one before it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait(c: tl.constexpr) -> None:
    """Block until the kernel before this one has finished and its writes are visible.

    That kernel's own wait is what covers the ones before it. Never call this in a loop, since Triton hoists
    loads above it.
    """
    if c.pdl:
        gdc_wait()


@triton.jit
def release(c: tl.constexpr) -> None:
    """Let the next kernel start, and run as far as its `wait`."""
    if c.pdl:
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, c: tl.constexpr) -> None:
    """Ask L2 for `count` elements from each pointer in `start`; a count below 1 asks for nothing.

    L2 is coherent, so this is safe before `wait` whatever the kernels in flight write. The instruction
    takes whole 16-byte units, and the range is trimmed to those that lie inside it.
    """
    if c.pdl:
        address = start.to(tl.int64)
        skipped = (-address & 15).to(tl.int32)
        size = (count * (start.dtype.element_ty.primitive_bitwidth // 8) - skipped) & -16
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;"
            " mov.b32 $0, 0; }",
            "=r,l,r",
            [address + skipped, size.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_line(at: tl.tensor, wanted: tl.tensor) -> None:
    """Ask L2 for the cache line at each pointer. Unlike `prefetch`, a warp's threads ask all at once."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [at.to(tl.int64), wanted.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def release_if(now: tl.tensor, c: tl.constexpr) -> None:
    """Do `release` if `now` is set. It has no branch, so a pipelined loop can hold it."""
    if c.pdl:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.launch_dependents; mov.b32 $0, 0; }",
            "=r,r",
            [now.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
