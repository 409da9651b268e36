"""Latent attention in its absorbed form, in which every head reads the cached latent as its key and value.

A head's key is `K @ latent` and its value `V @ latent`. So its query can be multiplied by K ahead of the
scores, and V can follow the softmax.
"""

import torch

from samebits.formats import Weight, dequantize
from samebits.models.layers.latent import AbsorbedHeads, LatentSpec


def split_heads(key_value: Weight, latent: LatentSpec, dtype: torch.dtype) -> AbsorbedHeads:
    """Each head's matrices into the cache's width and out of it. The first passes RoPE's columns through."""
    real = key_value if isinstance(key_value, torch.Tensor) else dequantize(key_value)
    heads = real.to(dtype).view(-1, latent.key_dim + latent.value_dim, latent.rank)
    keys = heads.new_zeros(len(heads), latent.rank + latent.rope_dim, latent.key_dim + latent.rope_dim)
    keys[:, : latent.rank, : latent.key_dim] = heads[:, : latent.key_dim].mT
    keys[:, latent.rank :, latent.key_dim :].diagonal(0, 1, 2).fill_(1)
    return AbsorbedHeads(keys, heads[:, latent.key_dim :].clone(memory_format=torch.contiguous_format))
