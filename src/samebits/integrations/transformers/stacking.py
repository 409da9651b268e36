"""Matrices that run as one, in one storage of which their parameters are views.

Parameters that lie apart, as they do at first and after `model.to`, move into such a storage. Nothing else
holds it, so no weight goes stale. In training nothing moves, and parts that lie apart are `Stacked` anew.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from samebits.checkpoint.lora import Adapted

# The storages that `with_spare_rows` made, and the id of the parameter that each was made for. The memory
# behind any other tensor may belong to someone else.
_OWNERS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


@contextmanager
def _writing(tensor: torch.Tensor) -> Iterator[None]:
    # Storage made in inference mode could not be updated outside it.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """One view of all the parts, or None if they do not lie one after the other in one storage."""
    first, rows = parts[0], 0
    end = first.data_ptr()
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous():
            return None
        end += part.nbytes
        rows += part.size(0)
    # An allocator may also put separate storages side by side.
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():
        return None
    return first.as_strided((rows, *first.shape[1:]), first.stride())


def stack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The parameters, one below the other."""
    if len(parts) == 1:
        return parts[0]
    if (whole := _joined(parts)) is None:
        with _writing(parts[0]):
            whole = torch.cat(list(parts))
            for part, view in zip(parts, whole.split([len(part) for part in parts]), strict=True):
                part.data = view
    return whole


class Stacked(NamedTuple):
    """The `Recipe` for a matrix of parameters, one below the other, each rounded with its adapters."""

    parts: tuple[Adapted, ...]
    dtype: torch.dtype

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors()]

    def _holding(self, tensors: Sequence[torch.Tensor]) -> list[Adapted]:
        each = iter(tensors)
        return [part.map(lambda _: next(each)) for part in self.parts]

    def build(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        parts = self._holding(tensors)
        if len(parts) == 1:
            return parts[0].rounded(self.dtype)
        ready = len(tensors) == len(parts) and all(tensor.dtype == self.dtype for tensor in tensors)
        if ready and (joined := _joined(tensors)) is not None:
            return joined
        rows = [len(part.base) for part in parts]
        whole = tensors[0].new_empty(sum(rows), tensors[0].shape[1], dtype=self.dtype)
        for part, slot in zip(parts, whole.split(rows), strict=True):
            slot.copy_(part.rounded(self.dtype) if part.adapters else part.base)
        return whole

    def gradients(
        self,
        tensors: Sequence[torch.Tensor],
        wanted: Sequence[bool],
        x: torch.Tensor,
        d_product: torch.Tensor,
    ) -> list[torch.Tensor | None]:
        """An adapter's go through its rank, so a frozen matrix costs no product of its own size."""
        parts, wants = self._holding(tensors), iter(wanted)
        rows = [len(part.base) for part in parts]
        if len(tensors) == len(parts) and all(wanted):
            return list((d_product.T @ x).split(rows))
        found = []
        for part, d_part in zip(parts, d_product.split(rows, 1), strict=True):
            found.append(d_part.T @ x if next(wants) else None)
            for adapter in part.adapters:
                a, b = adapter.factors(self.dtype)
                found.append((d_part @ b).T @ x if next(wants) else None)
                found.append((d_part.T @ (x @ a.T)).float() * adapter.scaling if next(wants) else None)
        return found


def with_spare_rows(parameter: torch.Tensor, spare: int) -> torch.Tensor:
    """The parameter, followed along its first dimension by `spare` rows for the caller to fill."""
    shape = (len(parameter) + spare, *parameter.shape[1:])
    with _writing(parameter):
        if _OWNERS.get(parameter.untyped_storage()) != id(parameter):
            rows = parameter.new_empty(shape)[: len(parameter)]
            parameter.data = rows.copy_(parameter)
            _OWNERS[rows.untyped_storage()] = id(parameter)
        return parameter.data.as_strided(shape, parameter.stride())


def place(parameter: torch.Tensor, slot: torch.Tensor) -> None:
    """Make `slot` hold the parameter's values, as the parameter's own memory if its layout allows that.

    A parameter stays contiguous, since it could not be saved otherwise. So a slot that is not contiguous is
    written on every call.
    """
    fits = slot.is_contiguous()
    if fits and parameter.data_ptr() == slot.data_ptr():
        return
    with _writing(slot):
        slot.copy_(parameter.reshape(slot.shape))
        if fits:
            parameter.data = slot.view(parameter.shape)
