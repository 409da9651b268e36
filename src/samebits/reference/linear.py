"""The linear layer: a product of dequantised operands, then the epilogue."""

import math

import torch

from samebits.operands import Scale, Temperature
from samebits.reference.fixed import ALIGNMENT, aligned_rows, untracked, widen
from samebits.reference.rows import spread_scale

# Weights are widened about this many at a time, so that they stay in cache and are never copied whole.
CHUNK = 5 << 17
# A chunk goes to BLAS as a batch of panels, which it shares among threads as it would not one product. This
# many also keep the results of every call aligned alike.
PANELS = ALIGNMENT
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
    into.copy_(untracked(data if data.shape == into.shape else data[rows]))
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
    """x [..., K] times the transpose of a stored weight, unrounded.

    Each row of x has a BLAS call of its own for each chunk of the weight. Tiles of several rows would serve
    a long prompt faster, but a lone row would cost a whole tile.
    """
    if x_scale is not None:
        x = widen(x)
        x = x * spread_scale(x_scale, x)
    if x.dim() != 2:
        return product(x.reshape(-1, x.shape[-1]), None, data, scale, block).view(*x.shape[:-1], -1)
    x = aligned_rows(x)
    (count, k), n = x.shape, data.shape[0]
    width = math.ceil(n / math.ceil(n * k / CHUNK) / PANELS)
    firsts = range(0, n, PANELS * width)

    chunk = x.new_empty(PANELS * width, k)
    panels = chunk.as_strided((PANELS, k, width), (width * k, 1, k))
    rows = x.as_strided((count, PANELS, 1, k), (x.stride(0), 0, k, 1)).unbind()
    y = x.new_empty(count * len(firsts), PANELS, 1, width)
    parts = y.unbind()
    for index, first in enumerate(firsts):
        filled = chunk if n - first >= PANELS * width else chunk.zero_()[: n - first]
        dequantize(filled, first, data, scale, block)
        for row, part in zip(rows, parts[index :: len(firsts)], strict=True):
            torch.bmm(row, panels, out=part)
    return y.as_strided((count, n), (len(firsts) * PANELS * width, 1))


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
