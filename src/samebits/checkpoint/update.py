"""New values for loaded weights, by their Hugging Face names, written where the old ones are."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from samebits.checkpoint.assembly import Assembly, embedding_module
from samebits.checkpoint.kept import KeptTensors, with_layout
from samebits.checkpoint.live_tensors import Given, LiveTensor, ReadOnDemand, as_stored, live_tensors
from samebits.checkpoint.loader import Checkpoint, check_leftovers
from samebits.checkpoint.lora import Adapted
from samebits.checkpoint.names import (
    AbsorbedSource,
    ExpertsSource,
    FusedSource,
    MixtureSource,
    Names,
    ProjectionSource,
    Source,
    VectorSource,
)
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.tensors import GivenTensors
from samebits.formats import PackedWeight
from samebits.formats.packing import repack
from samebits.formats.tiled import TiledWeight
from samebits.models.spec import Weights

Named = Given | Iterable[tuple[str, torch.Tensor]]
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to a module's name.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class _Part(NamedTuple):
    """Weights that are built together, from the tensors of some modules."""

    modules: list[str]
    old: Any
    build: Callable[[], Any]


def update(checkpoint: Checkpoint, named: Named) -> None:
    """Replace some or all of the weights. If any name, shape or dtype is wrong, none is changed."""
    weights, state = checkpoint.weights, checkpoint.state
    names, schemes, quantize = checkpoint.recipe
    given = as_stored(names, by_name(named))
    device, dtype = weights.embedding.device, weights.embedding.dtype
    layers = [
        (with_layout(source, loaded, given), loaded) for source, loaded in _layer_weights(names, weights)
    ]
    tensors = GivenTensors(ReadOnDemand(given, device, dtype), KeptTensors(layers, given))
    reader = Reader(tensors, device, dtype, quantize)
    touched = {name.rsplit(".", depth)[0] for name in given for depth in range(name.count(".") + 1)}
    every = _parts(Assembly(names, schemes, reader), weights, layers)
    parts = [part for part in every if touched.intersection(part.modules)]
    # Each part is built twice, to check it and then to keep it, so that only one is in memory at a time.
    for part in parts:
        if _form(part.build()) != _form(part.old):
            raise ValueError(f"the tensors of {part.modules[0]} are not quantised as those loaded were")
    check_leftovers(names, tensors)
    state.unwritten.update(part.modules[0] for part in parts)
    for part in parts:
        state.revision = None
        for old, new in zip(_leaves(part.old), _leaves(part.build()), strict=True):
            if isinstance(old, PackedWeight):
                repack(old, new)
            else:
                old.copy_(new)
    state.unwritten.difference_update(part.modules[0] for part in parts)


def by_name(named: Any) -> Given:
    """The tensors, or those of a model in memory, by the names that they have in a checkpoint."""
    if isinstance(named, torch.nn.Module):
        return live_tensors(named)
    wrong = "named_tensors must be a dict of tensors by name, or (name, tensor) pairs, or a model"
    given = {}
    if not isinstance(named, Iterable):
        raise TypeError(wrong)
    for pair in named.items() if isinstance(named, Mapping) else named:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(wrong)
        name, tensor = _WRAPPERS.sub("", pair[0]), pair[1]
        if hasattr(tensor, "full_tensor"):
            tensor = LiveTensor(Adapted(tensor), sharded=True)
        if not isinstance(tensor, torch.Tensor | LiveTensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if name in given:
            raise ValueError(f"tensor {name} is given twice")
        given[name] = tensor
    return given


def _layer_weights(names: Names, weights: Weights) -> Iterator[tuple[Source, Any]]:
    """Each source in the layers and their embeddings, with the weights that were built from it."""
    layers = ((names.layer(index), layer) for index, layer in enumerate(weights.layers))
    for record, built in (*layers, (names.per_layer(), weights.per_layer)):
        for path, source in record.leaves() if record else ():
            yield source, reduce(getattr, path, built)


def _parts(assembly: Assembly, weights: Weights, layers: list[tuple[Source, Any]]) -> Iterator[_Part]:
    names = assembly.names
    if weights.head.weight is weights.embedding:
        modules = [names.embedding_module, names.head_module]
        yield _Part(modules, weights.embedding, partial(_tied, assembly))
    else:
        module, quantised = (
            names.embedding_module,
            not isinstance(weights.head.weight, torch.Tensor | PackedWeight),
        )
        scheme = assembly.schemes[names.head_module] if quantised else None
        yield _Part([module], weights.embedding, partial(assembly.embedding, module))
        yield _Part(
            [names.head_module], weights.head, partial(assembly.reader.projection, names.head(), scheme)
        )
    yield _Part(_modules(names.final_norm()), weights.norm, assembly.final_norm)
    for source, loaded in layers:
        yield _Part(_modules(source), loaded, partial(assembly.build, source))


def _tied(assembly: Assembly) -> torch.Tensor:
    module = embedding_module(assembly.names, assembly.reader.tensors)
    embedding = assembly.embedding(module)
    head = assembly.head(embedding, module)
    if head.weight is not embedding:
        raise ValueError(f"{assembly.names.head_module} differs from {module}, to which this model ties it")
    return embedding


def _mixture_modules(layout: ExpertsSource) -> list[str]:
    """They are listed one by one, since some families have them directly within the layer."""
    fused = [
        stack.name.rpartition(".")[0]
        for stack in (layout.gate_up, layout.down)
        if isinstance(stack, FusedSource)
    ]
    others = [module for source in (layout.router, *layout.shared.values()) for module in source.parts]
    return (fused or [layout.modules[0].rpartition(".0.")[0]]) + others


def _modules(source: Source) -> list[str]:
    if isinstance(source, MixtureSource):
        return [module for layout in source.layouts for module in _mixture_modules(layout)]
    if isinstance(source, AbsorbedSource):
        return _modules(source.key_value)
    if isinstance(source, ProjectionSource):
        return list(source.parts)
    if isinstance(source, VectorSource):
        return [source.name]
    if source.module is None:
        return []
    # Only a module with a `weight` is the norm's alone.
    return [source.module if source.leaf == "weight" else f"{source.module}.{source.leaf}"]


def _leaves(value: Any) -> Iterator[Any]:
    """A packed weight is one leaf, which pairs with the plain tensor that has its new values."""
    if isinstance(value, torch.Tensor | PackedWeight):
        yield value
    elif isinstance(value, TiledWeight):
        yield from _leaves(value.parts())
    elif dataclasses.is_dataclass(value):
        yield from _leaves(vars(value))
    elif isinstance(value, dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)


def _form(value: Any) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in _leaves(value)]
