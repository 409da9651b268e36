"""Merging attention states, which are added in order."""

import math
from collections.abc import Sequence

import torch

from samebits.cpu.fixed import widen


def merge_states(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor], base: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The unrounded out [..., D] and the lse [...]."""
    logs = torch.stack([widen(lse) for lse in lses])
    top = logs.amax(0)
    weights = torch.exp((logs - top.masked_fill(top == -torch.inf, 0)) * math.log(base))
    acc, mass = top.new_zeros(()), top.new_zeros(())
    for out, lse, weight in zip(outs, logs, weights, strict=True):
        acc = acc + widen(out).masked_fill((lse == -torch.inf)[..., None], 0) * weight[..., None]
        mass = mass + weight
    return acc / mass.masked_fill(mass == 0, 1)[..., None], top + torch.log(mass) / math.log(base)
