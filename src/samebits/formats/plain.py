"""BF16 or FP16 weights, in one tensor of the inputs' type at any strides."""

from dataclasses import dataclass
from typing import Any

import torch

from samebits.cpu.fixed import untracked
from samebits.formats.base import Format, Loader, Parts, is_k_major
from samebits.operands import FP8
from samebits.ops.checks import Meta, need_tensor


@dataclass(frozen=True, kw_only=True)
class PlainLoader(Loader):
    bits = 16

    def tuning_key(self, x_bits: int) -> str:
        return "w16x16" if self.k_major else "kn16"


@dataclass(frozen=True)
class Plain(Format):
    name, exact_in_halves = "plain", True

    def join(self, parts: Parts) -> Any:
        return parts.data

    def check(self, name: str, parts: Parts, x: Meta, shape: list[int | str]) -> list[int]:
        data = parts.data
        if isinstance(data, Meta) and FP8 in (data.dtype, x.dtype):
            culprit = f"{name} is FP8, so it" if data.dtype == FP8 else f"x is FP8, so {name}"
            raise TypeError(f"{culprit} must be a samebits.Fp8Weight(data, scale)")
        need_tensor(name, data, [x.dtype], shape, x.device)
        return list(data.shape)

    def dequantize(self, into: torch.Tensor, first: int, parts: Parts) -> None:
        into.copy_(untracked(parts.data[first : first + len(into)]))

    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        return PlainLoader(k_major=is_k_major(data))


@dataclass(frozen=True, kw_only=True)
class UnpackedLoader(PlainLoader):
    four_bit: bool = False


@dataclass(frozen=True)
class Unpacked(Plain):
    """A tiled weight's 16-bit values in scratch memory, which keep its row scales and its segments of K."""

    name = "unpacked"

    row_scales: bool
    four_bit: bool

    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        return UnpackedLoader(row_scales=self.row_scales, four_bit=self.four_bit)
