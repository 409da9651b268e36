"""The gradients of `rms_norm`."""

from typing import Any

import torch

from samebits.ops.autograd import Run, backward_pass
from samebits.ops.gradients.elementwise import norm_gradient
from samebits.ops.norm_quantize import Options


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, options: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out, _ = run((x, weight, None, None), options)
        ctx.eps = Options(*options).eps
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        x, weight = ctx.saved_tensors
        return None, None, *norm_gradient(d_out, x, weight, ctx.eps)


def record_norm(run: Run, args: tuple[Any, ...], options: Any) -> tuple[torch.Tensor, None] | None:
    x, weight, _, out = args
    return (_Norm.apply(run, options, x, weight), None) if out is None else None
