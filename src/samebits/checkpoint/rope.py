"""RoPE's frequencies, with the same bits on every host, and the context that they serve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from samebits.checkpoint.options import need_option
from samebits.models.spec import RopeSpec
from samebits.settings import check_size

# "dynamic" changes with the longest sequence of a batch, so it could not give the same bits.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ORIGINAL = "original_max_position_embeddings"


class RopeFeatures(NamedTuple):
    """What a family's RoPE parameters may hold beyond the usual."""

    by_layer_type: bool = False  # a set of parameters for each entry of layer_types
    partial: bool = False  # partial_rotary_factor
    longrope: bool = False
    proportional: bool = False  # the type that gives the pairs past partial_rotary_factor a frequency of 0
    scaled_queries: bool = False  # llama_4_scaling_beta, which the family's attention applies


class _RoundedPowers(TorchFunctionMode):
    """Inside, a float32 power is taken in float64 and rounded once.

    The last bit of torch's own depends on the processor and the build. The rest of transformers' formulas is
    arithmetic whose rounding IEEE 754 fixes.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.pow, torch.Tensor.pow, torch.Tensor.__pow__, torch.Tensor.__rpow__):
            return func(*(torch.as_tensor(arg, dtype=torch.float32).double() for arg in args)).float()
        return func(*args, **kwargs or {})


def need_rope_by_layer_type(parameters: Any) -> None:
    """Some versions of transformers would ignore a parameter outside any layer type, and run plain RoPE."""
    for name, value in parameters.items() if isinstance(parameters, dict) else ():
        if not isinstance(value, dict | None):
            raise ValueError(
                f"the config's rope_parameters has {name} outside any layer type; each parameter must be "
                "under full_attention or sliding_attention"
            )


def _parameter_sets(c: Any, features: RopeFeatures) -> list[dict[str, Any]]:
    if not features.by_layer_type:
        return [c.rope_parameters]
    return [rope for layer_type, rope in c.rope_parameters.items() if layer_type in c.layer_types]


def check_rope(c: Any, features: RopeFeatures) -> None:
    types = (*ROPE_TYPES, *["longrope"] * features.longrope, *["proportional"] * features.proportional)
    for rope in _parameter_sets(c, features):
        need_option("rope_type", rope.get("rope_type"), types)
        if not features.partial and rope["rope_type"] != "proportional":
            need_option("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1))


def _frequencies(
    c: Any, rope: dict[str, Any], head_dim: int, layer_type: str | None
) -> tuple[torch.Tensor, float]:
    share = rope.get("partial_rotary_factor")
    columns = head_dim if share is None else int(head_dim * share)
    if columns != head_dim and columns not in range(2, head_dim, 2):
        raise ValueError(f"partial_rotary_factor must leave an even number of a head's {head_dim} columns")
    with torch.device("cpu"), _RoundedPowers():
        if rope["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[rope["rope_type"]](c, torch.device("cpu"), layer_type=layer_type)
        exponents = torch.arange(0, columns, 2, dtype=torch.float32) / columns
        return 1 / rope["rope_theta"] ** exponents, 1.0


def _switches_factors(rope: dict[str, Any]) -> bool:
    """LongRoPE rotates all of a sequence by other factors once it is longer than the original length.

    A token's results would then depend on later ones, so only the short factors are ever used.
    """
    return rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]


def _extension_starts(c: Any, features: RopeFeatures) -> dict[str, Any]:
    """By their names in the config, the lengths past which the model needs more than plain RoPE."""
    starts = {}
    # Dual chunk attention renumbers positions after a chunk, and scales scores past the original length.
    if chunked := getattr(c, "dual_chunk_attention_config", None):
        if not isinstance(chunked, dict):
            raise ValueError(f"the config's dual_chunk_attention_config is {chunked!r}; it must be an object")
        starts["dual_chunk_attention_config.chunk_size"] = chunked.get("chunk_size")
        if original := chunked.get("original_max_position_embeddings"):
            starts["dual_chunk_attention_config.original_max_position_embeddings"] = original
    for rope in _parameter_sets(c, features):
        # Mistral's models scale their queries past the original length.
        if rope.get("llama_4_scaling_beta") and not features.scaled_queries:
            starts[f"{_ORIGINAL}, with llama_4_scaling_beta,"] = rope.get(_ORIGINAL)
        if _switches_factors(rope):
            starts[f"{_ORIGINAL}, with longrope,"] = rope[_ORIGINAL]
    return starts


def read_context(c: Any, features: RopeFeatures) -> int:
    # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
    yarns = (rope for rope in _parameter_sets(c, features) if rope["rope_type"] == "yarn")
    context = max([c.max_position_embeddings, *(int(y[_ORIGINAL] * (y["factor"] or 1)) for y in yarns)])
    starts = _extension_starts(c, features).items()
    return min([context, *(check_size(f"the config's {name}", start) for name, start in starts)])


def read_rope(c: Any, head_dim: int, layer_type: str | None = None) -> RopeSpec:
    """RoPE as it is set in transformers' config object `c`, which has passed `check_rope`."""
    rope = c.rope_parameters if layer_type is None else c.rope_parameters[layer_type]
    try:
        frequencies, factor = _frequencies(c, rope, head_dim, layer_type)
        if not frequencies.isfinite().all():
            raise ValueError("a frequency is not finite")
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"the config's RoPE parameters, {rope}, are not valid: {error}") from error
    limit = rope[_ORIGINAL] if _switches_factors(rope) else None
    # The factor may come from the host's logarithm, whose last bits this rounding drops.
    return RopeSpec(tuple(frequencies.tolist()), float(np.float32(factor)), limit=limit)
