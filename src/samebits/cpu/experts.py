"""A mixture of experts, one expert at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from samebits.cpu import linear
from samebits.cpu.fixed import widen
from samebits.cpu.quantize import quantize_rows
from samebits.formats import Parts, format_of


class Projection(NamedTuple):
    """One of the two matrices of every expert, as stored."""

    weights: Parts
    bias: torch.Tensor | None = None

    def product(self, expert: int, x: torch.Tensor, quantize: str | None) -> torch.Tensor:
        stored, x_scale = quantize_rows(x, quantize)
        return linear.product(stored, x_scale, self.weights.expert(expert))

    def finish(self, expert: int, y: torch.Tensor, activation: str | None = None) -> torch.Tensor:
        return linear.epilogue(y, None if self.bias is None else self.bias[expert], activation=activation)


def experts(
    x: torch.Tensor,
    gate_up: Projection,
    down: Projection,
    weights: torch.Tensor,
    ids: torch.Tensor,
    residual: torch.Tensor | None = None,
    activation: str = "swiglu",
    shared: int = 0,
    weigh: str = "output",
    quantize: str | None = None,
) -> torch.Tensor:
    """The unrounded result. The activation between the two projections rounds to x's dtype."""
    count = len(gate_up.weights.data)
    wrong = (ids < 0) | (ids >= count - shared)
    if wrong.any():
        raise ValueError(f"ids holds {ids[wrong][0]}; it must be from 0 to {count - shared - 1}")
    ids = torch.cat([ids, torch.arange(count - shared, count, device=x.device).expand(len(x), -1)], 1)
    weights = F.pad(widen(weights), (0, shared), value=1.0)[..., None]

    parts = weights.new_empty(*ids.shape, format_of(down.weights.format).rows(down.weights.data))
    for expert in ids.unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        y = gate_up.product(expert, x[token], quantize)
        if weigh == "input":
            y *= weights[token, slot]
        hidden = gate_up.finish(expert, y, activation).to(x.dtype)
        parts[token, slot] = down.finish(expert, down.product(expert, hidden, quantize))
    if weigh == "output":
        parts *= weights
    total = torch.zeros_like(parts[:, 0])
    for part in parts.unbind(1):
        total += part
    return linear.epilogue(total, residual=residual)
