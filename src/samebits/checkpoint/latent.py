"""Latent attention in its absorbed form, in which every head reads the cached latent as its key and value.

A head's key is `K @ latent` and its value `V @ latent`. So its query can be multiplied by K ahead of the
scores, and V can follow the softmax.
"""

import torch

from samebits.formats import Weight, dequantize
from samebits.models.spec import Latent


def split_heads(
    key_value: Weight, latent: Latent, turned: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head's matrices into the cache's width and out of it. The first passes on the `turned` columns."""
    heads = dequantize(key_value).to(dtype).view(-1, latent.key_dim + latent.value_dim, latent.rank)
    keys = heads.new_zeros(len(heads), latent.rank + turned, latent.key_dim + turned)
    keys[:, : latent.rank, : latent.key_dim] = heads[:, : latent.key_dim].mT
    keys[:, latent.rank :, latent.key_dim :].diagonal(0, 1, 2).fill_(1)
    return keys, heads[:, latent.key_dim :].clone(memory_format=torch.contiguous_format)
