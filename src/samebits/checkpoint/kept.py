"""Loaded weights as the named tensors that they were built from, so that an update may leave any out."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from samebits.checkpoint.names import ExpertsSource, FusedSource, MixtureSource, ProjectionSource, Source
from samebits.formats import PackedWeight
from samebits.models.layers.mixture import MixtureWeights
from samebits.models.spec import Projection
from samebits.ops.unpack import unpack


class _Piece(NamedTuple):
    name: str
    whole: Any  # the loaded weight that holds it
    cut: Callable[[torch.Tensor], torch.Tensor]


class KeptTensors(Mapping[str, torch.Tensor]):
    """Those that are not `given`, and were not quantised. A packed one is unpacked when it is asked for."""

    def __init__(self, loaded: Iterable[tuple[Source, Any]], given: Collection[str]) -> None:
        self._pieces = {
            piece.name: piece
            for source, weights in loaded
            for piece in _pieces(source, weights)
            if piece.name not in given and isinstance(piece.whole, torch.Tensor | PackedWeight)
        }
        # The pieces of one weight are asked for in a row.
        self._unpacked = lru_cache(1)(unpack)

    def __getitem__(self, name: str) -> torch.Tensor:
        _, whole, cut = self._pieces[name]
        return cut(self._unpacked(whole) if isinstance(whole, PackedWeight) else whole)

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)


def with_layout(source: Source, loaded: Any, given: Collection[str]) -> Source:
    """A mixture's source with only the layout whose names the given tensors use. Any other is unchanged."""
    if not isinstance(source, MixtureSource):
        return source
    # Modules are compared, since a quantised one's tensors have names of their own.
    modules = {name.rpartition(".")[0] for name in given}
    named = ([piece.name for piece in _mixture(layout, loaded)] for layout in source.layouts)
    hits = [len(modules.intersection(name.rpartition(".")[0] for name in names)) for names in named]
    stored = (layout for layout in source.layouts if layout.first_tensor in given)
    return source._replace(layouts=[next(stored, source.layouts[hits.index(max(hits))])])


def _pieces(source: Source, loaded: Any) -> Iterator[_Piece]:
    if isinstance(source, ProjectionSource):
        yield from _projection(source, loaded)
    elif isinstance(source, MixtureSource):
        yield from _mixture(source.layouts[0], loaded)


def _projection(source: ProjectionSource, loaded: Projection, expert: int | None = None) -> Iterator[_Piece]:
    first = 0
    for module, count in source.parts.items():
        rows = slice(first, first := first + count)
        for leaf in ("weight", "bias"):
            yield _Piece(
                f"{module}.{leaf}",
                getattr(loaded, leaf),
                itemgetter(rows if expert is None else (expert, rows)),
            )


def _mixture(source: ExpertsSource, loaded: MixtureWeights) -> Iterator[_Piece]:
    yield from _projection(source.router, loaded.router)
    if source.choice_bias:
        yield _Piece(source.choice_bias.name, loaded.choice_bias, torch.clone)
    for field in ("gate_up", "down"):
        routed, stack = getattr(source, field), getattr(loaded, field)
        if isinstance(routed, FusedSource):
            yield _Piece(routed.name, stack.weight, partial(_fused, routed))
            yield _Piece(f"{routed.name}_bias", stack.bias, partial(_fused, routed))
        else:
            for index, expert in enumerate(routed):
                yield from _projection(expert, stack, index)
        if loaded.shared_mlp:
            yield from _projection(source.shared[field], getattr(loaded.shared_mlp, field))
        elif loaded.shared:
            for index, module in enumerate(source.shared[field].parts):
                yield _Piece(f"{module}.weight", stack.weight, partial(_shared, field, index, loaded.shared))


def _fused(source: FusedSource, stack: torch.Tensor) -> torch.Tensor:
    """The weights or biases of the routed experts, in the order in which a checkpoint has them."""
    stack = stack[: source.experts]
    if source.interleaved:
        stack = stack.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return stack.mT if source.transposed and stack.dim() == 3 else stack


def _shared(field: str, part: int, count: int, stack: torch.Tensor) -> torch.Tensor:
    """The gate, up or down matrix of the one wide expert that was cut into the stack's last `count`."""
    if field == "down":
        return torch.cat(stack[-count:].unbind(), 1)
    return stack[-count:].chunk(2, 1)[part].flatten(0, 1)
