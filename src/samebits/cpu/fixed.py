"""The types that sums are done in, and what keeps their order from changing with the number of rows."""

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F

from samebits.operands import FP8

# torch sums a contiguous row in an order set by its length, until a lone row is long enough (32,768) to be
# shared among threads.
LONGEST_SUM = 1 << 14


def untracked(x: torch.Tensor) -> torch.Tensor:
    return x.detach() if x.requires_grad else x


def _widen_e4m3(x: torch.Tensor) -> torch.Tensor:
    """torch converts these one at a time. Read as float16, the same fields give a 256th of the value."""
    bits = x.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    # Only NaN's bits carry into the exponent's highest.
    bits |= (bits + 128).bitwise_and_(0x4000)
    return bits.view(torch.float16).float().mul_(256)


def widen(x: torch.Tensor) -> torch.Tensor:
    """Return x in float32, which arithmetic is done in, and detached from autograd."""
    if x.dtype == FP8:
        return _widen_e4m3(untracked(x))
    return untracked(x.float())


def row_sum(x: torch.Tensor) -> torch.Tensor:
    """Sum the last dimension, which stays as one column."""
    if x.shape[-1] > LONGEST_SUM:
        pieces = F.pad(x, (0, -x.shape[-1] % LONGEST_SUM)).unflatten(-1, (-1, LONGEST_SUM))
        return row_sum(row_sum(pieces)[..., 0])
    return x.contiguous().sum(-1, keepdim=True)


@functools.cache
def compiled(name: str) -> Any:
    """Import a module of `jit`. A program that uses only the GPU never pays for that."""
    return importlib.import_module(f"samebits.cpu.jit.{name}")


def readable(x: torch.Tensor) -> bool:
    """Whether the compiled loops can take x's rows where they lie."""
    return x.dtype in (torch.bfloat16, torch.float32) and x.stride(-1) == 1
