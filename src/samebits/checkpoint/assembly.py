"""`Weights` from a source of named tensors, one projection at a time."""

from dataclasses import dataclass
from typing import Any

import torch

from samebits.checkpoint import names
from samebits.checkpoint.names import NormSource, ProjectionSource
from samebits.checkpoint.scales import scaled_projection
from samebits.checkpoint.schemes import Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.models.spec import Layer, Projection, Spec, Weights
from samebits.operands import FP8, Fp8Weight, Norm
from samebits.ops.rows import quantize

# Each way to quantise at load, and the `x_scale` that it gives a projection.
QUANTIZE_MODES = {"fp8": "token", "fp8-weights": None}


def embedding_module(spec: Spec, tensors: Tensors) -> str:
    """A tied checkpoint may keep its one matrix under either name."""
    only_head = f"{names.HEAD}.weight" in tensors and f"{names.EMBEDDING}.weight" not in tensors
    return names.HEAD if spec.tied and only_head else names.EMBEDDING


@dataclass(frozen=True)
class Assembly:
    spec: Spec
    schemes: dict[str, Scheme]
    tensors: Tensors
    device: torch.device
    dtype: torch.dtype
    quantize: str | None

    def weights(self) -> Weights:
        spec = self.spec
        module = embedding_module(spec, self.tensors)
        embedding = self._stack({module: spec.vocabulary}, "weight", self.dtype, spec.hidden)
        layers = tuple(self._layer(index) for index in range(len(spec.windows)))
        return Weights(embedding, layers, self._norm(names.final_norm(spec)), self._head(embedding, module))

    def _head(self, embedding: torch.Tensor, embedding_module: str) -> Projection:
        source, scheme = names.head(self.spec), self.schemes.get(names.HEAD)
        # Writers leave the head in 16 bits whether or not their config exempts it, so its scale decides.
        if scheme and f"{names.HEAD}.{scheme.weight_scale}" in self.tensors:
            return self._projection(source, scheme)
        if self.spec.tied and not self._has_own_head(embedding_module):
            return Projection(embedding)
        return self._projection(source, None)

    def _has_own_head(self, embedding_module: str) -> bool:
        """As in transformers, a stored head that differs from the embedding is not tied to it."""
        if f"{names.HEAD}.weight" not in self.tensors:
            return False
        shape = (self.spec.vocabulary, self.spec.hidden)
        pair = [self.tensors.take(f"{m}.weight", shape, self.dtype) for m in (embedding_module, names.HEAD)]
        return not torch.equal(*pair)

    def _layer(self, index: int) -> Layer:
        fields: dict[str, Any] = {
            field: self._norm(source) if isinstance(source, NormSource) else self._layer_projection(source)
            for field, source in names.layer(self.spec, index).items()
        }
        return Layer(**fields)

    def _norm(self, source: NormSource) -> Norm:
        return Norm(self._stack({source.module: source.width}, "weight", self.dtype), self.spec.norm_eps)

    def _layer_projection(self, source: ProjectionSource) -> Projection:
        stored = self._projection(source, self.schemes.get(next(iter(source.parts))))
        if self.quantize is None or not isinstance(stored.weight, torch.Tensor):
            return stored
        weight = Fp8Weight(*quantize(stored.weight, "token"))
        return Projection(weight, stored.bias, QUANTIZE_MODES[self.quantize])

    def _projection(self, source: ProjectionSource, scheme: Scheme | None) -> Projection:
        bias = self._stack(source.parts, "bias", self.dtype) if source.bias else None
        data = self._stack(source.parts, "weight", FP8 if scheme else self.dtype, source.columns)
        return (
            scaled_projection(data, bias, source, scheme, self.tensors) if scheme else Projection(data, bias)
        )

    def _stack(self, parts: dict[str, int], leaf: str, dtype: torch.dtype, *columns: int) -> torch.Tensor:
        """One tensor of each module, copied straight to its rows of the whole."""
        whole = torch.empty(sum(parts.values()), *columns, dtype=dtype, device=self.device)
        for module, rows in zip(parts, whole.split_with_sizes(list(parts.values())), strict=True):
            rows.copy_(self.tensors.take(f"{module}.{leaf}", rows.shape, dtype))
        return whole
