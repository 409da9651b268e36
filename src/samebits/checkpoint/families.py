"""From a config.json to a `Spec`. A family is the few fields in which it differs from the others."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from samebits.checkpoint.options import need_option
from samebits.models.spec import Spec
from samebits.ops.cache import MAX_HEAD_SIZE

ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
}
# "dynamic" and "longrope" change with the longest sequence of a batch, so they could not give the same bits.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Options that would change the arithmetic, with the values that leave it alone.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "attention_chunk_size": (None,),
    "per_layer_config": (None, {}),
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "sliding_window",
)


def _llama(c: Any) -> dict[str, Any]:
    return {
        "windows": (None,) * c.num_hidden_layers,
        "qkv_bias": c.attention_bias,
        "out_bias": c.attention_bias,
        "mlp_bias": c.mlp_bias,
    }


def _mistral(c: Any) -> dict[str, Any]:
    return {"windows": (c.sliding_window,) * c.num_hidden_layers}


def _qwen2(c: Any) -> dict[str, Any]:
    return {"windows": _windows_by_layer(c), "qkv_bias": True}


def _qwen3(c: Any) -> dict[str, Any]:
    return {
        "windows": _windows_by_layer(c),
        "qkv_bias": c.attention_bias,
        "out_bias": c.attention_bias,
        "head_norms": True,
    }


def _windows_by_layer(c: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": c.sliding_window}
    for kind in c.layer_types:
        need_option("layer_types", kind, windows)
    if "sliding_attention" in c.layer_types and c.sliding_window is None:
        raise ValueError("layer_types has 'sliding_attention', which needs use_sliding_window and a window")
    return tuple(windows[kind] for kind in c.layer_types)


class Family(NamedTuple):
    architecture: str
    fields: Callable[[Any], dict[str, Any]]
    lacks: tuple[str, ...] = ()  # options of other families, which must not be set


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, ("sliding_window", "layer_types")),
    "mistral": Family("MistralForCausalLM", _mistral, ("layer_types",)),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
}


def _family(config: dict[str, Any]) -> Family:
    """The config's family, once no option is found that it does not implement."""
    need_option("model_type", config.get("model_type"), FAMILIES)
    family = FAMILIES[config["model_type"]]
    need_option("architectures", config.get("architectures"), ([family.architecture], None))
    for option, allowed in (_NEUTRAL | dict.fromkeys(family.lacks, (None,))).items():
        need_option(option, config.get(option), allowed)
    for size in _SIZES:
        if isinstance(config.get(size), int) and config[size] < 1:
            raise ValueError(f"the config's {size} is {config[size]}; it must be at least 1")
    return family


def _with_defaults(config: dict[str, Any]) -> Any:
    """transformers' config object, which fills in defaults and renames old fields."""
    try:
        return AutoConfig.for_model(**copy.deepcopy(config))
    except (StrictDataclassError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the config is not valid: {' '.join(str(error).split())}") from error


def _rope_frequencies(c: Any, kind: str, head_dim: int) -> tuple[torch.Tensor, float]:
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](c, torch.device("cpu"))
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return 1 / c.rope_parameters["rope_theta"] ** exponents, 1.0


def _rope(c: Any, head_dim: int) -> dict[str, Any]:
    rope = c.rope_parameters
    kind, context = rope.get("rope_type"), c.max_position_embeddings
    need_option("rope_type", kind, ROPE_TYPES)
    need_option("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1))
    try:
        frequencies, factor = _rope_frequencies(c, kind, head_dim)
        if not frequencies.isfinite().all():
            raise ValueError("a frequency is not finite")
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"the config's RoPE parameters, {rope}, are not valid: {error}") from error
    if kind == "yarn":
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
        context = max(context, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    return {"context": context, "rope_frequencies": tuple(frequencies.tolist()), "rope_factor": float(factor)}


def read_spec(config: dict[str, Any]) -> Spec:
    family = _family(config)
    c = _with_defaults(config)
    need_option("hidden_act", c.hidden_act, ACTIVATIONS)
    head_dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    if head_dim not in range(16, MAX_HEAD_SIZE + 1, 16):
        raise ValueError(
            f"the config's head_dim is {head_dim}; it must be a multiple of 16, up to {MAX_HEAD_SIZE}"
        )
    if c.num_attention_heads % c.num_key_value_heads:
        raise ValueError(
            f"the config's num_key_value_heads is {c.num_key_value_heads}; it must divide "
            f"num_attention_heads, {c.num_attention_heads}"
        )
    return Spec(
        vocabulary=c.vocab_size,
        hidden=c.hidden_size,
        mlp=c.intermediate_size,
        heads=c.num_attention_heads,
        kv_heads=c.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=c.rms_norm_eps,
        activation=ACTIVATIONS[c.hidden_act],
        tied=c.tie_word_embeddings,
        **_rope(c, head_dim),
        **family.fields(c),
    )
