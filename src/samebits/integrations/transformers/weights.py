"""A decoder layer's parameters as the block's weights, found by the names that they have in a checkpoint.

They are read again on every pass, so every update is seen. Matrices are stacked exactly as `LLM` stacks them,
since a matrix's height decides the order in which `linear` sums on a GPU.
"""

import functools
from typing import Any

import torch
from torch import nn

from samebits.checkpoint.latent import split_heads
from samebits.checkpoint.live_tensors import tensors_of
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
def path_of(name: str) -> tuple[str, ...]:
    """The attributes that lead from a layer to `layers.N.<path>`."""
    return tuple(name.partition(".layers.")[2].split(".")[1:])


def as_held(layer: nn.Module, source: RecordSource) -> RecordSource:
    """A layer's source, with only the layout in which transformers holds its experts."""
    mlp = source.fields["mlp"]
    if not isinstance(mlp, MixtureSource):
        return source
    held = {tuple(name.split(".")) for name in tensors_of(layer)}
    layouts = [
        x for x in mlp.layouts if isinstance(x.gate_up, FusedSource) and path_of(x.first_tensor) in held
    ]
    if not layouts:
        raise TypeError(f"the experts of {type(layer).__name__} are in a layout that is not implemented")
    return source._replace(fields={**source.fields, "mlp": mlp._replace(layouts=layouts)})


class WiderWeightError(TypeError):
    """A matrix is a master weight, so it cannot run as it is."""


class LayerReader:
    """For inference on 16-bit matrices, which it moves to where they can run without a copy.

    Float32 norms and biases are rounded to `dtype`, as they are when `LLM` loads them.
    """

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
            vector = self._vector(source.name)
            return self._rounded(vector) if source.rounded else vector
        if isinstance(source, AbsorbedSource):
            return split_heads(self._matrix(source.key_value), source.spec, self.dtype)
        return self._mixture(source)

    def _module(self, path: tuple[str, ...]) -> Any:
        # This runs for every layer and token, and nn.Module's attribute lookup is slow.
        module: Any = self.layer
        for step in path:
            module = module._modules[step]
        return module

    def _tensor(self, name: str) -> torch.Tensor:
        path = path_of(name)
        return getattr(self._module(path[:-1]), path[-1])

    def _vector(self, name: str) -> torch.Tensor:
        return self._tensor(name)

    def _rounded(self, vector: torch.Tensor) -> torch.Tensor:
        return vector if vector.dtype == self.dtype else vector.to(self.dtype)

    def _norm(self, source: NormSource) -> Norm:
        if source.module is None:
            weight = next(self.layer.parameters()).new_ones(source.width, dtype=self.dtype)
        else:
            weight = self._rounded(self._module(path_of(source.module))._parameters[source.leaf])
        return source.as_norm(weight, self.norm_eps)

    def _projection(self, source: ProjectionSource) -> Projection:
        matrices, biases = [], []
        for name in source.parts:
            parameters = self._module(path_of(name))._parameters
            matrices.append(self._half(parameters["weight"]))
            if source.bias:
                biases.append(parameters["bias"])
        return Projection(stack(matrices), self._rounded(stack(biases)) if biases else None)

    def _half(self, matrix: torch.Tensor) -> torch.Tensor:
        if matrix.dtype is not self.dtype:
            raise WiderWeightError
        return matrix

    def _matrix(self, source: ProjectionSource) -> Any:
        return self._projection(source).weight

    def _mixture(self, source: MixtureSource) -> ModuleWeights:
        layout = source.layouts[0]
        assert isinstance(layout.gate_up, FusedSource)
        gate_up, down = self._experts(source)
        whole = self._whole_router(layout.router)
        module = self._router(layout.router)
        return ModuleWeights(
            whole or Projection(self._rounded(self._tensor(f"{next(iter(layout.router.parts))}.weight"))),
            gate_up,
            down,
            source.spec.shared,
            router_module=functools.partial(module, router=whole) if whole else module,
            interleaved=layout.gate_up.interleaved,
        )

    def _router(self, source: ProjectionSource) -> Any:
        path = path_of(next(iter(source.parts)))
        parent = self._module(path[:-1])
        # Llama4's router is called through its parent: see `call_router`.
        return parent if "forward" in vars(parent) else self._module(path)

    def _whole_router(self, source: ProjectionSource) -> Projection | None:
        """None if the router's module has all of it."""
        if len(source.parts) == 1:
            return None
        return Projection(stack([self._half(self._tensor(f"{module}.weight")) for module in source.parts]))

    def _experts(self, source: MixtureSource) -> list[Projection]:
        """Those of gate and up, and of down. Each has matrices [E + shared, N, K]."""
        layout, shared = source.layouts[0], source.spec.shared
        assert isinstance(layout.gate_up, FusedSource) and isinstance(layout.down, FusedSource)
        (gate_up, gate_up_bias), (down, down_bias) = (
            self._fused(x, shared) for x in (layout.gate_up, layout.down)
        )
        if shared:
            # As in `LLM`, a wide shared expert is cut into several, which follow the routed ones.
            names = [name for projection in layout.shared.values() for name in projection.parts]
            slots = (*gate_up[-shared:].chunk(2, 1), down[-shared:].transpose(0, 1))
            for name, slot in zip(names, slots, strict=True):
                place(self._half(self._tensor(f"{name}.weight")), slot)
        return [Projection(gate_up, gate_up_bias), Projection(down, down_bias)]

    def _fused(self, source: FusedSource, shared: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        matrices = self._half(self._tensor(source.name))
        if shared:
            matrices = with_spare_rows(matrices, shared)
        bias = self._rounded(self._tensor(f"{source.name}_bias")) if source.bias else None
        return matrices.mT if source.transposed else matrices, bias
