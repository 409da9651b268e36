"""RMSNorm."""

import torch

from samebits.cpu.fixed import row_sum, untracked, widen


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    real = widen(x)
    squares = real * real
    rms = row_sum(squares).div_(x.shape[-1]).add_(eps).sqrt_()
    return torch.div(real, rms, out=squares).mul_(untracked(weight)).to(x.dtype)
