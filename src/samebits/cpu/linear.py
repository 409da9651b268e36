"""The linear layer: a product of dequantised operands, then the epilogue."""

import torch

from samebits.cpu.fixed import compiled, untracked, widen
from samebits.cpu.quantize import spread_scale
from samebits.formats import PLAIN, Parts, format_of, parts_of
from samebits.operands import Scale, Temperature

# A weight that cannot be read in place is copied about this many at a time, and never whole.
CHUNK = 5 << 17


def product(x: torch.Tensor, x_scale: Scale | None, weight: torch.Tensor | Parts) -> torch.Tensor:
    """x [..., K] times the transpose of a plain weight, or of one in parts, in float32."""
    if x_scale is not None:
        x = widen(x)
        x = x * spread_scale(x_scale, x)
    parts = weight if isinstance(weight, Parts) else parts_of(weight)
    stored_as, kernel = format_of(parts.format), compiled("product")
    n, k = stored_as.rows(parts.data), x.shape[-1]
    if x.dim() != 2:
        return product(x.reshape(-1, k), None, parts).view(*x.shape[:-1], n)
    if parts.format == PLAIN and kernel.in_place(parts.data):
        return kernel.multiply(untracked(x), parts.data)
    # BF16 operands stay so, to get the sums that they would get in place.
    is_bf16 = stored_as.exact_in_halves and x.dtype == torch.bfloat16
    x = untracked(x) if is_bf16 else widen(x)
    y = x.new_empty(len(x), n, dtype=torch.float32)
    chunk = x.new_empty(max(min(CHUNK // max(k, 1), n), 1), k)
    for first in range(0, n, len(chunk)):
        filled = chunk[: n - first]
        stored_as.dequantize(filled, first, parts)
        y[:, first : first + len(filled)] = kernel.multiply(x, filled)
    return y


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    # torch.sigmoid gives other bits in the tail of a tensor than in its vectorised body.
    return x.neg().exp_().add_(1).reciprocal_()


def softplus(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def _gate(y: torch.Tensor, activation: str) -> torch.Tensor:
    gate, up = y.chunk(2, -1)
    if activation == "swiglu":
        opening = sigmoid(gate)
    elif activation == "geglu":
        opening = torch.erf(gate * 0.5**0.5) * 0.5 + 0.5
    elif activation == "geglu_tanh":
        opening = sigmoid((8 / torch.pi) ** 0.5 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        opening = sigmoid(gate * 1.702)
    return opening.mul_(gate).mul_(up)


def epilogue(
    y: torch.Tensor,
    bias: torch.Tensor | None = None,
    temperature: Temperature | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Apply everything that follows the product. `y` is used as scratch."""
    if bias is not None:
        y += untracked(bias)
    if temperature is not None:
        steps = ((temperature.positions.long() + 1) // temperature.floor_scale).to(y.dtype)
        y[..., : temperature.columns] *= (1 + temperature.attn_scale * torch.log(1 + steps))[..., None]
    if activation is not None:
        y = _gate(y, activation)
    return y if residual is None else y.add_(untracked(residual))
