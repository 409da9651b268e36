"""MXFP4 weights: e2m1 values, with a power of two for each 32 of a row."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from samebits.cpu.quantize import spread_scale
from samebits.formats.base import EncodedWeight, Format, Loader, Parts
from samebits.kernels import pdl
from samebits.kernels.conversions import load_bytes
from samebits.kernels.linear.tiles import dot, load_elements, step_columns
from samebits.operands import need_field
from samebits.ops.checks import Meta, need_tensor

BLOCK = tl.constexpr(32)
# The values of the codes from 0 to 7. The fourth bit is the sign.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Mxfp4Weight(EncodedWeight):
    """An MXFP4 matrix [N, K].

    `blocks` is uint8 [N, K / 32, 16] or [N, K / 2], two values to a byte with the low nibble first.
    `scales` is uint8 [N, K / 32], each meaning 2^(byte - 127).
    For `experts`, both have a leading dimension E.
    """

    blocks: torch.Tensor
    scales: torch.Tensor

    def __post_init__(self) -> None:
        need_field("Mxfp4Weight.blocks", self.blocks, (torch.uint8,), 2, 3, 4)
        need_field("Mxfp4Weight.scales", self.scales, (torch.uint8,), 2, 3)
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

    def parts(self) -> Parts:
        return Parts((Mxfp4.name,), self.blocks, self.scales)


@triton.constexpr_function
def e2m1_code(nibble: int) -> str:
    """PTX that moves a nibble of each half of a register to a BF16's sign and lowest exponent bits.

    There a code reads as its value times 2^-126, the subnormal too, which one product puts right.
    """
    shift, odd = nibble // 2 * 8, nibble % 2 * 4
    return (
        f"{{ .reg .b32 t, up, zero; shr.u32 t, $1, {shift}; and.b32 t, t, {0xF000F << odd}; "
        f"mul.lo.u32 t, t, {0x1040 >> odd}; and.b32 t, t, 0x81C081C0; "
        "mov.b32 up, 0x7E807E80; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, t, up, zero; }"
    )


@triton.jit
def _unpack_e2m1(words: tl.tensor, nibble: tl.constexpr) -> tl.tensor:
    """The BF16 value of one nibble of each uint16, counted from the lowest."""
    return tl.inline_asm_elementwise(e2m1_code(nibble), "=r,r", [words], tl.bfloat16, True, 2)


@triton.jit
def _unpack_e8m0(exponent: tl.tensor) -> tl.tensor:
    """2^(byte - 127) in BF16."""
    bits = tl.maximum(exponent.to(tl.uint16) << 7, 0x40).to(tl.uint16)
    return bits.to(tl.bfloat16, bitcast=True)


@triton.jit
def _load_words(p: tl.tuple, s: tl.tuple, rows: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Returns a tile with four weights to a uint16, and each uint16's scale."""
    n = rows.index.to(tl.int64)[:, None]
    k, mask = step_columns(rows, step, 4, c)
    if c.loader.aligned:
        words = tl.load((p.weight + n * s.weight[0]).to(tl.pointer_type(tl.uint16)) + k, mask, 0)
    else:
        low = p.weight + n * s.weight[0] + k.to(tl.int64) * 2 * s.weight[1]
        words = load_bytes(low, mask) | load_bytes(low + s.weight[1], mask) << 8
    k, mask = step_columns(rows, step, BLOCK, c)
    scale = _unpack_e8m0(tl.load(p.weight_scale + n * s.weight_scale[0] + k * s.weight_scale[1], mask, 0))
    spread = tl.broadcast_to(scale[:, :, None], [scale.shape[0], scale.shape[1], BLOCK // 4])
    return words, tl.reshape(spread, words.shape)


@triton.jit
def _multiply_words(p: tl.tuple, tile: tl.tuple, x: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Four dots, each of every fourth column. Weights in column order would go through shared memory."""
    words, scale = tile
    even, odd = tl.split(tl.reshape(x, [x.shape[0], c.block_k // 4, 2, 2]))
    quarters = tl.split(even) + tl.split(odd)
    for i in tl.static_range(4):
        acc = dot(_unpack_e2m1(words, i) * scale, quarters[i % 2 * 2 + i // 2], acc, c)
    return acc


@triton.jit
def _prefetch_scales(p: tl.tuple, s: tl.tuple, rows: tl.tuple, c: tl.constexpr) -> None:
    """The scales of a step are too short for the pipeline, so each step would wait for its own."""
    row = p.weight_scale + rows.index.to(tl.int64) * s.weight_scale[0]
    count = tl.minimum(c.k if c.folds else c.segment, c.k - rows.start) // BLOCK
    pdl.prefetch(row + rows.start // BLOCK, tl.where(rows.live & (s.weight_scale[1] == 1), count, 0), c)


@dataclass(frozen=True, kw_only=True)
class _Mxfp4Loader(Loader):
    bits, per_element, tma = 4, 2, False

    def tuning_key(self, x_bits: int) -> str:
        return "w4x16"


@dataclass(frozen=True, kw_only=True)
class Bf16Mxfp4Loader(_Mxfp4Loader):
    """BF16 holds a scaled value exactly, so the weights are scaled ahead of the dot."""

    load, multiply, prefetch_scales = _load_words, _multiply_words, _prefetch_scales
    dot_columns = 128

    aligned: bool = True  # the weights can be loaded 16 bits at a time


@triton.jit
def _load_values(p: tl.tuple, s: tl.tuple, rows: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tensor:
    codes = load_elements(p, s, rows, step, c).to(tl.uint16)
    return tl.interleave(_unpack_e2m1(codes, 0), _unpack_e2m1(codes, 1))


@triton.jit
def _decode_scale(exponent: tl.tensor) -> tl.tensor:
    return _unpack_e8m0(exponent).to(tl.float32)


@dataclass(frozen=True, kw_only=True)
class Fp16Mxfp4Loader(_Mxfp4Loader):
    """FP16 lacks the range for scaled values, so the sums of each block are scaled."""

    load, decode_scale = _load_values, _decode_scale

    scale_block: tuple[int, int] | None = (1, BLOCK.value)


@dataclass(frozen=True)
class Mxfp4(Format):
    name = "mxfp4"

    def join(self, data: Any, scale: Any) -> Any:
        return Mxfp4Weight(data, scale)

    def check(self, name: str, data: Any, scale: Any, x: Meta, shape: list[int | str]) -> list[int]:
        unpacked = data._replace(shape=torch.Size((*data.shape[:-1], 2 * data.shape[-1])))
        need_tensor(name, unpacked, [torch.uint8], shape, x.device)
        need_tensor(f"{name}.scales", scale, [torch.uint8], device=x.device)
        return list(unpacked.shape)

    def dequantize(self, into: torch.Tensor, first: int, data: torch.Tensor, scale: Any) -> None:
        rows = slice(first, first + len(into))
        codes = torch.stack([data[rows] & 15, data[rows] >> 4], -1).flatten(1)
        into.copy_(into.new_tensor([*E2M1, *(-value for value in E2M1)])[codes.int()])
        into *= spread_scale(torch.exp2(scale[rows].double() - 127), into, BLOCK.value)

    def loader(self, data: Meta, x_dtype: torch.dtype, columns: int, scales_sums: bool) -> Loader:
        if x_dtype != torch.bfloat16:
            return Fp16Mxfp4Loader()
        return Bf16Mxfp4Loader(aligned=data.strides[1] == 1 and not (data.strides[0] | data.misalignment) % 2)
