"""The tensors of a transformers model in memory, by the names that they have in a checkpoint.

A tensor is gathered from its shards and merged with its adapters only when it is read, so one at a time.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from samebits.checkpoint.lora import Adapted
from samebits.checkpoint.names import Names
from samebits.checkpoint.wrappers import is_sharded, unwrap


class LiveTensor(NamedTuple):
    parameter: Adapted
    # FSDP may round every parameter for the forward pass, so those of a sharded model are always rounded.
    sharded: bool = False

    def read(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        def whole(tensor: Any) -> torch.Tensor:
            if hasattr(tensor, "full_tensor"):
                tensor = tensor.to(tensor.device_mesh.device_type, dtype).full_tensor()
            return tensor.to(device)

        if not (self.sharded or self.parameter.adapters):
            return self.parameter.base.detach()
        # The engine's thread is in inference mode, in which a DTensor cannot be used.
        with torch.inference_mode(False), torch.no_grad():
            return self.parameter.map(whole).rounded(dtype).detach()


Given = Mapping[str, torch.Tensor | LiveTensor]


def as_stored(names: Names, given: Given) -> Given:
    """In memory, a multimodal model has other names for the tensors of its text model."""
    renamed = {names.nesting.as_stored(name): tensor for name, tensor in given.items()}
    if len(renamed) < len(given):
        raise ValueError("a tensor is given twice, by its name in memory and by its name in a checkpoint")
    return renamed


class ReadOnDemand(Mapping[str, torch.Tensor]):
    """The given tensors, for a model on this device and of this type."""

    def __init__(self, given: Given, device: torch.device, dtype: torch.dtype) -> None:
        self._given, self._device, self._dtype = given, device, dtype

    def __getitem__(self, name: str) -> torch.Tensor:
        value = self._given[name]
        return value.read(self._device, self._dtype) if isinstance(value, LiveTensor) else value

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


def pretrained_in(model: nn.Module) -> Any:
    """The transformers model that `model` is, or that it wraps, as DDP, PEFT and `torch.compile` do."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
        if "prompt_encoder" in module._modules:
            raise TypeError("the model has a prompt that PEFT learns, which is not implemented; LoRA is")
    raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model, or wrap one")


def live_tensors(model: nn.Module) -> dict[str, LiveTensor]:
    return tensors_of(pretrained_in(model))


def tensors_of(root: nn.Module) -> dict[str, LiveTensor]:
    """By their paths from `root`, less any wrappers. One that is tied to an earlier one is left out."""
    seen = set()

    def walk(prefix: str, wrapped: nn.Module) -> Iterator[tuple[str, LiveTensor]]:
        module, adapters, _ = unwrap(wrapped)
        for name, parameter in module.named_parameters(recurse=False):
            adapted = Adapted(parameter, adapters.get(name, ()))
            if (key := tuple(map(id, adapted.tensors()))) not in seen:
                seen.add(key)
                yield (
                    prefix + name,
                    LiveTensor(adapted, is_sharded(module) or hasattr(parameter, "full_tensor")),
                )
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, LiveTensor(Adapted(buffer))
        for name, child in module.named_children():
            yield from walk(f"{prefix}{name}.", child)

    return dict(walk("", root))
