"""What the formats have in common whose weights are stored in the order of the tensor cores' registers.

A *run* is 128 columns of one row. Four threads hold it in 16 registers each, as pairs of adjacent columns:
register (r, j) of thread t has columns 32 r + 8 j + 2 t and the next. A *plane* is 16 words of a run, in the
order (t, r), so that a thread loads its four at once. A format stores a run in one plane or in three, from
which its `decode` makes the four planes j of 16-bit pairs.

Eight rows are a *unit*, and `data` is int32 [units, runs, planes, 8, 16]. So a warp's load is 512 adjacent
bytes. Rows are padded to a multiple of 16, and columns to whole runs. `side` holds a few more words for each
row, such as its scales: [units, entries, 8, words].

Every weight has a 16-bit value, and `linear` multiplies by those values as it would by plain ones.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F

from samebits.formats.base import EncodedWeight, Format, Loader, Parts
from samebits.kernels.linear.fragments import RUN, UNIT
from samebits.operands import HALVES
from samebits.ops.checks import Meta, need_tensor

# Packing works on about this many weights at a time, which bounds its temporaries.
CHUNK = 1 << 26


class TiledWeight(EncodedWeight):
    """A constructor repacks its arguments into tensors of its own, and keeps none of them."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        weight = cls.__new__(cls)
        TiledWeight.__init__(weight, parts)
        return weight

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._parts.data.shape[:-2], *self._parts.format[1:3]))

    def parts(self) -> Parts:
        return self._parts

    def to(self, device: torch.device | str) -> Self:
        key, *tensors = self._parts
        return self.from_parts(Parts(key, *(x if x is None else x.to(device) for x in tensors)))


@dataclass(frozen=True, kw_only=True)
class TiledLoader(Loader):
    """The functions take tensors that broadcast together, with a plane's 16 words on the last axis.

    `decode(planes, side, word, dtype, c)` takes a run's planes and side words, and returns the four planes
    of pairs. They are finite where the planes are zero, and the side words are zero or another run's.

    With `has_table`, a run has one more plane, which is zero for most. `find_in_table(p, side, run, word)`
    returns where it is and whether it is stored, and `prefetch_table(p, side, word)` asks L2 for a row's
    next few.
    """

    decode: ClassVar[Any]
    find_in_table: ClassVar[Any]
    prefetch_table: ClassVar[Any]
    has_table: ClassVar[bool] = False
    entry_runs: ClassVar[int] = 1  # that share an entry of `side`
    tiled = True

    entries: int = 0  # of `side`, for each row
    side_words: int = 1  # of an entry

    @property
    def planes(self) -> int:
        return self.bits // 4


@dataclass(frozen=True)
class Tiled(Format):
    weight_type: ClassVar[type[TiledWeight]]

    n: int
    k: int

    @property
    def runs(self) -> int:
        return -(-self.k // RUN.value)

    def input_dtypes(self) -> tuple[torch.dtype, ...]:
        return HALVES

    def join(self, parts: Parts) -> Any:
        return self.weight_type.from_parts(parts)

    def rows(self, data: Any) -> int:
        return self.n

    def check(self, name: str, parts: Parts, x: Meta, shape: list[int | str]) -> list[int]:
        if x.dtype not in (dtypes := self.input_dtypes()):
            needed = " or ".join(map(str, dtypes))
            raise TypeError(
                f"x has dtype {x.dtype}; with this {self.weight_type.__name__} it must be {needed}"
            )
        whole = parts.data._replace(shape=torch.Size((*parts.data.shape[:-2], self.n, self.k)))
        need_tensor(name, whole, [torch.int32], shape, x.device)
        return list(whole.shape)

    @abstractmethod
    def values(self, planes: torch.Tensor, side: torch.Tensor, parts: Parts) -> torch.Tensor:
        """[R, runs x 128] from some rows' planes [R, runs, planes, 16] and side words [R, entries, words]."""

    def dequantize(self, into: torch.Tensor, first: int, parts: Parts) -> None:
        rows = torch.arange(first, first + len(into), device=parts.data.device)
        unit, row = rows // UNIT.value, rows % UNIT.value
        loader: Any = self.loader(parts.data, self.n, False)
        planes = parts.data.view(-1, self.runs, loader.planes, UNIT.value, 16)[unit, :, :, row]
        side = parts.side.view(-1, loader.entries, UNIT.value, loader.side_words)[unit, :, row]
        into.copy_(self.values(planes, side, parts)[:, : self.k])
        if parts.scale is not None:
            into *= parts.scale[rows]


def padded(x: torch.Tensor, columns: int) -> torch.Tensor:
    """Matrices [..., N, C] with their rows padded to a multiple of 16, and their columns to `columns`."""
    pads = (0, columns - x.shape[-1], 0, -x.shape[-2] % (2 * UNIT.value))
    return F.pad(x, pads) if any(pads) else x


def chunks(x: torch.Tensor, columns: int) -> tuple[torch.Tensor, ...]:
    """The rows of matrices that are `padded` to `columns`, in whole units at a time."""
    units = max(CHUNK // (UNIT.value * columns), 1)
    return padded(x, columns).flatten(0, -2).split(units * UNIT.value)


def by_unit(words: torch.Tensor) -> torch.Tensor:
    """[rows, ..., words] as [units, all else], with a unit's eight rows next to the last axis."""
    return words.unflatten(0, (-1, UNIT.value)).movedim(1, -2).flatten(1)


def stacked_like(units: list[torch.Tensor], source: torch.Tensor) -> torch.Tensor:
    """The results of `by_unit` as one tensor, with the leading dimension of `source` if it has one."""
    whole = torch.cat(units) if len(units) > 1 else units[0].contiguous()
    return whole.view(*source.shape[:-2], -1, whole.shape[1])


def to_planes(pairs: torch.Tensor) -> torch.Tensor:
    """Pairs in column order [R, runs x 64], as [R, runs, j, 16]."""
    return pairs.unflatten(1, (-1, 4, 4, 4)).permute(0, 1, 3, 4, 2).flatten(3)


def from_planes(planes: torch.Tensor) -> torch.Tensor:
    return planes.unflatten(3, (4, 4)).permute(0, 1, 4, 2, 3).flatten(1)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """uint8 codes [R, runs x 128] as one plane a run. Plane j of the pairs takes nibble j of each half."""
    both = to_planes(codes.contiguous().view(torch.int16)).int()
    pairs = both & 15 | (both >> 8 & 15) << 16
    return (pairs[:, :, 0] | pairs[:, :, 1] << 4 | pairs[:, :, 2] << 8 | pairs[:, :, 3] << 12)[:, :, None]


def unpack_nibbles(planes: torch.Tensor) -> torch.Tensor:
    """The int16 codes [R, runs x 128] that `pack_nibbles` was given."""
    shifts = torch.arange(0, 16, 4, dtype=torch.int32, device=planes.device)[:, None]
    return from_planes(planes >> shifts & 0x000F000F).contiguous().view(torch.int16)
