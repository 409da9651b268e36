"""The gradients of `project_heads`."""

from typing import Any

import torch

from samebits.ops.autograd import backward_pass
from samebits.ops.linear.heads import project_heads


class ProjectHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return project_heads(x, weight)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        x, weight = ctx.saved_tensors
        d_weight = torch.einsum("thn,thk->hnk", d_out, x) if ctx.needs_input_grad[1] else None
        return torch.einsum("thn,hnk->thk", d_out, weight), d_weight
