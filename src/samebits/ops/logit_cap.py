"""A soft cap on logits."""

import torch


def cap_logits(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    """`cap * tanh(logits / cap)`, in place unless the logits need a gradient."""
    if cap is None:
        return logits
    if logits.requires_grad:
        return (logits * (1 / cap)).tanh() * cap
    return logits.mul_(1 / cap).tanh_().mul_(cap)
