"""A model's pages of keys and values, and which of its layers share a page table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from samebits.models.reach import Reach
from samebits.models.spec import CacheSpec, Spec
from samebits.models.states import state_bytes
from samebits.operands import BYTES, FP8
from samebits.ops.launch import cdiv

PAGE_SIZE = 32
KV_DTYPES = {"fp8": FP8, "int8": torch.int8}
# The share by which the pages of a reach may be larger than its layers need, in return for fewer tables.
MOST_UNUSED = 0.1


class LayerGroup(NamedTuple):
    """Layers that share a page table. One page holds PAGE_SIZE positions of them all."""

    reach: Reach
    layers: tuple[int, ...]
    planes: int  # of a page, which is the same in all groups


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


def _caches(spec: Spec) -> dict[int, CacheSpec]:
    """Those of the layers that keep keys and values of their own, by index."""
    every = {index: mixer.cache for index, (mixer, _) in enumerate(spec.layers)}
    return {index: cache for index, cache in every.items() if cache.heads and cache.owner is None}


def _sides(cache: CacheSpec) -> int:
    """A latent cache's values are the first columns of its keys."""
    return 1 if cache.values_in_keys else 2


class _Plane(NamedTuple):
    """What a page has for each position, in one of its planes.

    A plane holds the keys, or the values, of one of the widest layers, or of several narrower ones.
    """

    columns: int
    heads: int  # the most that fit, which is how many scales it has

    @classmethod
    def of(cls, spec: Spec) -> "_Plane":
        caches = _caches(spec).values()
        widest, unit = max(c.heads * c.width for c in caches), math.lcm(*(c.width for c in caches))
        columns = widest + -widest % unit
        return cls(columns, columns // min(c.width for c in caches))

    def layers(self, cache: CacheSpec) -> int:
        return self.columns // (cache.heads * cache.width)


def layer_groups(spec: Spec) -> list[LayerGroup]:
    """Few groups whose pages have one size, so that any page can serve any group.

    Layers of one reach and shape are dealt into groups, the last of which may leave part of its pages unused.
    """
    kinds: dict[tuple[Reach, int, int], list[int]] = {}
    caches, plane = _caches(spec), _Plane.of(spec)
    for index, cache in caches.items():
        kinds.setdefault((_kept(cache, spec.context), cache.heads, cache.width), []).append(index)
    sharing = {kind: plane.layers(caches[layers[0]]) for kind, layers in kinds.items()}
    counts = [cdiv(len(layers), sharing[kind]) for kind, layers in kinds.items()]
    depth = next(n for n in range(min(counts), 0, -1) if all(-c % n <= MOST_UNUSED * c for c in counts))
    return [
        LayerGroup(
            kind[0], tuple(layers[first : first + depth * sharing[kind]]), depth * _sides(caches[layers[0]])
        )
        for kind, layers in kinds.items()
        for first in range(0, len(layers), depth * sharing[kind])
    ]


def _position_bytes(columns: int, heads: int, dtype: torch.dtype) -> int:
    return columns * dtype.itemsize + 4 * heads * (dtype in BYTES)


def token_bytes(cache: CacheSpec, dtype: torch.dtype) -> int:
    """What one layer reads of each position."""
    return _sides(cache) * _position_bytes(cache.heads * cache.width, cache.heads, dtype)


def page_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """What PAGE_SIZE positions take over all layers."""
    return PAGE_SIZE * sum(token_bytes(cache, dtype) for cache in _caches(spec).values())


def store_spec(spec: Spec, dtype: torch.dtype) -> StoreSpec:
    groups = layer_groups(spec)
    size = groups[0].planes * PAGE_SIZE * _position_bytes(*_Plane.of(spec), dtype)
    return StoreSpec(tuple(group.reach for group in groups), size, state_bytes=state_bytes(spec))


class KVCache:
    """A model's keys and values. All groups share tensors, in which their pages differ."""

    def __init__(self, spec: Spec, placement: Placement, dtype: torch.dtype, device: torch.device) -> None:
        groups, caches, plane = layer_groups(spec), _caches(spec), _Plane.of(spec)
        self.placement, self.token_bytes = placement, page_bytes(spec, dtype) // PAGE_SIZE
        # The data comes first, and then any scales.
        pages = (groups[0].planes, placement.pages)
        self.stores = [torch.empty(*pages, plane.columns * PAGE_SIZE, dtype=dtype, device=device)]
        if dtype in BYTES:
            self.stores.append(
                torch.empty(*pages, plane.heads, PAGE_SIZE, 1, dtype=torch.float32, device=device)
            )
        # For each group, the stores with the data as [planes, pages, heads, PAGE_SIZE, D].
        self.group_stores = [
            [self.stores[0].unflatten(2, (-1, PAGE_SIZE, caches[group.layers[0]].width)), *self.stores[1:]]
            for group in groups
        ]
        # Both are indexed by layer.
        self.group_of = {layer: index for index, group in enumerate(groups) for layer in group.layers}
        self.layers = {
            layer: _layer_cache(stores, caches[layer], *divmod(rank, plane.layers(caches[layer])))
            for group, stores in zip(groups, self.group_stores, strict=True)
            for rank, layer in enumerate(group.layers)
        }
        for index, (mixer, _) in enumerate(spec.layers):
            if (owner := mixer.cache.owner) is not None:
                self.group_of[index], self.layers[index] = self.group_of[owner], self.layers[owner]


def _layer_cache(stores: list[torch.Tensor], shape: CacheSpec, depth: int, place: int) -> LayerCache:
    """The layer at that `place` among those that share the planes at that `depth`."""
    data, *scaled = (
        store.unflatten(0, (-1, _sides(shape)))[depth]
        .narrow(2, place * shape.heads, shape.heads)
        .transpose(2, 3)
        for store in stores
    )
    cache = LayerCache(data[0], data[0, ..., : shape.value_width] if shape.values_in_keys else data[1])
    if not scaled:
        return cache
    scales = scaled[0][..., 0]
    return cache._replace(k_scale=scales[0], v_scale=None if shape.values_in_keys else scales[1])
