"""What a weight format provides: its tensors, their checks and real values, and the kernels' tile loader."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from samebits.kernels.linear.tiles import add_dot, load_elements, no_scales
from samebits.ops.checks import Meta

# A format's name, and then its fields. Ops take this and not a `Format`, since `torch.compile` can store it.
FormatKey = tuple[Any, ...]

_PACKAGE = Path(__file__).parents[1]
_LOADER_FILES = ("formats/*.py", "kernels/*.py", "kernels/linear/*.py")
_SOURCES = zlib.crc32(
    b"".join(f.read_bytes() for files in _LOADER_FILES for f in sorted(_PACKAGE.glob(files)))
)


class Parts(NamedTuple):
    """A weight taken apart. For `experts`, each tensor has a leading dimension."""

    format: FormatKey
    data: Any
    scale: Any  # a tensor, a number or None

    def expert(self, index: int) -> "Parts":
        """One matrix of a stack, as views."""
        own = isinstance(self.scale, torch.Tensor) and self.scale.numel() > 1
        return Parts(self.format, self.data[index], self.scale[index] if own else self.scale)


class EncodedWeight(ABC):
    """A weight that is more than one 16-bit tensor."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """[N, K], or [E, N, K] for `experts`."""

    @abstractmethod
    def parts(self) -> Parts: ...


@dataclass(frozen=True, kw_only=True)
class Loader:
    """How the kernels read a format at some strides. It is a compile-time constant of theirs.

    `load(p, s, rows, step, c)` returns a tile in any form, which `multiply(p, tile, x, acc, c)` adds to the
    sums. Where scales change along K, `decode_scale` takes a stored scale to float32.
    """

    load: ClassVar[Any] = load_elements
    multiply: ClassVar[Any] = add_dot
    prefetch_scales: ClassVar[Any] = no_scales
    decode_scale: ClassVar[Any] = None

    bits: ClassVar[int]  # of a stored weight
    per_element: ClassVar[int] = 1  # weights in an element of the data, along K
    paired: ClassVar[bool] = False  # a tile's element holds two weight rows, which have a dot each
    tma: ClassVar[bool] = True  # the copy engine's tile can stand in for that of `load`
    dot_columns: ClassVar[int | None] = None  # that one `multiply` must take, if other counts give other bits

    k_major: bool = True  # a weight row is contiguous
    row_scales: bool = False  # the epilogue multiplies by a scale for each weight row
    scale_block: tuple[int, int] | None = None  # the rows and columns that share a scale of each dot's sums
    # Triton names its cache after a kernel's constants, and would not notice a change in these functions.
    sources: int = _SOURCES

    @abstractmethod
    def tuning_key(self, x_bits: int) -> str:
        """The name under which `linear`'s table has this loader's tilings."""


@dataclass(frozen=True)
class Format(ABC):
    name: ClassVar[str]
    takes_fp8_inputs: ClassVar[bool] = False

    @abstractmethod
    def join(self, data: Any, scale: Any) -> Any:
        """The weight that has these parts."""

    @abstractmethod
    def check(self, name: str, data: Any, scale: Any, x: Meta, shape: list[int | str]) -> list[int]:
        """Raise unless these parts make a weight of `shape` that can multiply x. Returns its shape."""

    @abstractmethod
    def dequantize(self, into: torch.Tensor, first: int, data: torch.Tensor, scale: Any) -> None:
        """Fill `into` with the real values of one matrix's rows, from row `first` on."""

    @abstractmethod
    def loader(self, data: Meta, x_dtype: torch.dtype, columns: int, scales_sums: bool) -> Loader:
        """For one matrix with `columns` outputs. With `scales_sums`, x has scales that change along K."""


def is_k_major(data: Meta) -> bool:
    """A matrix with no contiguous dimension is read as if its rows were."""
    return data.strides[1] == 1 or data.strides[0] != 1
