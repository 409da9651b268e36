"""Modules that are stored as int4 or NVFP4. Their bytes go to the device, and are unpacked there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from samebits.checkpoint.names import ProjectionSource
from samebits.checkpoint.scales import take_scale
from samebits.checkpoint.schemes import Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.formats import Int4Weight, Nvfp4Weight, Weight, nvfp4
from samebits.formats.int4 import GROUP_SIZES, SYMMETRIC_ZERO
from samebits.operands import FP8
from samebits.ops.launch import cdiv

CODES_PER_WORD = 8


@dataclass(frozen=True)
class _Module:
    """One stored matrix [N, K]. `dtype` is the model's."""

    name: str
    n: int
    k: int
    scheme: Scheme
    tensors: Tensors
    device: torch.device
    dtype: torch.dtype

    @property
    def group_size(self) -> int:
        return self.scheme.weights[1] if isinstance(self.scheme.weights, tuple) else self.k

    @property
    def groups(self) -> int:
        return cdiv(self.k, self.group_size)

    def has(self, leaf: str) -> bool:
        return f"{self.name}.{leaf}" in self.tensors

    def take(self, leaf: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return self.tensors.take(f"{self.name}.{leaf}", shape, dtype).to(self.device, dtype)

    def words(self, leaf: str, rows: int, codes: int) -> torch.Tensor:
        """A matrix of int32 words, each row of which holds this many `codes`."""
        return self.take(leaf, torch.int32, rows, cdiv(codes, CODES_PER_WORD))

    def tall_words(self, leaf: str, codes: int, columns: int) -> torch.Tensor:
        """The transpose of a matrix of int32 words, each column of which holds this many `codes`."""
        return self.take(leaf, torch.int32, cdiv(codes, CODES_PER_WORD), columns).T

    def group_scales(self, *shape: int) -> torch.Tensor:
        """They are rounded to the model's type. Some writers make them negative on purpose."""
        scales = self.take(self.scheme.weight_scale, self.dtype, *shape)
        if not scales.isfinite().all():
            raise ValueError(f"tensor {self.name}.{self.scheme.weight_scale} has a scale that is not finite")
        return scales


class _Int4(NamedTuple):
    codes: torch.Tensor  # [N, K]
    scales: torch.Tensor  # [N, groups]
    zeros: torch.Tensor  # [N, groups]


class _Nvfp4(NamedTuple):
    blocks: torch.Tensor  # [N, K / 2]
    scales: torch.Tensor  # [N, K / 16], as bytes
    row_scales: torch.Tensor  # [N, 1]


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """int32 [R, C] as uint8 [R, 8 C], with each word's lowest four bits first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 1).view(len(words), -1)


def _compressed_int4(m: _Module) -> _Int4:
    """Codes and zero points are signed, and are stored with 8 added. That cancels in their difference."""
    codes = _nibbles(m.words("weight_packed", m.n, m.k))[:, : m.k]
    scales = m.group_scales(m.n, m.groups)
    if m.scheme.symmetric:
        return _Int4(codes, scales, torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8))
    return _Int4(codes, scales, _nibbles(m.tall_words("weight_zero_point", m.n, m.groups))[:, : m.n].T)


def _gptq(m: _Module) -> _Int4:
    if m.has("g_idx"):
        in_order = torch.arange(m.k, dtype=torch.int32, device=m.device) // m.group_size
        if not torch.equal(m.take("g_idx", torch.int32, m.k), in_order):
            raise ValueError(
                f"tensor {m.name}.g_idx does not put each {m.group_size} adjacent columns in a group; "
                "activation reordering (desc_act) is not implemented"
            )
    zeros = m.words("qzeros", m.groups, m.n)
    if m.scheme.packing == "gptq":
        # The first version takes 1 from every zero point of a word at once, so a 0 borrows from the next.
        zeros = zeros + 0x11111111
    codes = _nibbles(m.tall_words("qweight", m.k, m.n))[:, : m.k]
    return _Int4(codes, m.group_scales(m.groups, m.n).T, _nibbles(zeros)[:, : m.n].T)


def _awq(m: _Module) -> _Int4:
    def unpack(leaf: str, count: int) -> torch.Tensor:
        # A word holds eight output rows: first the even ones, and then the odd ones.
        halves = _nibbles(m.words(leaf, count, m.n)).view(count, -1, 2, 4)
        return halves.permute(1, 3, 2, 0).flatten(0, 2)[: m.n]

    return _Int4(unpack("qweight", m.k), m.group_scales(m.groups, m.n).T, unpack("qzeros", m.groups))


def _nvfp4(m: _Module, leaf: str, global_scale: torch.Tensor) -> _Nvfp4:
    if m.k % nvfp4.BLOCK:
        raise ValueError(f"{m.name} has {m.k} columns; in NVFP4 they must be a multiple of {nvfp4.BLOCK}")
    scales = m.take(m.scheme.weight_scale, FP8, m.n, m.groups).view(torch.uint8)
    if scales.max() >= 0x7F:
        raise ValueError(f"tensor {m.name}.{m.scheme.weight_scale} has a scale that is negative or NaN")
    return _Nvfp4(m.take(leaf, torch.uint8, m.n, m.k // 2), scales, global_scale.to(m.device).expand(m.n, 1))


def _compressed_nvfp4(m: _Module) -> _Nvfp4:
    """This format divides by its global scale."""
    divisor = take_scale(m.tensors, f"{m.name}.weight_global_scale", divides=True)
    return _nvfp4(m, "weight_packed", 1 / divisor)


def _modelopt_nvfp4(m: _Module) -> _Nvfp4:
    # Inputs stay 16-bit, so their scale is accepted and not used.
    if m.has("input_scale"):
        m.take("input_scale", torch.float32)
    return _nvfp4(m, "weight", take_scale(m.tensors, f"{m.name}.weight_scale_2"))


_UNPACKERS: dict[str | None, Callable[[_Module], _Int4 | _Nvfp4]] = {
    "pack-quantized": _compressed_int4,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
    "nvfp4-pack-quantized": _compressed_nvfp4,
    "modelopt-nvfp4": _modelopt_nvfp4,
}


def _skip_empty_bias(m: _Module) -> None:
    """Some GPTQ writers give every module a bias, which is zero if the model has none."""
    if m.has("bias") and m.take("bias", torch.float32, m.n).any():
        raise ValueError(f"tensor {m.name}.bias is not zero, but the config has no place for it")


def read_four_bit(
    source: ProjectionSource, scheme: Scheme, tensors: Tensors, device: torch.device, dtype: torch.dtype
) -> Weight:
    """The source's modules as one matrix, in which each keeps the values and scales that were stored."""
    modules = [
        _Module(*part, source.columns, scheme, tensors, device, dtype) for part in source.parts.items()
    ]
    for module in () if source.bias else modules:
        _skip_empty_bias(module)
    stacks = [torch.cat(parts) for parts in zip(*map(_UNPACKERS[scheme.packing], modules), strict=True)]
    if scheme.number_format == "NVFP4":
        blocks, scales, row_scales = stacks
        return Nvfp4Weight(blocks, scales.view(FP8), row_scales)
    codes, scales, zeros = stacks
    # A group that is wider than the kernels take becomes several with the same scale and zero point.
    stored, widest = modules[0].group_size, max(GROUP_SIZES)
    size = widest if stored >= source.columns else math.gcd(stored, widest)
    groups = torch.arange(0, source.columns, size, device=device) // stored
    return Int4Weight(codes, scales[:, groups], zeros[:, groups], size)
