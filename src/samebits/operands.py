"""The small records that ops take beside plain tensors. Each checks itself when it is made."""

import math
from dataclasses import dataclass

import torch

from samebits.settings import as_python

FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
BYTES = (FP8, torch.int8)
ROPE_STYLES = ("neox", "gptj")

Scale = float | torch.Tensor


def _need_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], *ranks: int) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if ranks and value.dim() not in ranks:
        needed = " or ".join(map(str, ranks))
        raise ValueError(f"{name} has shape {list(value.shape)}; it must have {needed} dimensions")


def _store_as_python(record: object, *fields: str) -> None:
    for field in fields:
        object.__setattr__(record, field, as_python(getattr(record, field)))


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """An e4m3 matrix [N, K] whose real values are `data * scale`.

    `scale` is one number, [N, 1], or with `block=(rows, columns)` a grid of one scale to a block.
    For `experts`, data is [E, N, K], and `scale` is one number, [E, 1, 1], [E, N, 1] or a grid for each.
    """

    data: torch.Tensor
    scale: Scale
    block: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        _need_tensor("Fp8Weight.data", self.data, (FP8,), 2, 3)
        _store_as_python(self, "scale")
        *experts, n, k = self.data.shape
        if not isinstance(self.scale, int | float):
            _need_tensor("Fp8Weight.scale", self.scale, FLOATS)
        shape = list(getattr(self.scale, "shape", []))
        if self.block is None:
            fits = math.prod(shape) == 1 or shape in ([*experts, 1, 1], [*experts, n, 1])
            rows, columns = 128, 128
        else:
            object.__setattr__(self, "block", as_python(tuple(self.block)))
            rows, columns = self.block if len(self.block) == 2 else (0, 0)
            if rows < 1 or columns < 32 or (columns % 128 and 128 % columns):
                raise ValueError(
                    f"Fp8Weight.block is {self.block}; it must be (rows, columns), with columns 32, 64 "
                    "or a multiple of 128"
                )
        grid = [*experts, -(-n // rows), -(-k // columns)]
        if not (fits if self.block is None else shape == grid):
            each = f", {[*experts, 1, 1]} (per expert)" if experts else ""
            raise ValueError(
                f"Fp8Weight.scale has shape {shape} with block={self.block}; a {[*experts, n, k]} weight "
                f"takes [] (per tensor){each} or {[*experts, n, 1]} (per row) with no block, or "
                f"{grid} with block=({rows}, {columns})"
            )

    @property
    def shape(self) -> torch.Size:
        return self.data.shape


@dataclass(frozen=True, eq=False)
class Mxfp4Weight:
    """An MXFP4 matrix [N, K].

    `blocks` is uint8 [N, K / 32, 16] or [N, K / 2], two values to a byte with the low nibble first.
    `scales` is uint8 [N, K / 32], each meaning 2^(byte - 127).
    For `experts`, both have a leading dimension E.
    """

    blocks: torch.Tensor
    scales: torch.Tensor

    def __post_init__(self) -> None:
        _need_tensor("Mxfp4Weight.blocks", self.blocks, (torch.uint8,), 2, 3, 4)
        _need_tensor("Mxfp4Weight.scales", self.scales, (torch.uint8,), 2, 3)
        *rows, count = self.scales.shape
        if self.blocks.shape not in ((*rows, count, 16), (*rows, count * 16)):
            raise ValueError(
                f"Mxfp4Weight.scales has shape {[*rows, count]} and blocks {list(self.blocks.shape)}; "
                "scales must be [N, K / 32], with blocks [N, K / 32, 16] or [N, K / 2]"
            )
        in_blocks = self.blocks.dim() > self.scales.dim()
        if in_blocks and count > 1 and self.blocks.stride(-2) != 16 * self.blocks.stride(-1):
            raise ValueError(
                f"Mxfp4Weight.blocks has strides {self.blocks.stride()}; a row's bytes must be evenly spaced"
            )
        object.__setattr__(self, "blocks", self.blocks.view(*rows, count * 16))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scales.shape[:-1], self.scales.shape[-1] * 32))


Weight = torch.Tensor | Fp8Weight | Mxfp4Weight


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm: `x / sqrt(mean(x^2) + eps) * weight`, rounded once."""

    weight: torch.Tensor
    eps: float

    def __post_init__(self) -> None:
        _need_tensor("Norm.weight", self.weight, FLOATS, 1)
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"Norm.eps is {self.eps}; it must be finite and at least 0")
        object.__setattr__(self, "eps", float(self.eps))


def norm_parts(norm: Norm | None, name: str = "norm") -> tuple[torch.Tensor | None, float | None]:
    if norm is None:
        return None, None
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} is a {type(norm).__name__}; it must be a samebits.Norm")
    return norm.weight, norm.eps


@dataclass(frozen=True, eq=False)
class Temperature:
    """Llama4's attention temperature.

    Output columns below `columns` are multiplied by
    `1 + attn_scale * ln(1 + floor((position + 1) / floor_scale))`.
    """

    positions: torch.Tensor
    columns: int
    floor_scale: int = 8192
    attn_scale: float = 0.1

    def __post_init__(self) -> None:
        _need_tensor("Temperature.positions", self.positions, (torch.int32, torch.int64))
        _store_as_python(self, "columns", "attn_scale")
        if self.floor_scale < 1 or self.floor_scale % 1:
            raise ValueError(f"Temperature.floor_scale is {self.floor_scale}; it must be a positive integer")
        object.__setattr__(self, "floor_scale", int(self.floor_scale))


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary embedding of R columns of each head from `start` on, after an optional RMSNorm of the head.

    `table` is float32 [positions, R]: R / 2 cosines, then their sines. "neox" pairs columns
    (i, i + R / 2) and "gptj" pairs (2i, 2i + 1).
    """

    table: torch.Tensor
    style: str = "neox"
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    start: int = 0

    def __post_init__(self) -> None:
        _need_tensor("Rope.table", self.table, (torch.float32,), 2)
        if self.table.shape[1] % 2 or not self.table.numel():
            raise ValueError(
                f"Rope.table has shape {list(self.table.shape)}; it must be [positions, R] with R even"
            )
        if self.style not in ROPE_STYLES:
            raise ValueError(f"Rope.style is {self.style!r}; it must be one of {ROPE_STYLES}")
        _store_as_python(self, "start")
        if not isinstance(self.start, int) or self.start < 0:
            raise ValueError(f"Rope.start is {self.start!r}; it must be an integer of at least 0")

    @staticmethod
    def make_table(inv_freq: torch.Tensor, positions: int, factor: float = 1.0) -> torch.Tensor:
        """The table for frequencies [R / 2], times `factor`.

        Angles round to float32, as in transformers. Cosines are taken in float64, so that the host's
        maths library does not show in the result.
        """
        steps = torch.arange(positions, dtype=torch.float32, device=inv_freq.device)
        angles = (steps[:, None] * inv_freq.float()).double()
        return (torch.cat([angles.cos(), angles.sin()], 1) * factor).float()
