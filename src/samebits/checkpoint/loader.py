"""`load` and `random_checkpoint`."""

import dataclasses
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from transformers import PreTrainedTokenizerBase

from samebits.checkpoint import mtp
from samebits.checkpoint.assembly import Assembly, embedding_module
from samebits.checkpoint.config import read_names
from samebits.checkpoint.files import CONFIG, MODELOPT_CONFIG, Files
from samebits.checkpoint.generation import read_sampling_defaults
from samebits.checkpoint.names import Names
from samebits.checkpoint.packing import pack_layer, pack_weights
from samebits.checkpoint.projections import QUANTIZE_MODES, Reader
from samebits.checkpoint.schemes import Scheme, read_schemes, stored_schemes
from samebits.checkpoint.tensors import GivenTensors, RandomTensors, StoredTensors
from samebits.checkpoint.text import read_stop_tokens, read_tokenizer
from samebits.models.spec import Spec, Weights
from samebits.models.trained import Mtp
from samebits.operands import HALVES
from samebits.ops.checks import need_choice

_DTYPE_NAMES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "half": torch.float16}


class Recipe(NamedTuple):
    """How named tensors became the weights."""

    names: Names
    schemes: dict[str, Scheme]
    quantize: str | None


@dataclasses.dataclass
class State:
    """What updates change about a checkpoint, besides its weights."""

    revision: str | None = None  # the Hub commit whose weights these still are
    unwritten: set[str] = dataclasses.field(default_factory=set)  # modules that a failed update left
    users: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)  # that run on it
    released: bool = False  # its weights have given up their memory

    @property
    def refusal(self) -> str | None:
        """Why the weights must not be used, if they are gone, or partly old and partly new."""
        if self.released:
            return "the weights have been released; call update_weights with all of them first"
        if not self.unwritten:
            return None
        return f"update_weights failed partway; give it the same tensors again, such as {min(self.unwritten)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    spec: Spec
    weights: Weights
    recipe: Recipe
    stop_tokens: frozenset[int] = frozenset()
    tokenizer: PreTrainedTokenizerBase | None = None
    sampling_defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: State = dataclasses.field(default_factory=State)
    # If its files have an MTP head, this reads it. It takes `pack`.
    load_mtp: Callable[[bool], Mtp] | None = None


def load(
    source: str | os.PathLike[str],
    device: torch.device,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    progress: bool = True,
    revision: str | None = None,
    pack: bool = True,
) -> Checkpoint:
    """The model in a folder or at a Hub id. Its config is checked before any weights are downloaded.

    `dtype` defaults to the checkpoint's if that is 16-bit, else to bfloat16. `quantize` is "fp8",
    "fp8-weights" or "int4-weights". Progress is shown only on a terminal. With `pack`, BF16 matrices are
    packed where that is faster.
    """
    dtype = _checked_dtype(dtype, quantize)
    progress = progress and sys.stderr.isatty()
    files = Files(source, revision)
    config = files.json(CONFIG)
    names, schemes = _read_config(config, files.json(MODELOPT_CONFIG), quantize)
    tokenizer = read_tokenizer(files)
    stop_tokens = read_stop_tokens(files, tokenizer)
    shards = files.shards(progress)
    with Progress(
        console=Console(stderr=True, quiet=not progress), transient=True, disable=not progress
    ) as bar:
        task = bar.add_task("Loading weights", total=1)
        tensors = StoredTensors(
            shards, lambda share: bar.update(task, completed=share), names.nesting.as_stored
        )
        schemes = stored_schemes(names, schemes, tensors)
        dtype = dtype or _half(config, tensors.peek(f"{embedding_module(names, tensors)}.weight").dtype)
        assembly = Assembly(names, schemes, Reader(tensors, device, dtype, quantize))
        weights = assembly.weights(pack_layer) if pack else assembly.weights()
    check_leftovers(names, tensors)
    if pack:
        pack_weights(weights)
    spec = dataclasses.replace(names.spec, tied=weights.head.weight is weights.embedding)
    recipe, defaults = Recipe(names, schemes, quantize), read_sampling_defaults(files)
    head = (
        partial(mtp.load_mtp, shards, names, schemes, device, dtype, quantize)
        if mtp.MARK in tensors
        else None
    )
    return Checkpoint(spec, weights, recipe, stop_tokens, tokenizer, defaults, State(files.commit), head)


def random_checkpoint(
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    pack: bool = True,
) -> Checkpoint:
    """A model with the content of a config.json and seeded random weights, for timing."""
    dtype = _checked_dtype(dtype, quantize)
    names, schemes = _read_config(config, {}, quantize)
    reader = Reader(RandomTensors(device), device, dtype or _half(config), quantize)
    spec, assembly = names.spec, Assembly(names, schemes, reader)
    weights = assembly.weights(pack_layer) if pack else assembly.weights()
    if spec.routed:
        # Random attention pulls a sequence's states together, until they all pick the same few experts. They
        # stay apart if the embedding is as large as what all the layers add to it.
        assert isinstance(weights.embedding, torch.Tensor)
        scale = spec.embedding_scale * spec.lookup_scale
        weights.embedding.mul_((len(spec.layers) * spec.hidden) ** 0.5 / scale)
    if pack:
        pack_weights(weights)
    return Checkpoint(spec, weights, Recipe(names, schemes, quantize))


def _checked_dtype(dtype: torch.dtype | str | None, quantize: str | None) -> torch.dtype | None:
    need_choice("dtype", dtype, (None, *HALVES, *_DTYPE_NAMES))
    need_choice("quantize", quantize, (None, *QUANTIZE_MODES))
    return _DTYPE_NAMES[dtype] if isinstance(dtype, str) else dtype


def _read_config(
    config: dict[str, Any], modelopt_config: dict[str, Any], quantize: str | None
) -> tuple[Names, dict[str, Scheme]]:
    names = read_names(config, bool(modelopt_config or quantize))
    schemes = read_schemes(names, config, modelopt_config)
    if schemes and quantize:
        stored_as = " and ".join(sorted({scheme.number_format for scheme in schemes.values()}))
        raise ValueError(
            f"quantize is {quantize!r}, but the checkpoint is already {stored_as}; leave it unset"
        )
    return names, schemes


def _half(config: dict[str, Any], stored: torch.dtype | None = None) -> torch.dtype:
    own = config.get("dtype") or config.get("torch_dtype") or stored
    return torch.float16 if own in ("float16", torch.float16) else torch.bfloat16


def check_leftovers(names: Names, tensors: StoredTensors | GivenTensors) -> None:
    left = sorted(name for name in tensors.untaken if not names.is_unused(name))
    if left:
        more = f" and {len(left) - 3} more" if len(left) > 3 else ""
        raise ValueError(
            f"the checkpoint has tensors that its config has no place for: {', '.join(left[:3])}{more}"
        )
