"""`Weights` from a source of named tensors, one projection at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samebits.checkpoint.experts import read_experts, stored_layout
from samebits.checkpoint.latent import split_heads
from samebits.checkpoint.names import (
    AbsorbedSource,
    MixtureSource,
    Names,
    NormSource,
    ProjectionSource,
    RecordSource,
    Source,
    VectorSource,
)
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.schemes import Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.models.layers.block import head_norm
from samebits.models.spec import Layer, Projection, Weights
from samebits.operands import Norm


def embedding_module(names: Names, tensors: Tensors) -> str:
    """A tied checkpoint may keep its one matrix under either name."""
    usual, head = names.embedding_module, names.head_module
    only_head = f"{head}.weight" in tensors and f"{usual}.weight" not in tensors
    return head if names.spec.tied and only_head else usual


@dataclass(frozen=True)
class Assembly:
    names: Names
    schemes: dict[str, Scheme]
    reader: Reader

    def weights(self, finish: Callable[[Layer], Layer] = lambda layer: layer) -> Weights:
        """`finish` gets each layer before the next one is read."""
        module = embedding_module(self.names, self.reader.tensors)
        embedding = self.embedding(module)
        layers = tuple(finish(self.build(self.names.layer(i))) for i in range(len(self.names.spec.layers)))
        per_layer = self.build(source) if (source := self.names.per_layer()) else None
        return Weights(embedding, layers, self.final_norm(), self.head(embedding, module), per_layer)

    def embedding(self, module: str) -> torch.Tensor:
        spec = self.names.spec
        return self.reader.stack({module: spec.vocabulary}, "weight", self.reader.dtype, spec.hidden)

    def final_norm(self) -> Norm:
        return head_norm(self.names.spec, self._norm(self.names.final_norm()))

    def head(self, embedding: torch.Tensor, embedding_module: str) -> Projection:
        source, scheme = self.names.head(), self.schemes.get(self.names.head_module)
        # Writers leave the head in 16 bits whether or not their config exempts it, so its scale decides.
        if scheme and f"{self.names.head_module}.{scheme.weight_scale}" in self.reader.tensors:
            return self.reader.projection(source, scheme)
        if self.names.spec.tied and not self._has_own_head(embedding_module, embedding):
            return Projection(embedding)
        return self.reader.projection(source, None)

    def _has_own_head(self, embedding_module: str, embedding: torch.Tensor) -> bool:
        """As in transformers, a stored head that differs from the embedding is not tied to it."""
        tensors, pair = self.reader.tensors, (embedding_module, self.names.head_module)
        if f"{self.names.head_module}.weight" not in tensors:
            return False
        return not torch.equal(*(tensors.take(f"{m}.weight", embedding.shape, embedding.dtype) for m in pair))

    def build(self, source: Source | RecordSource) -> Any:
        """The weights that a source describes."""
        if isinstance(source, RecordSource):
            return source.record(**{field: self.build(part) for field, part in source.fields.items()})
        if isinstance(source, MixtureSource):
            layout = stored_layout(source, self.schemes, self.reader.tensors)
            return read_experts(self.reader, layout, source.spec, self.schemes)
        if isinstance(source, AbsorbedSource):
            return split_heads(self._stored(source.key_value).weight, source.spec, self.reader.dtype)
        if isinstance(source, NormSource):
            return self._norm(source)
        if isinstance(source, VectorSource):
            return self.reader.vector(source)
        return self._stored(source) if source.sensitive else self.reader.quantized(self._stored(source))

    def _stored(self, source: ProjectionSource) -> Projection:
        return self.reader.projection(source, self.schemes.get(next(iter(source.parts))))

    def _norm(self, source: NormSource) -> Norm:
        reader = self.reader
        if source.module is None:
            weight = torch.ones(source.width, dtype=reader.dtype, device=reader.device)
        else:
            weight = reader.stack({source.module: source.width}, source.leaf, reader.dtype)
        return source.as_norm(weight, self.names.spec.norm_eps)
