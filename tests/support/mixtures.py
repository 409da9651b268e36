"""A random mixture of experts, and what it computes, worked out apart from the library."""

from dataclasses import dataclass
from typing import Any

import torch

import samebits as sb
from tests.oracle.experts import experts
from tests.support.weights import random_experts


@dataclass
class Mixture:
    x: torch.Tensor
    gate_up: Any
    down: Any
    weights: torch.Tensor
    ids: torch.Tensor
    real: tuple[torch.Tensor, torch.Tensor]

    def __call__(self, rows=slice(None), **options):
        options.setdefault("out_dtype", torch.float32)
        return sb.experts(
            self.x[rows], self.gate_up, self.down, self.weights[rows], self.ids[rows], **options
        )

    def in_torch(self, dtype, **options):
        """The oracle's result, with each step rounded to `dtype`."""
        return experts(self.x, *self.real, self.weights, self.ids, dtype=dtype, **options)


def random_mixture(
    form,
    tokens,
    device,
    *,
    count=5,
    k=2,
    shared=0,
    sizes=(160, 96, 72),
    dtype=torch.bfloat16,
    block=(128, 128),
):
    """`sizes` are the widths of the input, of an expert's middle and of the output."""
    width, middle, out = sizes
    gate_up, first = random_experts(form, count, 2 * middle, width, device, dtype, block)
    down, second = random_experts(form, count, out, middle, device, dtype, block)
    weights, ids = torch.rand(tokens, count - shared, device=device).topk(k)
    x = torch.randn(tokens, width, device=device).to(dtype)
    return Mixture(x, gate_up, down, weights, ids.int(), (first, second))
