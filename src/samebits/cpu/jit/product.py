"""The matrix product. A sum goes along K in 16 lanes, which a tree joins after each block of steps."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from samebits.cpu.fixed import readable
from samebits.cpu.jit.threads import count_threads, helper, kernel, next_task
from samebits.cpu.jit.vectors import (
    BF16,
    BF16_PAIR,
    HEIGHT,
    LANES,
    PAIRS,
    WIDTH,
    dots,
    integers,
    local_table,
)

# This much of a tile's rows of x stays in L1. It is part of the order of a sum.
BLOCK_STEPS = 48
# A task takes a band of x, which stays in L2, and a panel of the weight, in strips. None changes a bit.
BAND, WIDEST_PANEL, STRIP = 96, 384, 16
TASKS_A_THREAD = 3
# A K that is a multiple of this is whole steps in any form.
K_UNIT = 2 * LANES


@helper
def _strip(job: Any, top: int, left: int) -> None:
    m, n, steps, form, table = job.m, job.n, job.steps, job.form, local_table()
    out, out_stride, x, w, w_stride = job.out, job.out_stride, job.x, job.w, job.w_stride
    x_step, w_step = 4 * LANES, (2 if form == BF16 else 4) * LANES
    rows = range(top, min(top + BAND, m), HEIGHT)
    # The next strip is fetched evenly over the work on this one, so that memory and arithmetic overlap.
    soon, pace = w + (left + STRIP) * w_stride, w_step // len(rows)
    for row in rows:
        for step in range(0, steps, BLOCK_STEPS):
            count = min(BLOCK_STEPS, steps - step)
            for column in range(left, min(left + STRIP, n), WIDTH):
                for i in range(WIDTH):
                    integers(table)[i] = min(column + i, n - 1) * w_stride
                dots(
                    (out + row * out_stride + 4 * column, out_stride),
                    (x + (row * steps + step) * x_step, steps * x_step),
                    (w + step * w_step, table, form),
                    min(HEIGHT, m - row),
                    count,
                    step > 0,
                    (soon, pace),
                )
                soon += count * WIDTH * pace


@kernel("tasks_begun out out_stride x w w_stride form m n steps panel")
def _multiply(job: Any) -> None:
    while True:
        band, panel = divmod(next_task(job), -(-job.n // job.panel))
        if band * BAND >= job.m:
            return
        for left in range(panel * job.panel, min((panel + 1) * job.panel, job.n), STRIP):
            _strip(job, band * BAND, left)


def in_place(weight: torch.Tensor) -> bool:
    """Whether `multiply` takes this weight without a copy."""
    return readable(weight) and not weight.shape[1] % K_UNIT


def multiply(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x [M, K] times the transpose of a BF16 or float32 weight [N, K], in float32."""
    if not (x.numel() and weight.numel()):
        return x.new_zeros(len(x), len(weight), dtype=torch.float32)
    if not in_place(weight):
        x, weight = (F.pad(t, (0, -t.shape[1] % K_UNIT)).contiguous() for t in (x, weight))
    paired = PAIRS and x.dtype == weight.dtype == torch.bfloat16
    x, (m, k), n = (x if paired else x.float()).contiguous(), x.shape, weight.shape[0]
    width, threads = n + -n % WIDTH, count_threads(m * n * k)
    out = x.new_empty(m, width, dtype=torch.float32)
    _multiply(
        threads,
        out=out.data_ptr(),
        out_stride=4 * width,
        x=x.data_ptr(),
        w=weight.data_ptr(),
        w_stride=weight.stride(0) * weight.itemsize,
        form=BF16_PAIR if paired else weight.itemsize,
        m=m,
        n=n,
        steps=k // (2 * LANES if paired else LANES),
        panel=min(math.ceil(n / (TASKS_A_THREAD * threads * STRIP)) * STRIP, WIDEST_PANEL),
    )
    return out if width == n else out[:, :n]
