"""Projections of one input as one matrix, of which their parameters are views."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")


def _are_adjacent(parts: Sequence[torch.Tensor]) -> bool:
    end = parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous():
            return False
        end += part.nbytes
    # An allocator may also put separate storages side by side.
    storage = parts[0].untyped_storage()
    return end <= storage.data_ptr() + storage.nbytes()


def _stack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    rows = [part.shape[0] for part in parts]
    if not _are_adjacent(parts):
        # Storage made in inference mode could not be updated outside it.
        with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
            for part, view in zip(parts, torch.cat(list(parts)).split(rows), strict=True):
                part.data = view
    first = parts[0]
    return first.as_strided((sum(rows), *first.shape[1:]), first.stride())


def stacked(module: nn.Module, names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and bias of the linear layers `names`, one below the other.

    Parameters that lie apart, as they do at first and after `model.to`, move into one storage. Nothing else
    holds that storage, so no weight exists twice and none can go stale.
    """
    # This runs for every layer and token, and nn.Module's attribute lookup is slow.
    children: Any = module._modules
    parameters = [children[name]._parameters for name in names]
    weight = _stack([own["weight"] for own in parameters])
    return weight, None if parameters[0]["bias"] is None else _stack([own["bias"] for own in parameters])
