"""A mixture of experts, with every expert run on every token."""

import torch

from tests.oracle.linear import linear


def experts(
    x,
    gate_up,
    down,
    weights,
    ids,
    gate_up_bias=None,
    down_bias=None,
    shared=0,
    weigh="output",
    residual=None,
    dtype=torch.float64,
):
    """With a narrower `dtype`, each step rounds to it, as a model written in torch would."""
    x, weights, count = x.to(dtype), weights.to(dtype), len(gate_up)
    total = torch.zeros(len(x), down.shape[1], dtype=dtype, device=x.device)

    def expert(e, x):
        first, second = (None if bias is None else bias[e] for bias in (gate_up_bias, down_bias))
        return linear(linear(x, gate_up[e], first, "swiglu", dtype=dtype), down[e], second, dtype=dtype)

    for e in range(count - shared):
        for weight, named in zip(weights.T[..., None], ids.T[..., None], strict=True):
            total += (named == e) * (expert(e, x * weight) if weigh == "input" else expert(e, x) * weight)
    for e in range(count - shared, count):
        total += expert(e, x)
    return total if residual is None else total + residual.to(dtype)
