"""`load` and `random_checkpoint`."""

import dataclasses
import os
import sys
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from transformers import PreTrainedTokenizerBase

from samebits.checkpoint import names
from samebits.checkpoint.assembly import QUANTIZE_MODES, Assembly, embedding_module
from samebits.checkpoint.families import read_spec
from samebits.checkpoint.files import CONFIG, MODELOPT_CONFIG, Files
from samebits.checkpoint.schemes import Scheme, read_schemes
from samebits.checkpoint.tensors import RandomTensors, StoredTensors
from samebits.checkpoint.text import read_stop_tokens, read_tokenizer
from samebits.models.spec import Spec, Weights
from samebits.operands import HALVES
from samebits.ops.checks import need_choice


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    spec: Spec
    weights: Weights
    stop_tokens: frozenset[int] = frozenset()
    tokenizer: PreTrainedTokenizerBase | None = None


def load(
    source: str | os.PathLike[str],
    device: torch.device,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    progress: bool = True,
) -> Checkpoint:
    """The model in a folder or at a Hub id. Its config is checked before any weights are downloaded.

    `dtype` defaults to the checkpoint's if that is 16-bit, else to bfloat16. `quantize` is "fp8" or
    "fp8-weights". Progress is shown only on a terminal.
    """
    _check_arguments(dtype, quantize)
    progress = progress and sys.stderr.isatty()
    files = Files(source)
    config = files.json(CONFIG)
    spec, schemes = _read_config(config, files.json(MODELOPT_CONFIG), quantize)
    tokenizer = read_tokenizer(files)
    stop_tokens = read_stop_tokens(files, tokenizer)
    shards = files.shards(progress)
    with Progress(
        console=Console(stderr=True, quiet=not progress), transient=True, disable=not progress
    ) as bar:
        task = bar.add_task("Loading weights", total=1)
        tensors = StoredTensors(shards, lambda share: bar.update(task, completed=share))
        dtype = dtype or _half(config, tensors.peek(f"{embedding_module(spec, tensors)}.weight").dtype)
        weights = Assembly(spec, schemes, tensors, device, dtype, quantize).weights()
    _check_leftovers(tensors)
    spec = dataclasses.replace(spec, tied=weights.head.weight is weights.embedding)
    return Checkpoint(spec, weights, stop_tokens, tokenizer)


def random_checkpoint(
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
) -> Checkpoint:
    """A model with the content of a config.json and seeded random weights, for timing."""
    _check_arguments(dtype, quantize)
    spec, schemes = _read_config(config, {}, quantize)
    assembly = Assembly(spec, schemes, RandomTensors(device), device, dtype or _half(config), quantize)
    return Checkpoint(spec, assembly.weights())


def _check_arguments(dtype: torch.dtype | None, quantize: str | None) -> None:
    need_choice("dtype", dtype, (None, *HALVES))
    need_choice("quantize", quantize, (None, *QUANTIZE_MODES))


def _read_config(
    config: dict[str, Any], modelopt_config: dict[str, Any], quantize: str | None
) -> tuple[Spec, dict[str, Scheme]]:
    spec = read_spec(config)
    schemes = read_schemes(spec, config, modelopt_config)
    if schemes and quantize:
        raise ValueError(f"quantize is {quantize!r}, but the checkpoint is already FP8; leave it unset")
    return spec, schemes


def _half(config: dict[str, Any], stored: torch.dtype | None = None) -> torch.dtype:
    own = config.get("dtype") or config.get("torch_dtype") or stored
    return torch.float16 if own in ("float16", torch.float16) else torch.bfloat16


def _check_leftovers(tensors: StoredTensors) -> None:
    left = sorted(name for name in tensors.untaken if not name.endswith(names.UNUSED))
    if left:
        more = f" and {len(left) - 3} more" if len(left) > 3 else ""
        raise ValueError(
            f"the checkpoint has tensors that its config has no place for: {', '.join(left[:3])}{more}"
        )
