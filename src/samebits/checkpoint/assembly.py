"""`Weights` from a source of named tensors, one projection at a time."""

from dataclasses import dataclass
from typing import Any

import torch

from samebits.checkpoint.experts import read_experts
from samebits.checkpoint.latent import split_heads
from samebits.checkpoint.names import LatentSource, Names, NormSource, ProjectionSource, Source, VectorSource
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.schemes import Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.models.spec import LatentWeights, Layer, Projection, Weights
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

    def weights(self) -> Weights:
        module = embedding_module(self.names, self.reader.tensors)
        embedding = self.embedding(module)
        layers = tuple(self._layer(index) for index in range(len(self.names.spec.layers)))
        return Weights(embedding, layers, self.final_norm(), self.head(embedding, module))

    def embedding(self, module: str) -> torch.Tensor:
        spec = self.names.spec
        return self.reader.stack({module: spec.vocabulary}, "weight", self.reader.dtype, spec.hidden)

    def final_norm(self) -> Norm:
        norm, scale = self._norm(self.names.final_norm()), self.names.spec.logit_scale
        # A norm rounds once, after its weights, so a factor that they hold in float32 costs no accuracy.
        return norm if scale == 1 else Norm(norm.weight.float() * scale, norm.eps)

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

    def _layer(self, index: int) -> Layer:
        fields = {field: self.field(source) for field, source in self.names.layer(index).items()}
        if latent := self.names.latent(index):
            fields["latent"] = self.latent(latent, fields["attention_norm"])
        if self.names.spec.layers[index].routed:
            fields |= self.experts(index)
        return Layer(**fields)

    def experts(self, index: int) -> dict[str, Any]:
        """The fields of a routed layer's MLP."""
        mixture, layouts = self.names.spec.mixture, self.names.experts(index)
        assert mixture is not None
        source = next((s for s in layouts if s.first_tensor in self.reader.tensors), layouts[0])
        experts, apart = read_experts(self.reader, source, mixture, self.schemes)
        return {"experts": experts} | {field: self.field(source) for field, source in apart.items()}

    def latent(self, source: LatentSource, attention_norm: Norm) -> LatentWeights:
        spec, latent = self.names.spec, self.names.spec.latent
        assert latent is not None
        key_value = self._stored(source.key_value).weight
        heads = split_heads(key_value, latent, spec.head_dim - latent.rank, self.reader.dtype)
        query_norm = self._norm(source.query_norm) if source.query_norm else attention_norm
        return LatentWeights(self._norm(source.norm), self.field(source.query), query_norm, *heads)

    def field(self, source: Source) -> Any:
        if isinstance(source, NormSource):
            return self._norm(source)
        if isinstance(source, VectorSource):
            return self.reader.vector(source)
        return self.reader.quantized(self._stored(source))

    def _stored(self, source: ProjectionSource) -> Projection:
        return self.reader.projection(source, self.schemes.get(next(iter(source.parts))))

    def _norm(self, source: NormSource) -> Norm:
        reader = self.reader
        if source.module is None:
            weight = torch.ones(source.width, dtype=reader.dtype, device=reader.device)
        else:
            weight = reader.stack({source.module: source.width}, "weight", reader.dtype)
        return Norm(weight, source.eps or self.names.spec.norm_eps)
