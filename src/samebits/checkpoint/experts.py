"""A routed layer's experts, copied one at a time into tensors that hold them all."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch

from samebits import formats
from samebits.checkpoint.names import ExpertsSource, FusedSource, MixtureSource
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.scales import fused_scale_name
from samebits.checkpoint.schemes import MXFP4, Scheme
from samebits.checkpoint.tensors import Tensors
from samebits.models.layers.mixture import MixtureSpec, MixtureWeights
from samebits.models.layers.mlp import MlpWeights
from samebits.models.spec import Projection


def stored_layout(source: MixtureSource, schemes: dict[str, Scheme], tensors: Tensors) -> ExpertsSource:
    """The layout whose first tensor is there. A quantised module may have no `weight`, but has a scale."""
    for layout in source.layouts:
        scheme = schemes.get(module := layout.modules[0])
        if layout.first_tensor in tensors or (scheme and f"{module}.{scheme.weight_scale}" in tensors):
            return layout
    return source.layouts[0]


def read_experts(
    reader: Reader, source: ExpertsSource, mixture: MixtureSpec, schemes: dict[str, Scheme]
) -> MixtureWeights:
    """Shared experts join the routed ones if they are stored alike, and otherwise run as a plain MLP."""
    stored_as = _routed_scheme(source, schemes, reader.tensors)
    alike = all(schemes.get(module) == stored_as for s in source.shared.values() for module in s.parts)
    # The scales of a wider expert might straddle the cuts that would make it several.
    shared = mixture.shared if alike and (stored_as is None or mixture.shared == 1) else 0
    # `experts` takes no static input scale. One for each token needs no calibration, and never clips.
    scheme = stored_as._replace(inputs="token") if stored_as and stored_as.inputs == "static" else stored_as

    def stack(field: str) -> Projection:
        routed = getattr(source, field)
        each: Iterable[Projection]
        if isinstance(routed, FusedSource):
            each = reader.unfused(routed, scheme)
        else:
            each = (reader.projection(expert, scheme) for expert in routed)
        if shared:
            each = chain(each, _cut(reader.projection(source.shared[field], scheme), field, shared))
        return _stacked(map(reader.quantized, each), mixture.experts + shared)

    router = reader.projection(source.router, None)
    choice_bias = reader.vector(source.choice_bias) if source.choice_bias else None
    gate_up, down, shared_mlp = stack("gate_up"), stack("down"), None
    if source.shared and not shared:
        apart = {f: reader.projection(s, schemes.get(next(iter(s.parts)))) for f, s in source.shared.items()}
        shared_mlp = MlpWeights(reader.quantized(apart["gate_up"]), reader.quantized(apart["down"]))
    return MixtureWeights(router, gate_up, down, shared, choice_bias, shared_mlp)


def _routed_scheme(source: ExpertsSource, schemes: dict[str, Scheme], tensors: Tensors) -> Scheme | None:
    scheme, fused = schemes.get(source.modules[0]), source.gate_up
    if scheme is None or scheme == MXFP4 or not isinstance(fused, FusedSource):
        return scheme
    # Most writers quantise only linear modules, and pass over fused experts without exempting them.
    passed_over = fused.name in tensors and fused_scale_name(fused, scheme) not in tensors
    if scheme.packing and not passed_over:
        raise ValueError(
            f"{scheme.number_format} experts that are fused, as in {fused.name}, are not implemented; each "
            "expert must have modules of its own"
        )
    return None if passed_over else scheme


def _cut(wide: Projection, field: str, count: int) -> Iterator[Projection]:
    """An expert that is `count` times as wide as the others is the sum of that many."""
    if count == 1:
        yield wide
        return
    assert isinstance(wide.weight, torch.Tensor)
    if field == "down":
        yield from map(Projection, wide.weight.chunk(count, 1))
    else:
        yield from (
            Projection(pair.flatten(0, 1)) for pair in wide.weight.unflatten(0, (2, count, -1)).unbind(1)
        )


def _stacked(experts: Iterator[Projection], count: int) -> Projection:
    first, biases = next(experts), list[Any]()

    def weights() -> Iterator[formats.Weight]:
        for expert in chain([first], experts):
            biases.append(expert.bias)
            yield expert.weight

    stack = formats.stack(weights(), count)
    return Projection(stack, None if first.bias is None else torch.stack(biases), first.x_scale)
