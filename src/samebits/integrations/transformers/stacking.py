"""Matrices that run as one, in one storage of which their parameters are views.

Parameters that lie apart, as they do at first and after `model.to`, move into such a storage. Nothing else
holds it, so no weight goes stale.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

# The storages that `with_spare_rows` made, and the id of the parameter that each was made for. The memory
# behind any other tensor may belong to someone else.
_OWNERS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


@contextmanager
def _writing(tensor: torch.Tensor) -> Iterator[None]:
    # Storage made in inference mode could not be updated outside it.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def _are_adjacent(parts: Sequence[torch.Tensor]) -> bool:
    end = parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous():
            return False
        end += part.nbytes
    # An allocator may also put separate storages side by side.
    storage = parts[0].untyped_storage()
    return end <= storage.data_ptr() + storage.nbytes()


def stack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The parameters, one below the other."""
    first = parts[0]
    if len(parts) == 1:
        return first
    rows = [part.shape[0] for part in parts]
    if not _are_adjacent(parts):
        with _writing(first):
            for part, view in zip(parts, torch.cat(list(parts)).split(rows), strict=True):
                part.data = view
    return first.as_strided((sum(rows), *first.shape[1:]), first.stride())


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
