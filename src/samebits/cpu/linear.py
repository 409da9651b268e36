"""The linear layer: a product of dequantised operands, then the epilogue."""

import torch

from samebits.cpu.fixed import compiled, untracked, widen
from samebits.cpu.rows import spread_scale
from samebits.operands import FP8, Scale, Temperature

# A weight that cannot be read in place is copied about this many at a time, and never whole.
CHUNK = 5 << 17
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize(
    into: torch.Tensor, first: int, data: torch.Tensor, scale: Scale | None, block: tuple[int, int] | None
) -> None:
    """Fill `into` with the real values of the weight's rows from `first` on."""
    rows = slice(first, first + into.shape[0])
    if data.dtype == torch.uint8:
        assert isinstance(scale, torch.Tensor)
        codes = torch.stack([data[rows] & 15, data[rows] >> 4], -1).flatten(1)
        into.copy_(into.new_tensor([*E2M1, *(-value for value in E2M1)])[codes.int()])
        into *= spread_scale(torch.exp2(scale[rows].double() - 127), into, 32)
        return
    into.copy_(widen(data[rows]) if data.dtype == FP8 else untracked(data[rows]))
    if isinstance(scale, torch.Tensor) and scale.numel() > 1:
        height, width = block or (1, 1)
        into *= spread_scale(scale[torch.arange(rows.start, rows.stop) // height], into, width)
    elif scale is not None:
        into *= spread_scale(scale, into)


def product(
    x: torch.Tensor,
    x_scale: Scale | None,
    data: torch.Tensor,
    scale: Scale | None = None,
    block: tuple[int, int] | None = None,
) -> torch.Tensor:
    """x [..., K] times the transpose of a stored weight, unrounded."""
    if x_scale is not None:
        x = widen(x)
        x = x * spread_scale(x_scale, x)
    n, k = data.shape[0], x.shape[-1]
    if x.dim() != 2:
        return product(x.reshape(-1, k), None, data, scale, block).view(*x.shape[:-1], n)
    kernel = compiled("product") if x.is_cpu and x.dtype != torch.float64 else None
    if kernel and scale is None and kernel.in_place(data):
        return kernel.multiply(untracked(x), data)
    # BF16 operands stay so, to get the sums that they would get in place.
    x = untracked(x) if kernel and x.dtype == data.dtype == torch.bfloat16 and scale is None else widen(x)
    y = x.new_empty(len(x), n, dtype=torch.float32 if kernel else x.dtype)
    chunk = x.new_empty(max(min(CHUNK // max(k, 1), n), 1), k)
    for first in range(0, n, len(chunk)):
        filled = chunk[: n - first]
        dequantize(filled, first, data, scale, block)
        y[:, first : first + len(filled)] = kernel.multiply(x, filled) if kernel else x @ filled.T
    return y


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    # torch.sigmoid gives other bits in the tail of a tensor than in its vectorised body.
    return x.neg().exp_().add_(1).reciprocal_()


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
