"""EAGLE-3 and DFlash checkpoints, as the speculators library writes them and as their authors do."""

import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch

from samebits.checkpoint.assembly import Assembly
from samebits.checkpoint.drafter_config import DFLASH, DrafterConfig, read_drafter_config
from samebits.checkpoint.files import CONFIG, PICKLED_WEIGHTS, Files
from samebits.checkpoint.loader import Checkpoint
from samebits.checkpoint.names import NormSource, ProjectionSource, RecordSource
from samebits.checkpoint.packing import pack_layer
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.tensors import GivenTensors, StoredTensors, Tensors
from samebits.models.spec import Layer
from samebits.models.trained import DFlash, Eagle3, Trained
from samebits.operands import Norm

# Tensors that may be left over: those for training, and those that the model or the config stands in for.
_UNUSED = (
    "t2d",
    "d2t",
    "embed_tokens.weight",
    "verifier_lm_head.weight",
    "verifier_norm.weight",
    ".inv_freq",
)


class _AsDecoder:
    """A drafter's tensors, by the names that a decoder's have."""

    def __init__(self, stored: Tensors) -> None:
        self._stored = stored
        self._first = "midlayer." if "midlayer.hidden_norm.weight" in stored else "layers.0."

    def __contains__(self, name: str) -> bool:
        return self._name(name) in self._stored

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._stored.take(self._name(name), shape, dtype)

    def _name(self, name: str) -> str:
        return name.removeprefix("model.").replace("layers.0.", self._first)


class _PickledTensors(GivenTensors):
    """EAGLE's authors publish theirs by `torch.save`. Nothing but tensors is unpickled."""

    def __init__(self, files: Files, progress: bool) -> None:
        try:
            given = torch.load(files.pickled_weights(progress), "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise ValueError(
                f"{PICKLED_WEIGHTS} of {files.name} is truncated, or holds more than tensors"
            ) from error
        if not isinstance(given, dict) or not all(isinstance(x, torch.Tensor) for x in given.values()):
            raise ValueError(f"{PICKLED_WEIGHTS} of {files.name} is not a dict of tensors")
        super().__init__(given, {})

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}, which its config calls for")
        return super().take(name, shape, dtype)


def load_drafter(files: Files, model: Checkpoint, pack: bool) -> Trained:
    """Its config is checked against the model before any weights are downloaded."""
    config, progress = read_drafter_config(files.json(CONFIG), model.spec), sys.stderr.isatty()
    tensors: StoredTensors | GivenTensors
    try:
        shards = files.shards(progress)
    except FileNotFoundError:
        tensors = _PickledTensors(files, progress)
    else:
        tensors = StoredTensors(shards, lambda share: None)
    drafter = read_drafter(config, tensors, model, pack)
    if left := sorted(name for name in tensors.untaken if not name.endswith(_UNUSED)):
        raise ValueError(f"it has tensors that {config.kind} has no place for: {', '.join(left[:3])}")
    return drafter


def read_drafter(c: DrafterConfig, stored: Tensors, model: Checkpoint, pack: bool) -> Trained:
    spec, like, tensors = c.names.spec, model.weights.embedding, _AsDecoder(stored)
    assembly = Assembly(c.names, {}, Reader(tensors, like.device, like.dtype, None))
    sources = [c.names.layer(index) for index in range(len(spec.layers))]
    tapped = len(c.taps) * model.spec.hidden

    def norm(module: str, width: int = spec.hidden) -> Norm:
        return assembly.build(NormSource(module, width))

    def own(module: str) -> bool:
        return f"{module}.weight" in tensors or spec.hidden != model.spec.hidden

    if c.kind != DFLASH:
        sources[0] = _with_columns(sources[0], 2 * spec.hidden)
    layers: list[Layer] = [assembly.build(source) for source in sources]
    has_head, has_embedding = own("lm_head"), own("embed_tokens") and c.kind != DFLASH
    tokens = _head_tokens(tensors, c.head_size, spec.vocabulary, like.device)
    head = ProjectionSource({"lm_head": c.head_size}, spec.hidden)
    common: dict[str, Any] = {
        "spec": spec,
        "taps": c.taps,
        "fuse": assembly.build(ProjectionSource({"fc": spec.hidden}, tapped)),
        "keys_values": assembly.build(_keys_values(sources if c.kind == DFLASH else sources[-1:])),
        "layers": tuple(layers),
        "norm": norm("norm"),
        "embedding": assembly.embedding("embed_tokens") if has_embedding else None,
        "head": assembly.build(head) if has_head or tokens is not None else None,
        "tokens": tokens,
    }
    drafter: Any
    if c.kind == DFLASH:
        drafter = DFlash(**common, feature_norm=norm("hidden_norm"), **c.options)
    else:
        each = range(len(c.taps) * c.options["fc_norm"])
        drafter = Eagle3(
            **common,
            feature_norm=norm("layers.0.hidden_norm"),
            taps_norm=norm("input_norm", tapped) if c.options["norm_before_fc"] else None,
            tap_norms=tuple(norm(f"fc_norm.{index}", model.spec.hidden) for index in each),
            norm_before_residual=c.options["norm_before_residual"],
            norm_output=c.options["norm_output"],
        )
    for record in (*layers, drafter) if pack else ():
        pack_layer(record)
    return drafter


def _qkv(layer: RecordSource) -> Any:
    return dict(layer.leaves())["mixer", "qkv"]


def _with_columns(layer: RecordSource, columns: int) -> RecordSource:
    """The layer with an input of that width to its attention."""
    mixer: Any = layer.fields["mixer"]
    return layer.plus(mixer=mixer.plus(qkv=_qkv(layer)._replace(columns=columns)))


def _keys_values(layers: Sequence[RecordSource]) -> ProjectionSource:
    parts = {module: rows for layer in layers for module, rows in list(_qkv(layer).parts.items())[1:]}
    return _qkv(layers[0])._replace(parts=parts)


def _head_tokens(tensors: Tensors, size: int, vocabulary: int, device: torch.device) -> torch.Tensor | None:
    """`d2t` holds each row's token less the row's index."""
    if size == vocabulary:
        return None
    tokens = tensors.take("d2t", [size], torch.int64).to(device) + torch.arange(size, device=device)
    if not 0 <= int(tokens.min()) <= int(tokens.max()) < vocabulary or len(tokens.unique()) < size:
        raise ValueError(f"its d2t does not name {size} different tokens from 0 to {vocabulary - 1}")
    return tokens
