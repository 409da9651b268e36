"""The ways in which a weight can be stored. Each is one module, and one entry in `FORMATS`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from samebits.formats.base import EncodedWeight, Format, FormatKey, Parts
from samebits.formats.fp8 import Fp8, Fp8Weight
from samebits.formats.int4 import Int4, Int4Weight
from samebits.formats.mxfp4 import Mxfp4, Mxfp4Weight
from samebits.formats.nvfp4 import Nvfp4, Nvfp4Weight
from samebits.formats.packed import Packed, PackedWeight
from samebits.formats.packing import pack
from samebits.formats.plain import Plain, Unpacked

__all__ = [
    "Format",
    "FormatKey",
    "Fp8Weight",
    "Int4Weight",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "PackedWeight",
    "Parts",
    "Weight",
    "pack",
]

FORMATS: dict[str, type[Format]] = {
    kind.name: kind for kind in (Plain, Unpacked, Packed, Fp8, Int4, Mxfp4, Nvfp4)
}
Weight = torch.Tensor | EncodedWeight
PLAIN: FormatKey = (Plain.name,)


def format_of(key: FormatKey) -> Format:
    return FORMATS[key[0]](*key[1:])


def parts_of(weight: Any) -> Parts:
    """Anything but an encoded weight is taken for a plain one, whose check then names what is wrong."""
    # This runs on every call, and both the check for an abstract class and `Parts(...)` are slow.
    if not isinstance(weight, torch.Tensor) and isinstance(weight, EncodedWeight):
        return weight.parts()
    return tuple.__new__(Parts, (PLAIN, weight, None, None, None))


def stored_bytes(weight: Weight) -> int:
    return sum(part.nbytes for part in parts_of(weight) if isinstance(part, torch.Tensor))


def join(parts: Parts) -> Weight:
    return format_of(parts.format).join(parts)


def dequantize(weight: Weight) -> torch.Tensor:
    """The real values of one matrix, in float32."""
    parts = parts_of(weight)
    real = torch.empty(weight.shape, dtype=torch.float32, device=parts.data.device)
    format_of(parts.format).dequantize(real, 0, parts)
    return real


def stack(weights: Iterator[Weight], count: int) -> Weight:
    """`count` matrices of one format as `experts` takes them. Only one is in memory beside the stack.

    Packed matrices cannot be stacked, since each has its own table: pack the stack.
    """
    first = parts_of(next(weights))
    wholes = [None if part is None else part.new_empty(count, *part.shape) for part in first[1:]]
    for index, (_, *parts) in enumerate(chain([first], map(parts_of, weights))):
        for whole, part in zip(wholes, parts, strict=True):
            if whole is not None:
                whole[index] = part
    return join(Parts(first.format, *wholes))
