"""A model's pages of keys and values."""

from typing import NamedTuple

import torch

from samebits.models.spec import Spec
from samebits.operands import BYTES, FP8

PAGE_SIZE = 32
KV_DTYPES = {"fp8": FP8, "int8": torch.int8}


class LayerCache(NamedTuple):
    """Keywords of `attention`. An 8-bit cache has a scale for each token and head, found as it is written."""

    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None


def _sides(spec: Spec) -> int:
    """A latent cache's values are the first columns of its keys."""
    return 1 if spec.latent else 2


def page_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """What one page takes over all layers."""
    head = spec.head_dim * dtype.itemsize + 4 * (dtype in BYTES)
    return len(spec.layers) * _sides(spec) * spec.kv_heads * PAGE_SIZE * head


def new_stores(spec: Spec, pages: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """The whole cache as [layers * sides, pages, heads, PAGE_SIZE, D], then any scales with a D of 1."""
    heads = (len(spec.layers) * _sides(spec), pages, spec.kv_heads, PAGE_SIZE)
    stores = [torch.empty(*heads, spec.head_dim, dtype=dtype, device=device)]
    if dtype in BYTES:
        stores.append(torch.empty(*heads, 1, dtype=torch.float32, device=device))
    return stores


def layer_cache(spec: Spec, stores: list[torch.Tensor], layer: int) -> LayerCache:
    data, *scaled = (store.unflatten(0, (-1, _sides(spec)))[layer].transpose(2, 3) for store in stores)
    cache = LayerCache(data[0], data[0, ..., : spec.latent.rank] if spec.latent else data[1])
    if not scaled:
        return cache
    scales = scaled[0][..., 0]
    return cache._replace(k_scale=scales[0], v_scale=None if spec.latent else scales[1])
