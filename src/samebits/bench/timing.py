"""Timing on the GPU: many calls in one CUDA graph, over enough data that L2 is cold, by the median replay."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import torch
import triton
import triton.language as tl

from samebits.engine.graphs import capture
from samebits.ops.launch import cdiv

COLD_BYTES = 400 << 20


def copies_for(size: int) -> int:
    """How many copies of `size` bytes to rotate over."""
    return max(cdiv(COLD_BYTES, size), 2)


def graph_time(call: Callable[[int], object], copies: int = 1, calls: int = 64, replays: int = 9) -> float:
    """Microseconds for one `call(i)`, where i rotates over `copies` and one graph holds at least `calls`."""
    calls = cdiv(calls, copies) * copies
    call(0)
    torch.cuda.synchronize()

    def every_call() -> None:
        for index in range(calls):
            call(index % copies)

    (graph,) = capture({None: every_call}, torch.device("cuda", torch.cuda.current_device())).values()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1000 / calls


@triton.jit
def _read_kernel(data: tl.tensor, out: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(out + tl.program_id(0), tl.max(tl.load(data + at)))


def read_bandwidth() -> float:
    """Bytes a microsecond that a kernel which only reads 2 GiB gets."""
    block = 8192
    data = torch.randint(1 << 30, (1 << 29,), dtype=torch.int32, device="cuda")
    out = data.new_empty(len(data) // block)
    return data.nbytes / graph_time(
        lambda _: _read_kernel[(len(out),)](data, out, block, num_warps=8), calls=4
    )
