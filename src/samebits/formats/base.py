"""What a weight format provides: its tensors, their checks and real values, and the kernels' tile loader."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from samebits.kernels.linear.tiles import add_dot, load_elements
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
    scale: Any = None  # a tensor, a number or None
    side: Any = None  # these two belong to the tiled formats. All experts share one table.
    table: Any = None

    def expert(self, index: int) -> "Parts":
        """One matrix of a stack, as views."""
        own = isinstance(self.scale, torch.Tensor) and self.scale.numel() > 1
        side = None if self.side is None else self.side[index]
        return self._replace(data=self.data[index], scale=self.scale[index] if own else self.scale, side=side)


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
    sums. A `tiled` format has kernels of its own, and other functions: see `TiledLoader`.
    """

    load: ClassVar[Any] = load_elements
    multiply: ClassVar[Any] = add_dot

    bits: ClassVar[int]  # of a stored weight
    tiled: ClassVar[bool] = False
    paired: ClassVar[bool] = False  # a tile's element holds two weight rows, which have a dot each
    tma: ClassVar[bool] = True  # the copy engine's tile can stand in for that of `load`

    k_major: bool = True  # a weight row is contiguous
    row_scales: bool = False  # the epilogue multiplies by a scale for each weight row
    scale_block: tuple[int, int] | None = None  # the rows and columns that share a scale of each dot's sums
    # Triton names its cache after a kernel's constants, and would not notice a change in these functions.
    sources: int = _SOURCES

    @property
    def four_bit(self) -> bool:
        """Whether K is cut into the segments of the 4-bit formats."""
        return self.bits == 4

    @abstractmethod
    def tuning_key(self, x_bits: int) -> str:
        """The name under which `linear`'s table has this loader's tilings."""


@dataclass(frozen=True)
class Format(ABC):
    name: ClassVar[str]
    takes_fp8_inputs: ClassVar[bool] = False
    exact_in_halves: ClassVar[bool] = False  # its real values are those of x's type

    @property
    def key(self) -> FormatKey:
        return self.name, *vars(self).values()

    def rows(self, data: Any) -> int:
        """N, from a tensor of data or its description."""
        return data.shape[-2]

    @abstractmethod
    def join(self, parts: Parts) -> Any:
        """The weight that has these parts."""

    @abstractmethod
    def check(self, name: str, parts: Parts, x: Meta, shape: list[int | str]) -> list[int]:
        """Raise unless these parts make a weight of `shape` that can multiply x. Returns its shape."""

    @abstractmethod
    def dequantize(self, into: torch.Tensor, first: int, parts: Parts) -> None:
        """Fill `into` with the real values of one matrix's rows, from row `first` on."""

    @abstractmethod
    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        """For one matrix with `columns` outputs. With `scales_sums`, x has scales that change along K."""


def is_k_major(data: Meta) -> bool:
    """A matrix with no contiguous dimension is read as if its rows were."""
    return data.strides[1] == 1 or data.strides[0] != 1
