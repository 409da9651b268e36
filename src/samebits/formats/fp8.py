"""e4m3 weights, with a scale for the tensor, for each row, or for each block."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from samebits.cpu.fixed import widen
from samebits.cpu.quantize import spread_scale
from samebits.formats.base import EncodedWeight, Format, Loader, Parts, is_k_major
from samebits.kernels.conversions import pick_byte
from samebits.kernels.linear.tiles import add_dot, step_columns
from samebits.operands import FLOATS, FP8, Scale, need_field, store_as_python
from samebits.ops.checks import Meta, as_scale, need_one_scale, need_tensor
from samebits.settings import as_python


@dataclass(frozen=True, eq=False)
class Fp8Weight(EncodedWeight):
    """An e4m3 matrix [N, K] whose real values are `data * scale`.

    `scale` is one number, [N, 1], or with `block=(rows, columns)` a grid of one scale to a block.
    For `experts`, data is [E, N, K], and `scale` is one number, [E, 1, 1], [E, N, 1] or a grid for each.
    """

    data: torch.Tensor
    scale: Scale
    block: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        need_field("Fp8Weight.data", self.data, (FP8,), 2, 3)
        store_as_python(self, "scale")
        *experts, n, k = self.data.shape
        if not isinstance(self.scale, int | float):
            need_field("Fp8Weight.scale", self.scale, FLOATS)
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

    def parts(self) -> Parts:
        return Parts((Fp8.name, self.block), self.data, as_scale(self.scale))


@dataclass(frozen=True, kw_only=True)
class Fp8Loader(Loader):
    bits = 8

    def tuning_key(self, x_bits: int) -> str:
        return f"w8x{x_bits}" if self.k_major else "kn8"


@triton.jit
def _load_pairs(p: tl.tuple, s: tl.tuple, rows: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tensor:
    k, mask = step_columns(rows, step, c)
    pairs = p.weight.to(tl.pointer_type(tl.uint16)) + rows.index.to(tl.int64)[:, None]
    return tl.load(pairs + k.to(tl.int64) * tl.multiple_of(s.weight[1] // 2, 8), mask, 0)


@triton.jit
def _multiply_pairs(
    p: tl.tuple, pairs: tl.tensor, x: tl.tensor, acc: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    even, odd = tl.split(acc)
    even = add_dot(p, pick_byte(pairs, 0, p.weight.dtype.element_ty), x, even, c)
    odd = add_dot(p, pick_byte(pairs, 1, p.weight.dtype.element_ty), x, odd, c)
    return tl.join(even, odd)


@dataclass(frozen=True, kw_only=True)
class PairedFp8Loader(Fp8Loader):
    """Weights stored [K, N] are read two rows at a time, since the hardware transposes only 16-bit values."""

    load, multiply = _load_pairs, _multiply_pairs
    paired, tma = True, False


@dataclass(frozen=True)
class Fp8(Format):
    name, takes_fp8_inputs = "fp8", True

    block: tuple[int, int] | None = None

    def join(self, parts: Parts) -> Any:
        return Fp8Weight(parts.data, parts.scale, self.block)

    def check(self, name: str, parts: Parts, x: Meta, shape: list[int | str]) -> list[int]:
        data, scale = parts.data, parts.scale
        need_tensor(name, data, [FP8], shape, x.device)
        if isinstance(scale, Meta):
            need_tensor(f"{name}.scale", scale, FLOATS, device=x.device)
        else:
            need_one_scale(f"{name}.scale", scale, x.device)
        return list(data.shape)

    def dequantize(self, into: torch.Tensor, first: int, parts: Parts) -> None:
        data, scale = parts.data, parts.scale
        into.copy_(widen(data[first : first + len(into)]))
        if isinstance(scale, torch.Tensor) and scale.numel() > 1:
            height, width = self.block or (1, 1)
            into *= spread_scale(scale[torch.arange(first, first + len(into)) // height], into, width)
        else:
            into *= spread_scale(scale, into)

    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        k_major, aligned = is_k_major(data), not (data.strides[1] % 16 or data.misalignment or columns % 16)
        pairs = aligned and not (k_major or self.block or scales_sums)
        kind = PairedFp8Loader if pairs else Fp8Loader
        return kind(k_major=k_major, row_scales=self.block is None, scale_block=self.block)
