"""The gradients of `topk` and `route`. The choice is a constant, so `route`'s bias has none."""

from typing import Any

import torch
import torch.nn.functional as F

from samebits.ops.autograd import Run, backward_pass


def _weights(logits: torch.Tensor, ids: torch.Tensor, recipe: tuple[Any, ...]) -> torch.Tensor:
    score, renormalize, _, _, scale, shared_gate = recipe
    logits = logits.masked_fill(logits.isnan(), -torch.inf)
    if shared_gate:
        routed = _weights(logits[..., :-1], ids[..., :-1], (*recipe[:-1], False))
        return torch.cat([routed, logits[..., -1:].sigmoid()], -1)
    if score == "softmax":
        weights = logits.softmax(-1).gather(-1, ids)
    elif score == "sigmoid":
        weights = logits.gather(-1, ids).sigmoid()
    else:
        # A square root's slope is infinite at 0.
        weights = F.softplus(logits.gather(-1, ids)).clamp(min=1e-30).sqrt()
    return scale * (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalize else weights)


class _Choice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, options: Any, x: torch.Tensor, bias: Any) -> tuple[torch.Tensor, ...]:
        values, ids = run((x, bias), options)
        _, ctx.recipe, _ = options
        ctx.save_for_backward(x, ids)
        return values, ids

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_values: torch.Tensor, _: Any) -> tuple[Any, ...]:
        x, ids = ctx.saved_tensors
        if ctx.recipe is None:
            return None, None, torch.zeros_like(x).scatter_(-1, ids.long(), d_values), None
        with torch.enable_grad():
            logits = x.detach().float().requires_grad_()
            weights = _weights(logits, ids.long(), ctx.recipe)
        return None, None, torch.autograd.grad(weights, logits, d_values)[0], None


def record_choice(run: Run, args: tuple[Any, ...], options: Any) -> tuple[torch.Tensor, ...]:
    return _Choice.apply(run, options, *args)
