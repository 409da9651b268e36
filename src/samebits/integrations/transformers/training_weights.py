"""A layer's weights while it is trained: with gradients, from master weights, shards or LoRA adapters.

No parameter is moved, since FSDP or an optimizer may own its memory. What does not lie ready is copied.
"""

from typing import Any

import torch

from samebits.checkpoint.lora import Adapted
from samebits.checkpoint.names import FusedSource, MixtureSource, ProjectionSource
from samebits.checkpoint.wrappers import is_sharded, unwrap
from samebits.integrations.transformers.stacking import Stacked
from samebits.integrations.transformers.weights import LayerReader, path_of
from samebits.models.spec import Projection


class TrainingReader(LayerReader):
    def _module(self, path: tuple[str, ...]) -> Any:
        return self._unwrapped(path).module

    def _unwrapped(self, path: tuple[str, ...]) -> Any:
        found = unwrap(self.layer)
        for step in path:
            found = unwrap(found.module._modules[step])
        return found

    def _parameter(self, name: str) -> Adapted:
        *path, leaf = path_of(name)
        module, adapters, _ = self._unwrapped(tuple(path))
        return Adapted(getattr(module, leaf), adapters.get(leaf, ()))

    def _value(self, name: str) -> torch.Tensor:
        return self._parameter(name).rounded(self.dtype)

    def _vector(self, name: str) -> torch.Tensor:
        # FSDP may have rounded it, so `update_weights` rounds all of a sharded model's parameters.
        return self._value(name) if is_sharded(self.layer) else self._tensor(name)

    def _matrix(self, source: ProjectionSource) -> torch.Tensor:
        return torch.cat([self._value(f"{module}.weight") for module in source.parts])

    def _bias(self, source: ProjectionSource) -> torch.Tensor | None:
        return torch.cat([self._value(f"{module}.bias") for module in source.parts]) if source.bias else None

    def _projection(self, source: ProjectionSource) -> Projection:
        stacked: Any = Stacked(tuple(self._parameter(f"{name}.weight") for name in source.parts), self.dtype)
        weight = stacked if torch.is_grad_enabled() else stacked.build(stacked.tensors())
        return Projection(weight, self._bias(source))

    def _whole_router(self, source: ProjectionSource) -> Projection:
        return Projection(self._matrix(source), self._bias(source))

    def _experts(self, source: MixtureSource) -> list[Projection]:
        layout, count = source.layouts[0], source.spec.shared
        projections = []
        for field in ("gate_up", "down"):
            fused: FusedSource = getattr(layout, field)
            matrices = self._value(fused.name).mT if fused.transposed else self._value(fused.name)
            if count:
                wide = self._matrix(layout.shared[field])
                cut = wide.unflatten(1, (count, -1)) if field == "down" else wide.unflatten(0, (2, count, -1))
                matrices = torch.cat([matrices, cut.transpose(0, 1).reshape(count, *matrices.shape[1:])])
            projections.append(
                Projection(matrices, self._value(f"{fused.name}_bias") if fused.bias else None)
            )
        return projections
