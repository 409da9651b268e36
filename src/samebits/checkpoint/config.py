"""From a config.json to a `Spec` and the names of its tensors: what all families have in common."""

import copy
from collections.abc import Callable
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from samebits.checkpoint.families import FAMILIES, Family
from samebits.checkpoint.multimodal import MULTIMODAL, text_model
from samebits.checkpoint.names import Names
from samebits.checkpoint.options import need_option
from samebits.checkpoint.rope import check_rope, need_rope_by_layer_type, read_context, read_rope
from samebits.models.layers.attention import AttentionSpec
from samebits.models.layers.delta import DeltaSpec
from samebits.models.layers.latent import LatentSpec
from samebits.models.layers.mixture import MixtureSpec
from samebits.models.layers.mlp import MlpSpec
from samebits.models.spec import Spec
from samebits.operands import DELTA_HEAD_SIZES, DELTA_TAPS
from samebits.ops.attention.cache import MAX_HEAD_SIZE, WIDE_HEAD, WIDE_LATENT
from samebits.ops.experts.routing import MAX_K, MAX_WIDTH

ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
}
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
    "attention_chunk_size",
    "intermediate_size_mlp",
    "shared_intermediate_size",
    "moe_intermediate_size",
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "n_shared_experts",
    "num_experts_per_tok",
    "n_group",
    "topk_group",
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "no_rope_layer_interval",
    "floor_scale",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_rope_head_dim",
    "v_head_dim",
    "qk_nope_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "full_attention_interval",
)
_HEAD_SIZES = range(16, MAX_HEAD_SIZE + 1, 16)


def _family(config: dict[str, Any]) -> Family:
    """The config's family, once no option is found that it does not implement."""
    need_option("model_type", config.get("model_type"), [*FAMILIES, *MULTIMODAL])
    family = FAMILIES[config["model_type"]]
    need_option("architectures", config.get("architectures"), ([family.architecture], None))
    for option, allowed in (_NEUTRAL | dict(family.fixed)).items():
        if option not in family.frees:
            need_option(option, config.get(option), allowed)
    for size in _SIZES:
        if size not in family.frees and isinstance(config.get(size), int) and config[size] < 1:
            raise ValueError(f"the config's {size} is {config[size]}; it must be at least 1")
    if isinstance(by_layer := config.get("per_layer_config"), dict):
        for option in (option for own in by_layer.values() if isinstance(own, dict) for option in own):
            need_option("per_layer_config", option, ("head_dim", "num_key_value_heads"))
    if family.rope.by_layer_type:
        need_rope_by_layer_type(config.get("rope_parameters"))
    return family


def _with_defaults(config: dict[str, Any]) -> Any:
    """transformers' config object, which fills in defaults and renames old fields."""
    try:
        return AutoConfig.for_model(**copy.deepcopy(config))
    except (StrictDataclassError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the config is not valid: {' '.join(str(error).split())}") from error


def _check_latent(spec: LatentSpec) -> None:
    width, rank = spec.cache.width, spec.rank
    if (width, rank) != WIDE_LATENT and not (width in _HEAD_SIZES and rank in _HEAD_SIZES):
        raise ValueError(
            f"the config's kv_lora_rank and qk_rope_head_dim are {rank} and {spec.rope_dim}; they must be "
            f"512 and 64, or multiples of 16 that add up to at most {MAX_HEAD_SIZE}"
        )


def _check_attention(spec: AttentionSpec) -> None:
    if spec.head_dim not in (*_HEAD_SIZES, WIDE_HEAD):
        raise ValueError(
            f"the config's head_dim is {spec.head_dim}; it must be a multiple of 16, up to {MAX_HEAD_SIZE}, "
            f"or {WIDE_HEAD}"
        )
    if spec.heads % spec.kv_heads:
        raise ValueError(
            f"the config's num_key_value_heads is {spec.kv_heads}; it must divide "
            f"num_attention_heads, {spec.heads}"
        )


def _check_delta(spec: DeltaSpec) -> None:
    heads = spec.state
    need_option("linear_key_head_dim", heads.key_dim, DELTA_HEAD_SIZES)
    need_option("linear_value_head_dim", heads.value_dim, DELTA_HEAD_SIZES)
    need_option("linear_conv_kernel_dim", heads.taps, DELTA_TAPS)
    if heads.value_heads % heads.key_heads:
        raise ValueError(
            f"the config's linear_num_key_heads is {heads.key_heads}; it must divide "
            f"linear_num_value_heads, {heads.value_heads}"
        )


def _check_mixture(m: MixtureSpec) -> None:
    if m.experts > MAX_WIDTH or m.active > MAX_K:
        raise ValueError(
            f"the config has {m.experts} experts and a num_experts_per_tok of {m.active}; they must be "
            f"at most {MAX_WIDTH} and {MAX_K}"
        )
    if m.experts % m.groups or m.keep_groups > m.groups:
        raise ValueError(
            f"the config's n_group is {m.groups}; it must divide the {m.experts} experts, and be at least "
            f"topk_group, {m.keep_groups}"
        )
    choices = m.experts // m.groups * m.keep_groups
    if m.active > choices:
        raise ValueError(
            f"the config's num_experts_per_tok is {m.active}; a token has only {choices} to choose from"
        )


# The sublayers whose sizes the kernels limit.
_CHECKS: dict[type, Callable[[Any], None]] = {
    AttentionSpec: _check_attention,
    LatentSpec: _check_latent,
    DeltaSpec: _check_delta,
    MixtureSpec: _check_mixture,
}


def read_spec(config: dict[str, Any]) -> Spec:
    config, _ = text_model(config)
    family = _family(config)
    c = _with_defaults(config)
    activation = getattr(c, family.activation)
    need_option(family.activation, activation, ACTIVATIONS)
    check_rope(c, family.rope)
    # A config whose layers differ refuses to give one head size for them all.
    first = c.per_layer_config[0] if "per_layer_config" in family.frees else c
    head_dim = getattr(first, "head_dim", None) or c.hidden_size // c.num_attention_heads
    rope = None if family.rope.by_layer_type else read_rope(c, head_dim)
    attention = AttentionSpec(c.num_attention_heads, first.num_key_value_heads, head_dim, rope)
    mlp = MlpSpec(getattr(c, family.width), ACTIVATIONS[activation])
    usual = {
        "vocabulary": c.vocab_size,
        "hidden": c.hidden_size,
        "context": read_context(c, family.rope),
        "norm_eps": c.rms_norm_eps,
        "tied": c.tie_word_embeddings,
    }
    spec = Spec(**usual | family.fields(c, attention, mlp))
    for layer in spec.layers:
        for sublayer in (layer.mixer, layer.mlp.mixture):
            if check := _CHECKS.get(type(sublayer)):
                check(sublayer)
    return spec


def read_names(config: dict[str, Any], quantised: bool = False) -> Names:
    """`quantised` says that the model is, or will be, even if the config does not say so."""
    spec, (text, nesting) = read_spec(config), text_model(config)
    # DeepSeek and GLM store the layers that predict further tokens after their own.
    further = range(getattr(_with_defaults(text), "num_nextn_predict_layers", None) or 0)
    skipped = tuple(f"{nesting.prefix}model.layers.{len(spec.layers) + i}." for i in further)
    # Some of Gemma 4's checkpoints have key and value weights in the layers that read another's cache.
    readers = (i for i, layer in enumerate(spec.layers) if layer.mixer.cache.owner is not None)
    skipped += tuple(f"{nesting.prefix}model.layers.{i}.self_attn.{x}_" for i in readers for x in "kv")
    family = FAMILIES[text["model_type"]]
    quantised = quantised or bool(config.get("quantization_config") or config.get("compression_config"))
    return Names(spec, family.layouts, nesting, skipped + family.skipped, quantised)
