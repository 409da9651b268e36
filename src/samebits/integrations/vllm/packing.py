"""Packing the BF16 matrices of a fused model by the engine's rule, each in place of its parameter."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from samebits.checkpoint.packing import pack_field
from samebits.formats import PackedWeight
from samebits.integrations.vllm.context import linears_of, mlp_of
from samebits.integrations.vllm.layers import EXPERT_WEIGHTS, has_our_experts, is_our_linear, is_plain
from samebits.integrations.vllm.operands import as_projection, encoded
from samebits.integrations.vllm.packed_parameter import PackedParameter, with_spare_table
from samebits.models.spec import Projection


def _matrices(model: Any, layers: list[Any]) -> Iterator[tuple[Any, str]]:
    """Each module and name of a plain parameter that only our ops read."""
    for layer in layers:
        for module in linears_of(layer).values():
            if is_our_linear(module) and not encoded(module):
                yield module, "weight"
        experts = getattr(getattr(mlp_of(layer), "experts", None), "routed_experts", None)
        if experts is not None and has_our_experts(experts):
            yield from ((experts, name) for name in EXPERT_WEIGHTS)
    head: Any = getattr(model, "lm_head", None)
    processor = getattr(model, "logits_processor", None)
    # The rows that pad a vocabulary are sliced off, which only a plain tensor allows.
    if processor is not None and is_plain(head) and len(head.weight) <= processor.org_vocab_size:
        yield head, "weight"


def _pack(module: Any, name: str) -> None:
    projection = as_projection(module, name=name)
    if not pack_field(projection, "weight", name == EXPERT_WEIGHTS[0]):
        return
    assert isinstance(projection.weight, PackedWeight)
    packed, plain = with_spare_table(projection.weight), getattr(module, name)
    # This frees the memory even if something else still holds the parameter.
    plain.data = plain.data.new_empty(0)
    setattr(module, name, PackedParameter(packed))
    module.samebits_encoded = encoded(module) | {name: Projection(packed)}


def pack_model(model: Any, layers: list[Any]) -> None:
    """`layers` are the fused ones. A head that is tied stays plain, since vLLM's embedding reads it."""
    holders = Counter(p.data_ptr() for _, p in model.named_parameters(remove_duplicate=False))
    own = [(m, name) for m, name in _matrices(model, layers) if holders[getattr(m, name).data_ptr()] == 1]
    for module, name in own:
        _pack(module, name)
    torch.cuda.empty_cache()
