"""A random mixture of experts, and what it computes, worked out apart from the library."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import samebits as sb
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

    def in_torch(self, dtype, gate_up_bias=None, down_bias=None, shared=0, weigh="output", residual=None):
        """Every expert on every token, with each step rounded to `dtype`."""
        x, weights, count = self.x.to(dtype), self.weights.to(dtype), len(self.real[0])
        total = torch.zeros(len(x), self.real[1].shape[1], dtype=dtype, device=x.device)

        def expert(e, x):
            first, second = (
                None if bias is None else bias[e].to(dtype) for bias in (gate_up_bias, down_bias)
            )
            gate, up = F.linear(x, self.real[0][e].to(dtype), first).chunk(2, 1)
            return F.linear(F.silu(gate) * up, self.real[1][e].to(dtype), second)

        for e in range(count - shared):
            for weight, named in zip(weights.T[..., None], self.ids.T[..., None], strict=True):
                total += (named == e) * (expert(e, x * weight) if weigh == "input" else expert(e, x) * weight)
        for e in range(count - shared, count):
            total += expert(e, x)
        return total if residual is None else total + residual.to(dtype)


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
