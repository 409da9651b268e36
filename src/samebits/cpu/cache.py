"""Reading and writing a cache's entries, which may be stored in 8 bits with scales."""

import math

import torch

from samebits.cpu.fixed import untracked, widen
from samebits.cpu.layout import Slots
from samebits.cpu.quantize import LIMITS, narrow


def by_token(scale: object) -> bool:
    return isinstance(scale, torch.Tensor) and scale.dim() == 3


def head_scale(scale: torch.Tensor | float | None, like: torch.Tensor) -> torch.Tensor:
    """A scale for the tensor, each head or each token and head, to broadcast against `like` [T, H, D]."""
    return torch.as_tensor(1.0 if scale is None else scale).detach().to(like)[..., None]


def _gather(cache: torch.Tensor, at: Slots) -> torch.Tensor:
    """`cache[at]`. Indexing moves one element at a time, so where it can this takes them as 8-byte words."""
    *strides, last = cache.stride()
    if last != 1 or math.gcd(cache.storage_offset(), *strides) * cache.itemsize % 8:
        return cache[at]
    return cache.view(torch.int64)[at].contiguous().view(cache.dtype)


def read(cache: torch.Tensor, scale: torch.Tensor | None, at: Slots) -> torch.Tensor:
    """A contiguous copy of the real entries `at`."""
    entries = widen(_gather(cache, at)).contiguous()
    if scale is not None:
        entries *= head_scale(scale[at] if by_token(scale) else scale, entries)
    return entries


def write(x: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor | float | None, at: Slots) -> None:
    """Store x [T, H, D]. Scales for each token and head are found here, and stored too."""
    if cache.dtype in LIMITS:
        real = widen(x)
        if isinstance(scale, torch.Tensor) and by_token(scale):
            scale[at] = (real.abs().amax(-1) / LIMITS[cache.dtype][1]).clamp(min=2.0**-126)
            scale = scale[at]
        x = narrow(real / head_scale(scale, real), cache.dtype)
    cache.index_put_(at, untracked(x))
