"""`from_model`: a checkpoint from a transformers model in memory."""

import dataclasses
from typing import Any

import torch
from torch import nn

from samebits.checkpoint.assembly import Assembly
from samebits.checkpoint.config import read_names
from samebits.checkpoint.files import Files
from samebits.checkpoint.generation import read_sampling_defaults
from samebits.checkpoint.live_tensors import ReadOnDemand, as_stored, live_tensors, pretrained_in
from samebits.checkpoint.loader import Checkpoint, Recipe, _checked_dtype, _half, check_leftovers
from samebits.checkpoint.packing import pack_layer, pack_weights
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.tensors import GivenTensors
from samebits.checkpoint.text import read_tokenizer


def from_model(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    *,
    pack: bool = True,
    tokenizer: Any = None,
) -> Checkpoint:
    """A copy of a causal LM, which may be wrapped, sharded by FSDP2, in float32 or with LoRA adapters.

    If it is sharded, every rank must make this call. `dtype` defaults to the model's if that is 16-bit, else
    to bfloat16. Without a `tokenizer`, the folder or Hub id that the model came from gives it, if any.
    """
    dtype, inner = _checked_dtype(dtype, quantize), pretrained_in(model)
    if inner.get_output_embeddings() is None:
        raise TypeError(f"model is a {type(inner).__name__}, which has no lm_head; it must be a causal LM")
    names = read_names(inner.config.to_dict() | {"architectures": None}, bool(quantize))
    given = as_stored(names, live_tensors(model))
    # Parameters that are equal now but not shared may drift apart in training.
    tied = f"{names.head_module}.weight" not in given
    names = dataclasses.replace(names, spec=dataclasses.replace(names.spec, tied=tied))
    dtype = dtype or _half({}, inner.get_input_embeddings().weight.dtype)
    defaults = {}
    if tokenizer is None and inner.name_or_path:
        files = Files(inner.name_or_path, getattr(inner.config, "_commit_hash", None))
        tokenizer, defaults = read_tokenizer(files), read_sampling_defaults(files)

    tensors = GivenTensors(ReadOnDemand(given, device, dtype), {})
    assembly = Assembly(names, {}, Reader(tensors, device, dtype, quantize))
    weights = assembly.weights(pack_layer) if pack else assembly.weights()
    check_leftovers(names, tensors)
    if pack:
        pack_weights(weights)
    stops = _stop_tokens(tokenizer, inner.config.get_text_config(), inner.generation_config)
    return Checkpoint(names.spec, weights, Recipe(names, {}, quantize), stops, tokenizer, defaults)


def _stop_tokens(*holders: Any) -> frozenset[int]:
    each = [getattr(holder, "eos_token_id", None) for holder in holders]
    tokens = [token for given in each for token in (given if isinstance(given, list) else [given])]
    return frozenset(token for token in tokens if token is not None)
