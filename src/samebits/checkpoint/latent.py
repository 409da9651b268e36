"""Latent attention in its absorbed form, in which every head reads the cached latent as its key and value.

A head's key is `K @ latent` and its value `V @ latent`. So its query can be multiplied by K ahead of the
scores, and V can follow the softmax. Both are then constant matrices beside another, and are folded into it.
"""

import torch

from samebits.models.spec import Latent, Projection
from samebits.operands import Fp8Weight, Weight
from samebits.reference.linear import dequantize


def _real(weight: Weight) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight
    assert isinstance(weight, Fp8Weight)
    real = torch.empty(weight.shape, device=weight.data.device)
    dequantize(real, 0, weight.data, weight.scale, weight.block)
    return real


def absorb(
    query: Projection, key_value: Projection, out: Projection, latent: Latent, dtype: torch.dtype
) -> tuple[Projection, Projection]:
    """The query and output projections, with a head as wide as the cache's key and value. Both are `dtype`.

    Products are taken in float64, so that the order in which the device adds them does not show.
    """
    keys, values = (
        _real(key_value.weight)
        .view(-1, latent.key_dim + latent.value_dim, latent.rank)
        .split_with_sizes([latent.key_dim, latent.value_dim], 1)
    )
    heads = len(keys)
    queries = _real(query.weight).unflatten(0, (heads, -1))
    outs = _real(out.weight).unflatten(1, (heads, -1))
    turned = queries[:, latent.key_dim :]
    new_queries = queries.new_empty(heads, latent.rank + turned.shape[1], queries.shape[2], dtype=dtype)
    new_outs = outs.new_empty(len(outs), heads, latent.rank, dtype=dtype)
    new_queries[:, latent.rank :] = turned
    for head in range(heads):
        new_queries[head, : latent.rank] = keys[head].T.double() @ queries[head, : latent.key_dim].double()
        new_outs[:, head] = outs[:, head].double() @ values[head].double()
    return Projection(new_queries.flatten(0, 1)), Projection(new_outs.flatten(1), out.bias)
