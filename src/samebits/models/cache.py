"""A model's pages of keys and values, and which of its layers share a page table."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from samebits.models.reach import Reach
from samebits.models.spec import CacheSpec, Spec
from samebits.models.states import state_bytes
from samebits.operands import BYTES, FP8

PAGE_SIZE = 32
KV_DTYPES = {"fp8": FP8, "int8": torch.int8}
# The share by which the pages of a reach may be larger than its layers need, in return for fewer tables.
MOST_UNUSED = 0.1


class LayerGroup(NamedTuple):
    """Layers that share a page table. One page holds PAGE_SIZE positions of them all."""

    reach: Reach
    layers: tuple[int, ...]


class StoreSpec(NamedTuple):
    """What a model or a drafter keeps of a sequence, as groups whose pages are interchangeable."""

    reaches: tuple[Reach, ...]  # one for each group
    page_bytes: int
    small: bool = False  # its pages cost next to nothing beside a model's
    lookahead: int = 0  # what it keeps at a position depends on this many later tokens
    state_bytes: int = 0  # of one sequence's recurrent state


class Placement(NamedTuple):
    """A store's number of pages, and which of a sequence's `table_count` page tables its groups use."""

    pages: int
    indices: Sequence[int] = (0,)
    table_count: int = 1
    slots: int = 0  # for recurrent states

    def tables(self, page_tables: torch.Tensor) -> Sequence[torch.Tensor]:
        """Each group's table [S, width], from all the tables side by side."""
        if self.table_count == 1:
            return (page_tables,)
        tables = page_tables.chunk(self.table_count, 1)
        return [tables[index] for index in self.indices]


class LayerCache(NamedTuple):
    """Keywords of `attention`. An 8-bit cache has a scale for each token and head, found as it is written."""

    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None


def _kept(cache: CacheSpec, context: int) -> Reach:
    """A window that no sequence can outgrow needs no group of its own."""
    reach = Reach(cache.window, cache.chunk)
    return reach if (reach.keys or context) < context else Reach()


def layer_groups(spec: Spec) -> list[LayerGroup]:
    """The fewest groups whose pages can have one size, so that any page can serve any group.

    A reach's last group may have fewer layers than the others, and leave part of its pages unused.
    """
    by_reach: dict[Reach, list[int]] = {}
    for index, cache in _caches(spec).items():
        by_reach.setdefault(_kept(cache, spec.context), []).append(index)
    counts = [len(layers) for layers in by_reach.values()]
    size = next(
        size
        for size in range(min(counts), 0, -1)
        if all(-count % size <= MOST_UNUSED * count for count in counts)
    )
    return [
        LayerGroup(reach, tuple(layers[first : first + size]))
        for reach, layers in by_reach.items()
        for first in range(0, len(layers), size)
    ]


def _caches(spec: Spec) -> dict[int, CacheSpec]:
    """Those of the layers that keep keys and values, by index."""
    return {index: mixer.cache for index, (mixer, _) in enumerate(spec.layers) if mixer.cache.heads}


def _shape(spec: Spec) -> CacheSpec:
    """All of a model's layers cache heads of one shape."""
    (shape,) = {cache._replace(window=None, chunk=None) for cache in _caches(spec).values()}
    return shape


def _sides(shape: CacheSpec) -> int:
    """A latent cache's values are the first columns of its keys."""
    return 1 if shape.values_in_keys else 2


def page_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """What PAGE_SIZE positions take over all layers."""
    shape = _shape(spec)
    head = shape.width * dtype.itemsize + 4 * (dtype in BYTES)
    return len(_caches(spec)) * _sides(shape) * shape.heads * PAGE_SIZE * head


def store_spec(spec: Spec, dtype: torch.dtype) -> StoreSpec:
    groups, layer_bytes = layer_groups(spec), page_bytes(spec, dtype) // len(_caches(spec))
    reaches = tuple(group.reach for group in groups)
    return StoreSpec(reaches, len(groups[0].layers) * layer_bytes, state_bytes=state_bytes(spec))


class KVCache:
    """A model's keys and values. The nth layers of all groups share tensors, in which their pages differ."""

    def __init__(self, spec: Spec, placement: Placement, dtype: torch.dtype, device: torch.device) -> None:
        groups, shape = layer_groups(spec), _shape(spec)
        self.placement, self.token_bytes = placement, page_bytes(spec, dtype) // PAGE_SIZE
        # The data is [a group's layers * sides, pages, heads, PAGE_SIZE, D]. Any scales follow, with D = 1.
        heads = (len(groups[0].layers) * _sides(shape), placement.pages, shape.heads, PAGE_SIZE)
        self.stores = [torch.empty(*heads, shape.width, dtype=dtype, device=device)]
        if dtype in BYTES:
            self.stores.append(torch.empty(*heads, 1, dtype=torch.float32, device=device))
        # Both are indexed by layer.
        self.group_of = {layer: index for index, group in enumerate(groups) for layer in group.layers}
        self.layers = {
            layer: self._layer(shape, rank) for group in groups for rank, layer in enumerate(group.layers)
        }

    def _layer(self, shape: CacheSpec, rank: int) -> LayerCache:
        data, *scaled = (
            store.unflatten(0, (-1, _sides(shape)))[rank].transpose(2, 3) for store in self.stores
        )
        cache = LayerCache(data[0], data[0, ..., : shape.value_width] if shape.values_in_keys else data[1])
        if not scaled:
            return cache
        scales = scaled[0][..., 0]
        return cache._replace(k_scale=scales[0], v_scale=None if shape.values_in_keys else scales[1])
