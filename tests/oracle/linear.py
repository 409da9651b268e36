"""The linear layer and its epilogue."""

import torch
import torch.nn.functional as F

GATES = {
    "swiglu": lambda g, u: F.silu(g) * u,
    "geglu": lambda g, u: F.gelu(g) * u,
    "geglu_tanh": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "swiglu_oss": lambda g, u: g.clamp(max=7) * torch.sigmoid(1.702 * g.clamp(max=7)) * (u.clamp(-7, 7) + 1),
}


def linear(x, weight, bias=None, activation=None, residual=None, dtype=torch.float64):
    """With a narrower `dtype`, each step rounds to it, as a model written in torch would."""
    y = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if activation is not None:
        y = GATES[activation](*y.chunk(2, -1))
    return y if residual is None else y + residual.to(dtype)
