"""A model's pages of keys and values."""

from typing import NamedTuple

import torch

from samebits.models.spec import CacheSpec, Spec
from samebits.operands import BYTES, FP8

PAGE_SIZE = 32
KV_DTYPES = {"fp8": FP8, "int8": torch.int8}


class LayerCache(NamedTuple):
    """Keywords of `attention`. An 8-bit cache has a scale for each token and head, found as it is written."""

    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None


def _shape(spec: Spec) -> CacheSpec:
    """All of a model's layers cache heads of one shape."""
    return spec.layers[0].mixer.cache


def _sides(spec: Spec) -> int:
    """A latent cache's values are the first columns of its keys."""
    return 1 if _shape(spec).values_in_keys else 2


def page_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """What one page takes over all layers."""
    head = _shape(spec).width * dtype.itemsize + 4 * (dtype in BYTES)
    return len(spec.layers) * _sides(spec) * _shape(spec).heads * PAGE_SIZE * head


def new_stores(spec: Spec, pages: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """The whole cache as [layers * sides, pages, heads, PAGE_SIZE, D], then any scales with a D of 1."""
    heads = (len(spec.layers) * _sides(spec), pages, _shape(spec).heads, PAGE_SIZE)
    stores = [torch.empty(*heads, _shape(spec).width, dtype=dtype, device=device)]
    if dtype in BYTES:
        stores.append(torch.empty(*heads, 1, dtype=torch.float32, device=device))
    return stores


def layer_cache(spec: Spec, stores: list[torch.Tensor], layer: int) -> LayerCache:
    data, *scaled = (store.unflatten(0, (-1, _sides(spec)))[layer].transpose(2, 3) for store in stores)
    shape = _shape(spec)
    cache = LayerCache(data[0], data[0, ..., : shape.value_width] if shape.values_in_keys else data[1])
    if not scaled:
        return cache
    scales = scaled[0][..., 0]
    return cache._replace(k_scale=scales[0], v_scale=None if shape.values_in_keys else scales[1])
