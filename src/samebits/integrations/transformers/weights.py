"""A decoder layer's parameters as the block's weights, found by the names that they have in a checkpoint.

They are read again on every pass, so every update is seen. Matrices are stacked exactly as `LLM` stacks them,
since a matrix's height decides the order in which `linear` sums on a GPU.
"""

import functools
from typing import Any

import torch
from torch import nn

from samebits.checkpoint.latent import split_heads
from samebits.checkpoint.names import (
    AbsorbedSource,
    FusedSource,
    MixtureSource,
    NormSource,
    ProjectionSource,
    RecordSource,
    Source,
    VectorSource,
)
from samebits.integrations.transformers.mixture import ModuleWeights
from samebits.integrations.transformers.stacking import place, stack, with_spare_rows
from samebits.models.spec import Projection
from samebits.operands import Norm


@functools.cache
def _path(name: str) -> tuple[str, ...]:
    """The attributes that lead from a layer to `model.layers.N.<path>`."""
    return tuple(name.split(".")[3:])


def as_held(layer: nn.Module, source: RecordSource) -> RecordSource:
    """A layer's source, with only the layout in which transformers holds its experts."""
    mlp = source.fields["mlp"]
    if not isinstance(mlp, MixtureSource):
        return source
    held = {tuple(name.split(".")) for name, _ in layer.named_parameters()}
    layouts = [x for x in mlp.layouts if isinstance(x.gate_up, FusedSource) and _path(x.first_tensor) in held]
    if not layouts:
        raise TypeError(f"the experts of {type(layer).__name__} are in a layout that is not implemented")
    return source._replace(fields={**source.fields, "mlp": mlp._replace(layouts=layouts)})


class LayerReader:
    """Float32 norms and biases are rounded to `dtype`, as they are when `LLM` loads them."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype, norm_eps: float) -> None:
        self.layer, self.dtype, self.norm_eps = layer, dtype, norm_eps

    def read(self, source: Source | RecordSource) -> Any:
        if isinstance(source, ProjectionSource):
            return self._projection(source)
        if isinstance(source, NormSource):
            return self._norm(source)
        if isinstance(source, RecordSource):
            return source.record(**{field: self.read(part) for field, part in source.fields.items()})
        if isinstance(source, VectorSource):
            return self._tensor(source.name)
        if isinstance(source, AbsorbedSource):
            return split_heads(self._projection(source.key_value).weight, source.spec, self.dtype)
        return self._mixture(source)

    def _module(self, path: tuple[str, ...]) -> Any:
        # This runs for every layer and token, and nn.Module's attribute lookup is slow.
        module: Any = self.layer
        for step in path:
            module = module._modules[step]
        return module

    def _tensor(self, name: str) -> torch.Tensor:
        path = _path(name)
        return getattr(self._module(path[:-1]), path[-1])

    def _rounded(self, vector: torch.Tensor) -> torch.Tensor:
        return vector if vector.dtype == self.dtype else vector.to(self.dtype)

    def _norm(self, source: NormSource) -> Norm:
        if source.module is None:
            weight = next(self.layer.parameters()).new_ones(source.width, dtype=self.dtype)
        else:
            weight = self._rounded(self._module(_path(source.module))._parameters["weight"])
        return Norm(weight, source.eps or self.norm_eps)

    def _projection(self, source: ProjectionSource) -> Projection:
        parts = [self._module(_path(name))._parameters for name in source.parts]
        bias = self._rounded(stack([part["bias"] for part in parts])) if source.bias else None
        return Projection(stack([part["weight"] for part in parts]), bias)

    def _mixture(self, source: MixtureSource) -> ModuleWeights:
        layout, shared = source.layouts[0], source.spec.shared
        assert isinstance(layout.gate_up, FusedSource) and isinstance(layout.down, FusedSource)
        (gate_up, gate_up_bias), (down, down_bias) = (
            self._experts(x, shared) for x in (layout.gate_up, layout.down)
        )
        if shared:
            # As in `LLM`, a wide shared expert is cut into several, which follow the routed ones.
            names = [name for projection in layout.shared.values() for name in projection.parts]
            slots = (*gate_up[-shared:].chunk(2, 1), down[-shared:].transpose(0, 1))
            for name, slot in zip(names, slots, strict=True):
                place(self._tensor(f"{name}.weight"), slot)
        path = _path(next(iter(layout.router.parts)))
        router, parent = self._module(path), self._module(path[:-1])
        return ModuleWeights(
            Projection(router._parameters["weight"]),
            Projection(gate_up, gate_up_bias),
            Projection(down, down_bias),
            shared,
            # Llama4's router is called through its parent: see `call_router`.
            router_module=parent if "forward" in vars(parent) else router,
            interleaved=layout.gate_up.interleaved,
        )

    def _experts(self, source: FusedSource, shared: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The matrices [E + shared, N, K] of one projection, and their biases."""
        matrices = self._tensor(source.name)
        if shared:
            matrices = with_spare_rows(matrices, shared)
        bias = self._tensor(f"{source.name}_bias") if source.bias else None
        return matrices.mT if source.transposed else matrices, bias
