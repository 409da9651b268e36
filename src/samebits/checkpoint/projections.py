"""One projection at a time, from named tensors to the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from samebits.checkpoint.four_bit import read_four_bit
from samebits.checkpoint.names import FusedSource, ProjectionSource, VectorSource
from samebits.checkpoint.scales import fused_scales, scaled_projection
from samebits.checkpoint.schemes import MXFP4, Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.formats import Fp8Weight, Int4Weight, Mxfp4Weight, Weight
from samebits.models.spec import Projection
from samebits.operands import FP8
from samebits.ops.quantize import quantize

# Each way to quantise at load, and the `x_scale` that it gives a projection.
QUANTIZE_MODES = {"fp8": "token", "fp8-weights": None, "int4-weights": None}


@dataclass(frozen=True)
class Reader:
    tensors: Tensors
    device: torch.device
    dtype: torch.dtype
    quantize: str | None

    def stack(self, parts: dict[str, int], leaf: str, dtype: torch.dtype, *columns: int) -> torch.Tensor:
        """One tensor of each module, copied straight to its rows of the whole."""
        whole = torch.empty(sum(parts.values()), *columns, dtype=dtype, device=self.device)
        for module, rows in zip(parts, whole.split_with_sizes(list(parts.values())), strict=True):
            rows.copy_(self.tensors.take(f"{module}.{leaf}", rows.shape, dtype))
        return whole

    def vector(self, source: VectorSource) -> torch.Tensor:
        shape = [source.width, source.columns] if source.columns else [source.width]
        dtype = self.dtype if source.rounded else torch.float32
        return self.tensors.take(source.name, shape, dtype).to(self.device, dtype, copy=True)

    def projection(self, source: ProjectionSource, scheme: Scheme | None) -> Projection:
        """The projection as it is stored."""
        bias = self.stack(source.parts, "bias", self.dtype) if source.bias else None
        if scheme and scheme.packing:
            return Projection(read_four_bit(source, scheme, self.tensors, self.device, self.dtype), bias)
        data = self.stack(source.parts, "weight", FP8 if scheme else self.dtype, source.columns)
        return (
            scaled_projection(data, bias, source, scheme, self.tensors) if scheme else Projection(data, bias)
        )

    def quantized(self, stored: Projection) -> Projection:
        """The projection as `quantize` asks for it."""
        if self.quantize is None or not isinstance(stored.weight, torch.Tensor):
            return stored
        weight: Weight
        if self.quantize == "int4-weights":
            weight = Int4Weight.quantize(stored.weight)
        else:
            weight = Fp8Weight(*quantize(stored.weight, "token"))
        return Projection(weight, stored.bias, QUANTIZE_MODES[self.quantize])

    def unfused(self, source: FusedSource, scheme: Scheme | None) -> Iterator[Projection]:
        """Each expert's projection as it is stored, but with its rows in the usual order."""
        shape = (source.experts, sum(source.parts))
        biases = self.tensors.take(f"{source.name}_bias", shape, self.dtype) if source.bias else None
        for index, weight in enumerate(self._unfused_weights(source, scheme)):
            bias = None if biases is None else self._place(biases[index], source, self.dtype)
            yield Projection(weight, bias, scheme.inputs if scheme else None)

    def _unfused_weights(self, source: FusedSource, scheme: Scheme | None) -> Iterator[Weight]:
        count, rows, columns = source.experts, sum(source.parts), source.columns
        if scheme == MXFP4:
            shape = (count, rows, columns // 32)
            blocks = self.tensors.take(f"{source.name}_blocks", (*shape, 16), torch.uint8)
            scales = self.tensors.take(f"{source.name}_scales", shape, torch.uint8)
            for pair in zip(blocks, scales, strict=True):
                yield Mxfp4Weight(*(self._place(tensor, source) for tensor in pair))
            return
        dtype = FP8 if scheme else self.dtype
        shape = (count, columns, rows) if source.transposed else (count, rows, columns)
        stored = self.tensors.take(source.name, shape, dtype)
        matrices = (self._place(m, source, dtype) for m in (stored.mT if source.transposed else stored))
        if scheme is None:
            yield from matrices
            return
        grids, block = fused_scales(source, scheme, self.tensors)
        for matrix, grid in zip(matrices, grids, strict=True):
            yield Fp8Weight(matrix, self._place(grid, source), block)

    def _place(
        self, rows: torch.Tensor, source: FusedSource, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """One expert's rows on the device, gate rows first. They may still be a view of the file."""
        rows = rows.to(self.device, dtype)
        return rows.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1) if source.interleaved else rows
