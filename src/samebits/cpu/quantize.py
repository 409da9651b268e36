"""Quantisation to 8 bits."""

from typing import Any

import torch
import torch.nn.functional as F

from samebits.cpu.fixed import widen
from samebits.operands import FP8, Scale

GROUP = 128
E4M3_MAX = 448.0
LIMITS = {FP8: (-E4M3_MAX, E4M3_MAX), torch.int8: (-128.0, 127.0)}


def spread_scale(scale: Scale, like: torch.Tensor, span: int = GROUP) -> torch.Tensor:
    """A scale that broadcasts against `like`, from one number or one for every `span` columns."""
    scale = torch.as_tensor(scale, device=like.device).detach().to(like.dtype)
    if scale.numel() == 1:
        return scale.reshape(())
    return scale if scale.shape[-1] == 1 else scale.repeat_interleave(span, -1)[..., : like.shape[-1]]


def narrow(real: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to nearest even in an 8-bit `dtype`, saturating. int8 has 0 for a NaN."""
    real = real.clamp(*LIMITS[dtype])
    return (real if dtype == FP8 else real.round().nan_to_num()).to(dtype)


def store(real: torch.Tensor, dtype: torch.dtype, scale: Scale | None) -> torch.Tensor:
    """Return what to copy into a tensor of `dtype`. For 16 bits the copy rounds, which spares a pass."""
    if dtype not in LIMITS:
        return real
    return narrow(real if scale is None else real / spread_scale(scale, real), dtype)


def find_scale(real: torch.Tensor, span: int) -> torch.Tensor:
    """One scale for every `span` columns, which takes their largest value to e4m3's."""
    sizes = F.pad(real.abs().nan_to_num(0.0, torch.inf), (0, -real.shape[-1] % span))
    return (sizes.unflatten(-1, (-1, span)).amax(-1) / E4M3_MAX).clamp(min=2.0**-126)


def quantize_rows(x: torch.Tensor, mode: str | None, scale: Any = None) -> tuple[torch.Tensor, Any]:
    """Return x as e4m3 and its scale, which is given only in mode "static". With no mode, x is unchanged."""
    if mode is None:
        return x, None
    real = widen(x)
    if mode != "static":
        scale = find_scale(real, GROUP if mode == "group" else x.shape[-1])
    return store(real, FP8, scale), scale
