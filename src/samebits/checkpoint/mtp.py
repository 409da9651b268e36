"""The multi-token prediction (MTP) head that Qwen3.5's checkpoints hold beside the model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from samebits.checkpoint.assembly import Assembly
from samebits.checkpoint.multimodal import Nesting
from samebits.checkpoint.names import Names, ProjectionSource, RecordSource, Source
from samebits.checkpoint.packing import pack_layer
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.schemes import Scheme
from samebits.checkpoint.tensors import StoredTensors
from samebits.models.trained import Mtp

ROOT = "mtp."
# A checkpoint has a head if it has this tensor.
MARK = f"{ROOT}pre_fc_norm_hidden.weight"
_FUSE = "model.fc"


def _as_model(name: str) -> str:
    """The head's layer and last norm have the names of a model with one layer."""
    return f"model.{name.removeprefix(ROOT)}" if name.startswith(ROOT) else f"other.{name}"


def _stored_schemes(names: Names, used: set[Scheme], tensors: StoredTensors) -> dict[str, Scheme]:
    """Configs seldom say how the head is stored, so a module has whichever scheme's scale it has."""
    modules = [_FUSE, *(module for group in names.quantised_alike() for module in group)]
    return {
        m: scheme
        for m in modules
        for scheme in sorted(used, key=str)
        if f"{m}.{scheme.weight_scale}" in tensors
    }


def load_mtp(
    shards: Sequence[Path],
    model: Names,
    schemes: dict[str, Scheme],
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
    pack: bool,
) -> Mtp:
    """Its layer is like the model's attention layers."""
    hidden, kind = model.spec.hidden, next(layer for layer in model.spec.layers if not layer.mixer.state)
    names = Names(dataclasses.replace(model.spec, layers=(kind,)), model.layouts, Nesting())
    tensors = StoredTensors(shards, lambda share: None, _as_model)
    stored = _stored_schemes(names, set(schemes.values()), tensors)
    assembly, source = Assembly(names, stored, Reader(tensors, device, dtype, quantize)), names.layer(0)
    qkv = dict(source.leaves())["mixer", "qkv"]
    assert isinstance(qkv, ProjectionSource)
    parts: dict[str, Source] = {
        "fuse": ProjectionSource({_FUSE: hidden}, 2 * hidden),
        "embedding_norm": names.norm("model.pre_fc_norm_embedding"),
        "feature_norm": names.norm("model.pre_fc_norm_hidden"),
        "keys_values": qkv._replace(parts=dict(list(qkv.parts.items())[1:])),
        "norm": names.final_norm(),
    }
    layer = assembly.build(source)
    return Mtp(
        spec=names.spec,
        taps=(len(model.spec.layers),),
        layers=(pack_layer(layer) if pack else layer,),
        **assembly.build(RecordSource(dict, parts)),
        embedding=None,
        head=None,
        tokens=None,
        taps_norm=None,
        tap_norms=(),
        norm_before_residual=False,
        norm_output=True,
    )
