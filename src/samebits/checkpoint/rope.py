"""RoPE's frequencies, with the same bits on every host, and the context that they serve."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from samebits.checkpoint.options import need_option
from samebits.models.spec import RopeSpec
from samebits.settings import check_size

# "dynamic" and "longrope" change with the longest sequence of a batch, so they could not give the same bits.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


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


def _frequencies(c: Any, kind: str, head_dim: int) -> tuple[torch.Tensor, float]:
    with torch.device("cpu"), _RoundedPowers():
        if kind != "default":
            return ROPE_INIT_FUNCTIONS[kind](c, torch.device("cpu"))
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return 1 / c.rope_parameters["rope_theta"] ** exponents, 1.0


def _extension_starts(c: Any) -> dict[str, Any]:
    """By their names in the config, the lengths past which the model needs more than plain RoPE."""
    starts = {}
    # Dual chunk attention renumbers positions after a chunk, and scales scores past the original length.
    if chunked := getattr(c, "dual_chunk_attention_config", None):
        if not isinstance(chunked, dict):
            raise ValueError(f"the config's dual_chunk_attention_config is {chunked!r}; it must be an object")
        starts["dual_chunk_attention_config.chunk_size"] = chunked.get("chunk_size")
        if original := chunked.get("original_max_position_embeddings"):
            starts["dual_chunk_attention_config.original_max_position_embeddings"] = original
    # Mistral's models scale their queries past the original length.
    if c.rope_parameters.get("llama_4_scaling_beta"):
        original = c.rope_parameters.get("original_max_position_embeddings")
        starts["original_max_position_embeddings, with llama_4_scaling_beta,"] = original
    return starts


def read_context(c: Any) -> int:
    rope, context = c.rope_parameters, c.max_position_embeddings
    if rope["rope_type"] == "yarn":
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
        context = max(context, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    starts = [check_size(f"the config's {name}", start) for name, start in _extension_starts(c).items()]
    return min([context, *starts])


def read_rope(c: Any, head_dim: int) -> RopeSpec:
    """RoPE as it is set in transformers' config object `c`."""
    rope = c.rope_parameters
    need_option("rope_type", rope.get("rope_type"), ROPE_TYPES)
    need_option("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1))
    try:
        frequencies, factor = _frequencies(c, rope["rope_type"], head_dim)
        if not frequencies.isfinite().all():
            raise ValueError("a frequency is not finite")
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"the config's RoPE parameters, {rope}, are not valid: {error}") from error
    # YaRN's factor comes from the host's logarithm, whose last bits this rounding drops.
    return RopeSpec(tuple(frequencies.tolist()), float(np.float32(factor)))
