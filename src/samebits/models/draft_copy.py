"""A model's weights in 4 bits, from which it drafts for itself."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from samebits.formats import Fp8Weight, Int4Weight, PackedWeight, Weight, dequantize, join, stored_bytes
from samebits.models.spec import Projection, Weights
from samebits.ops.round_int4 import GROUP_SIZE, round_int4
from samebits.ops.unpack import unpack

# A code, and a share of its group's scale and zero point.
_BYTES_A_WEIGHT = 1 / 2 + 4 / GROUP_SIZE


def _is_wide(weight: Weight) -> bool:
    return isinstance(weight, torch.Tensor | PackedWeight | Fp8Weight)


def _rebuilt(value: Any, change: Callable[[Projection], Projection]) -> Any:
    """Weights with each wide projection changed, and all else shared. Routers are small, and stay."""
    if isinstance(value, Projection):
        return change(value) if _is_wide(value.weight) else value
    if type(value) is tuple:
        return tuple(_rebuilt(item, change) for item in value)
    if not dataclasses.is_dataclass(value):
        return value
    changed = {name: _rebuilt(item, change) for name, item in vars(value).items() if name != "router"}
    differs = any(item is not getattr(value, name) for name, item in changed.items())
    return dataclasses.replace(value, **changed) if differs else value  # type: ignore[type-var]


def _values(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight
    if isinstance(weight, PackedWeight):
        return unpack(weight)
    if len(weight.shape) == 2:
        return dequantize(weight).to(dtype)
    return torch.stack([_values(join(weight.parts().expert(i)), dtype) for i in range(weight.shape[0])])


class DraftCopy:
    """It is made when it is first asked for. Norms, biases and the embedding are the model's own tensors."""

    def __init__(self, model: Weights) -> None:
        self._model = model
        self._weights: Weights | None = None
        self._pairs: list[tuple[Projection, Int4Weight]] = []

    @property
    def nbytes(self) -> int:
        """The memory that it adds to the model's."""
        return round(sum(p.weight.shape.numel() for p in self._sources()) * _BYTES_A_WEIGHT)

    @property
    def saved_bytes(self) -> int:
        """How much less a pass through all its matrices reads than the model's does."""
        return sum(stored_bytes(p.weight) for p in self._sources()) - self.nbytes

    def weights(self) -> Weights:
        if self._weights is None:
            pairs = []

            def rounded(source: Projection) -> Projection:
                pairs.append((source, weight := self._round(source)))
                return Projection(weight, source.bias)

            self._weights, self._pairs = _rebuilt(self._model, rounded), pairs
            torch.cuda.empty_cache()
        return self._weights

    def refresh(self) -> None:
        """Follow the model's new values, in the memory that CUDA graphs already read."""
        for source, weight in self._pairs:
            for old, new in zip(weight.parts()[1:], self._round(source).parts()[1:], strict=True):
                if old is not None:
                    old.copy_(new)

    def release(self) -> None:
        self._weights, self._pairs = None, []

    def _round(self, source: Projection) -> Int4Weight:
        return round_int4(_values(source.weight, self._model.embedding.dtype))

    def _sources(self) -> list[Projection]:
        found: list[Projection] = []

        def note(projection: Projection) -> Projection:
            found.append(projection)
            return projection

        _rebuilt(self._model, note)
        return found
