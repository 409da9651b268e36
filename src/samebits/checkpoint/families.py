"""The families. Each is the few fields of a `Spec`, and the few names, in which it differs from the rest.

A family's function takes transformers' config, and the plain attention and MLP that its sizes describe.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from samebits.checkpoint.names import FUSED, Layout
from samebits.checkpoint.options import need_option
from samebits.checkpoint.rope import RopeFeatures, read_rope
from samebits.delta_args import Heads
from samebits.models.layers.attention import AttentionSpec, TemperatureSpec
from samebits.models.layers.delta import DeltaSpec
from samebits.models.layers.gemma import GemmaSpec
from samebits.models.layers.latent import LatentSpec
from samebits.models.layers.mixture import MixtureSpec
from samebits.models.layers.mlp import MlpSpec
from samebits.models.spec import FeedForwardSpec, LayerSpec, MixerSpec
from samebits.settings import check_size

Fields = dict[str, Any]
_OUTPUT_NORMS_ONLY = {"input_norms": False, "output_norms": True}


def _layers(
    c: Any, mixers: MixerSpec | Sequence[MixerSpec], mlps: FeedForwardSpec | Sequence[FeedForwardSpec]
) -> tuple[LayerSpec, ...]:
    """Each argument is one spec for all the layers, or a list with one for each."""
    each_mixer = mixers if isinstance(mixers, Sequence) else [mixers] * c.num_hidden_layers
    each_mlp = mlps if isinstance(mlps, Sequence) else [mlps] * c.num_hidden_layers
    return tuple(LayerSpec(*pair) for pair in zip(each_mixer, each_mlp, strict=True))


def _windowed_by_type(c: Any, attention: AttentionSpec) -> list[AttentionSpec]:
    windows = {"full_attention": None, "sliding_attention": c.sliding_window}
    for kind in c.layer_types:
        need_option("layer_types", kind, windows)
    if "sliding_attention" in c.layer_types and c.sliding_window is None:
        raise ValueError("layer_types has 'sliding_attention', which needs use_sliding_window and a window")
    return [replace(attention, window=windows[kind]) for kind in c.layer_types]


def _rotated_by_type(c: Any, attention: AttentionSpec) -> list[AttentionSpec]:
    """Each type of layer has RoPE parameters of its own, as well as its window."""
    mixers = _windowed_by_type(c, attention)
    ropes = {kind: read_rope(c, attention.head_dim, kind) for kind in dict.fromkeys(c.layer_types)}
    return [replace(mixer, rope=ropes[kind]) for mixer, kind in zip(mixers, c.layer_types, strict=True)]


def _for_each_layer(c: Any, name: str) -> list[Any]:
    entries = getattr(c, name)
    if len(entries) < c.num_hidden_layers:
        raise ValueError(f"the config's {name} is {entries}; it needs an entry for each layer")
    return entries[: c.num_hidden_layers]


def _uses_rope(c: Any) -> list[int]:
    """Despite its name, no_rope_layers has a 1 for each layer that does use RoPE."""
    return _for_each_layer(c, "no_rope_layers")


def _routed_where(
    c: Any, chosen: Callable[[int], bool], mixture: MixtureSpec, mlp: MlpSpec
) -> list[FeedForwardSpec]:
    return [mixture if chosen(index) else mlp for index in range(c.num_hidden_layers)]


def _with_bias(c: Any, attention: AttentionSpec, **options: Any) -> AttentionSpec:
    return replace(attention, qkv_bias=c.attention_bias, out_bias=c.attention_bias, **options)


def _number(c: Any, name: str) -> Any:
    """An option that transformers lets be None, 0 or negative, and that has no meaning then."""
    value = getattr(c, name)
    if value is None or not 0 < value < math.inf:
        raise ValueError(f"the config's {name} is {value}; it must be a positive finite number")
    return value


def _mixture(c: Any, mlp: MlpSpec, **options: Any) -> MixtureSpec:
    """A mixture whose experts have the width and activation of `mlp`."""
    experts, active = _number(c, "num_local_experts"), _number(c, "num_experts_per_tok")
    return MixtureSpec(experts, active, mlp.width, mlp.activation, **options)


def _llama(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return {"layers": _layers(c, _with_bias(c, attention), replace(mlp, bias=c.mlp_bias))}


def _mistral(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return {"layers": _layers(c, replace(attention, window=c.sliding_window), mlp)}


def _qwen2(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return {"layers": _layers(c, _windowed_by_type(c, replace(attention, qkv_bias=True)), mlp)}


def _qwen3(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return {"layers": _layers(c, _windowed_by_type(c, _with_bias(c, attention, head_norms="learned")), mlp)}


def _smollm3(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    if "sliding_attention" in c.layer_types:
        need_option("use_sliding_window, with sliding layers,", c.use_sliding_window, [True])
    pairs = zip(_windowed_by_type(c, _with_bias(c, attention)), _uses_rope(c), strict=True)
    mixers = [mixer if rope else replace(mixer, rope=None) for mixer, rope in pairs]
    return {"layers": _layers(c, mixers, replace(mlp, bias=c.mlp_bias))}


def _olmo2(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return {"layers": _layers(c, _with_bias(c, attention, joint_norms=True), mlp), **_OUTPUT_NORMS_ONLY}


def _olmo3(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    mixers = _rotated_by_type(c, _with_bias(c, attention, joint_norms=True))
    return {"layers": _layers(c, mixers, mlp), **_OUTPUT_NORMS_ONLY}


def _ministral3(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    if beta := c.rope_parameters.get("llama_4_scaling_beta"):
        if not (isinstance(beta, int | float) and math.isfinite(beta)):
            raise ValueError(f"the config's llama_4_scaling_beta is {beta!r}; it must be a finite number")
        name = "original_max_position_embeddings"
        original = check_size(f"the config's {name}", c.rope_parameters.get(name))
        attention = replace(attention, temperature=TemperatureSpec(original, beta, from_zero=True))
    return _mistral(c, attention, mlp)


def _gemma3(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    scale = 1 / math.sqrt(_number(c, "query_pre_attn_scalar"))
    mixers = _rotated_by_type(c, _with_bias(c, attention, head_norms="learned", scale=scale))
    return {
        "layers": _layers(c, mixers, mlp),
        "output_norms": True,
        "norm_offset": 1.0,
        "lookup_scale": math.sqrt(c.hidden_size),
    }


def _gemma4_mixers(c: Any, attention: AttentionSpec) -> list[AttentionSpec]:
    """The last `num_kv_shared_layers` read the cache of the last layer of their type before them."""
    kinds, keepers = c.layer_types, c.num_hidden_layers - c.num_kv_shared_layers
    owners = {kind: index for index, kind in enumerate(kinds[: max(keepers, 0)])}
    if keepers > len(kinds) or owners.keys() != set(kinds):
        raise ValueError(
            f"the config's num_kv_shared_layers is {c.num_kv_shared_layers}; it must leave a layer of each "
            "type"
        )
    mixers, usual = [], _with_bias(c, attention, head_norms="learned", value_norms=True, scale=1.0)
    for index, (kind, mixer) in enumerate(zip(kinds, _windowed_by_type(c, usual), strict=True)):
        own, owner = c.per_layer_config[index], owners[kind]
        sizes = own.head_dim, check_size("the config's num_key_value_heads", own.num_key_value_heads)
        last = c.per_layer_config[owner]
        need_option(
            f"head size and count in a {kind} layer", sizes, [(last.head_dim, last.num_key_value_heads)]
        )
        mixers.append(
            replace(
                mixer,
                head_dim=own.head_dim,
                kv_heads=own.num_key_value_heads,
                rope=read_rope(c, own.head_dim, kind),
                values_from_keys=c.attention_k_eq_v and kind == "full_attention",
                owner=owner if index >= keepers else None,
                lends=index == owner and kind in kinds[keepers:],
            )
        )
    return mixers


def _gemma4(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    mixers, mixture = _gemma4_mixers(c, attention), None
    if c.enable_moe_block:
        sizes = [_number(c, name) for name in ("num_experts", "top_k_experts", "moe_intermediate_size")]
        mixture = MixtureSpec(sizes[0], sizes[1], sizes[2], mlp.activation)
    wide = replace(mlp, width=2 * mlp.width) if c.use_double_wide_mlp else mlp
    if width := c.hidden_size_per_layer_input and _number(c, "hidden_size_per_layer_input"):
        need_option("vocab_size_per_layer_input", c.vocab_size_per_layer_input, [c.vocab_size])
    return {
        "layers": _layers(c, mixers, [GemmaSpec(mlp if x.owner is None else wide, mixture) for x in mixers]),
        "output_norms": True,
        "lookup_scale": math.sqrt(c.hidden_size),
        "logit_cap": None if c.final_logit_softcapping is None else _number(c, "final_logit_softcapping"),
        "per_layer_width": width or 0,
    }


def _with_multipliers(c: Any, attention: AttentionSpec, mlp: FeedForwardSpec) -> Fields:
    """What all Granite models have in common."""
    # The residual stream is held divided by its multiplier, so each block adds its output as it is. A norm
    # gives the same result on that stream once its eps is divided likewise.
    residual = _number(c, "residual_multiplier")
    attention = _with_bias(c, attention, scale=float(_number(c, "attention_multiplier")))
    return {
        "layers": _layers(c, attention, mlp),
        "norm_eps": c.rms_norm_eps / residual**2,
        "embedding_scale": _number(c, "embedding_multiplier") / residual,
        "residual_scale": residual,
        "logit_scale": 1 / _number(c, "logits_scaling"),
    }


def _granite(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return _with_multipliers(c, attention, replace(mlp, bias=c.mlp_bias))


def _granite_hybrid(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    """Granite 4.0's checkpoints that have neither Mamba layers nor experts."""
    if set(c.layer_types) != {"full_attention"}:
        raise ValueError(
            "the config's layer_types has 'mamba' layers, which are not implemented; each must be 'attention'"
        )
    need_option("num_local_experts", c.num_local_experts, [0])
    need_option("position_embedding_type", c.position_embedding_type, ["rope"])
    return _with_multipliers(c, attention, replace(mlp, width=c.shared_intermediate_size))


def _granite_moe(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return _with_multipliers(c, attention, _mixture(c, mlp))


def _mixtral(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return {"layers": _layers(c, replace(attention, window=c.sliding_window), _mixture(c, mlp))}


def _qwen3_moe(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    attention = _with_bias(c, attention, window=c.sliding_window, head_norms="learned")
    mixture = _mixture(c, replace(mlp, width=c.moe_intermediate_size), renormalize=c.norm_topk_prob)
    mlps = _routed_where(
        c, lambda i: i not in c.mlp_only_layers and (i + 1) % c.decoder_sparse_step == 0, mixture, mlp
    )
    return {"layers": _layers(c, attention, mlps)}


def _qwen3_5(c: Any, attention: AttentionSpec, mlp: FeedForwardSpec) -> Fields:
    counts = c.linear_num_key_heads, c.linear_num_value_heads
    heads = Heads(*counts, c.linear_key_head_dim, c.linear_value_head_dim, c.linear_conv_kernel_dim)
    mixers: dict[str, MixerSpec] = {
        "full_attention": _with_bias(c, attention, head_norms="learned", gated=True),
        "linear_attention": DeltaSpec(heads),
    }
    for kind in c.layer_types:
        need_option("layer_types", kind, mixers)
    if "full_attention" not in c.layer_types:
        raise ValueError("the config's layer_types has no 'full_attention' layer; it must have at least one")
    return {"layers": _layers(c, [mixers[kind] for kind in c.layer_types], mlp), "norm_offset": 1.0}


def _qwen3_5_moe(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    need_option("shared_expert_intermediate_size", c.shared_expert_intermediate_size, [mlp.width])
    mixture = MixtureSpec(c.num_experts, c.num_experts_per_tok, mlp.width, shared=1, shared_gate=True)
    return _qwen3_5(c, attention, mixture)


def _gpt_oss(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    mixers = _windowed_by_type(c, _with_bias(c, attention, sinks=True))
    return {"layers": _layers(c, mixers, _mixture(c, replace(mlp, activation="swiglu_oss"), bias=True))}


def _llama4(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    chunks = {"full_attention": None, "chunked_attention": c.attention_chunk_size}
    for kind in c.layer_types:
        need_option("layer_types", kind, chunks)
    if c.use_qk_norm:
        # Llama4 normalises heads after RoPE. Doing so before is the same, unless RoPE also scales them.
        need_option(
            "rope_type, with use_qk_norm,", c.rope_parameters["rope_type"], ("default", "linear", "llama3")
        )
    assert attention.rope is not None
    with_rope = _with_bias(
        c, attention, rope=attention.rope._replace(style="gptj"), head_norms="unit" if c.use_qk_norm else None
    )
    temperature = TemperatureSpec(c.floor_scale, c.attn_scale) if c.attn_temperature_tuning else None
    without_rope = _with_bias(c, attention, rope=None, temperature=temperature)
    mixers: list[MixerSpec] = [
        replace(with_rope if rope else without_rope, chunk=chunks[kind])
        for kind, rope in zip(c.layer_types, _uses_rope(c), strict=True)
    ]
    mixture = _mixture(c, mlp, shared=1, score="sigmoid", renormalize=False, weigh="input")
    dense = replace(mlp, width=c.intermediate_size_mlp)
    return {"layers": _layers(c, mixers, _routed_where(c, lambda i: i in c.moe_layers, mixture, dense))}


def _deepseek_scale(c: Any) -> float:
    """YaRN's correction of the scores is in their scale, so that it also reaches the unrotated columns."""
    rope = c.rope_parameters
    stretch = 1 if rope["rope_type"] == "default" else max(rope["factor"] or 1, 1)
    correction = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(stretch)
    return correction**2 / math.sqrt(c.qk_head_dim)


def _like_deepseek(c: Any, attention: AttentionSpec, mlp: MlpSpec, routed: Callable[[int], bool]) -> Fields:
    """Latent attention in every layer, and a mixture in those whose index is `routed`."""
    need_option("num_key_value_heads", c.num_key_value_heads, [c.num_attention_heads])
    assert attention.rope is not None
    latent = LatentSpec(
        heads=attention.heads,
        rank=c.kv_lora_rank,
        query_rank=c.q_lora_rank,
        key_dim=c.qk_nope_head_dim,
        rope_dim=c.qk_rope_head_dim,
        value_dim=_number(c, "v_head_dim"),
        rope=attention.rope._replace(style="gptj" if c.rope_interleave else "neox"),
        scale=_deepseek_scale(c),
        # The two inner norms do not follow rms_norm_eps.
        norm_eps=1e-6,
        bias=c.attention_bias,
    )
    mixture = _mixture(
        c,
        replace(mlp, width=c.moe_intermediate_size),
        shared=c.n_shared_experts,
        score="sigmoid",
        renormalize=bool(c.norm_topk_prob),
        groups=_number(c, "n_group"),
        keep_groups=_number(c, "topk_group"),
        scale=_number(c, "routed_scaling_factor"),
        choice_bias=True,
    )
    return {"layers": _layers(c, latent, _routed_where(c, routed, mixture, mlp))}


def _deepseek_v3(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    return _like_deepseek(c, attention, mlp, lambda i: i >= (c.first_k_dense_replace or 0))


def _glm4_moe_lite(c: Any, attention: AttentionSpec, mlp: MlpSpec) -> Fields:
    kinds = _for_each_layer(c, "mlp_layer_types")
    for kind in kinds:
        need_option("mlp_layer_types", kind, ("dense", "sparse"))
    return _like_deepseek(c, attention, mlp, lambda i: kinds[i] == "sparse")


class Family(NamedTuple):
    architecture: str
    fields: Callable[[Any, AttentionSpec, MlpSpec], Fields]
    fixed: Mapping[str, tuple[Any, ...]] = {}  # options that it does not read, and their harmless values
    layouts: tuple[Layout, ...] = (Layout(),)  # that of the Hub's checkpoints first
    frees: tuple[str, ...] = ()  # options that it reads, and other families refuse
    rope: RopeFeatures = RopeFeatures()
    activation: str = "hidden_act"  # the option that names it
    width: str = "intermediate_size"  # the option that has the MLP's
    skipped: tuple[str, ...] = ()  # the starts of the names in modules that a decoder does not run


_NO_LAYER_TYPES = {"layer_types": (None,)}
_NO_WINDOWS = {"sliding_window": (None,), **_NO_LAYER_TYPES}
_DEEPSEEK_ROUTING = {
    "scoring_func": ("sigmoid", None),
    "topk_method": ("noaux_tc", None),
    "moe_layer_freq": (1, None),
}
_FUSED = Layout(experts=FUSED)
_LLAMA4 = Layout("feed_forward", "router", shared="shared_expert")
_QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    _qwen3_5,
    {
        "hidden_act": ("silu", "swish", None),
        "attn_output_gate": (True, None),
        "output_gate_type": ("silu", "swish", None),
        "mlp_only_layers": ([], None),
        "norm_topk_prob": (True, None),
        "sliding_window": (None,),
    },
    rope=RopeFeatures(partial=True),
    skipped=("mtp.",),
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, _NO_WINDOWS),
    "mistral": Family("MistralForCausalLM", _mistral, _NO_LAYER_TYPES),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
    "smollm3": Family("SmolLM3ForCausalLM", _smollm3),
    "olmo2": Family("Olmo2ForCausalLM", _olmo2, _NO_WINDOWS),
    "olmo3": Family("Olmo3ForCausalLM", _olmo3, rope=RopeFeatures(by_layer_type=True)),
    "phi3": Family(
        "Phi3ForCausalLM",
        _mistral,
        _NO_LAYER_TYPES,
        (Layout(mlp=("gate_up_proj", "down_proj"), qkv=("qkv_proj",)),),
        rope=RopeFeatures(partial=True, longrope=True),
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM", _ministral3, _NO_LAYER_TYPES, rope=RopeFeatures(scaled_queries=True)
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _gemma3,
        {
            "attn_logit_softcapping": (None,),
            "final_logit_softcapping": (None,),
            "use_bidirectional_attention": (False, None),
        },
        rope=RopeFeatures(by_layer_type=True),
        activation="hidden_activation",
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        _gemma4,
        {"hidden_activation": ("gelu_pytorch_tanh", None), "use_bidirectional_attention": ("vision", None)},
        (Layout(router="router.proj", experts=FUSED), Layout(router="router.proj")),
        frees=("per_layer_config",),
        rope=RopeFeatures(by_layer_type=True, proportional=True),
        activation="hidden_activation",
    ),
    "granite": Family("GraniteForCausalLM", _granite, _NO_WINDOWS),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        _granite_hybrid,
        {"sliding_window": (None,), "normalization_function": ("rmsnorm", None)},
        (Layout("shared_mlp", mlp=("input_linear", "output_linear")),),
        frees=("num_local_experts", "num_experts_per_tok"),
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        _granite_moe,
        _NO_WINDOWS,
        (
            Layout("block_sparse_moe", "router.layer", ("input_linear.weight", "output_linear.weight")),
            Layout("block_sparse_moe", "router", FUSED),
        ),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _mixtral,
        _NO_LAYER_TYPES,
        (Layout("block_sparse_moe", experts=("w1", "w3", "w2")), _FUSED),
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, _NO_LAYER_TYPES, (Layout(), _FUSED)),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(
        architecture="Qwen3_5MoeForCausalLM",
        fields=_qwen3_5_moe,
        layouts=(Layout(experts=FUSED, shared="shared_expert"), Layout(shared="shared_expert")),
        width="moe_intermediate_size",
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _gpt_oss,
        {"hidden_act": ("silu", None), "swiglu_limit": (7.0, None), "swiglu_alpha": (1.702, None)},
        (Layout(router="router", experts=FUSED, transposed=True, interleaved=True),),
    ),
    "llama4_text": Family(
        "Llama4ForCausalLM",
        _llama4,
        {"sliding_window": (None,)},
        (_LLAMA4._replace(experts=FUSED, transposed=True), _LLAMA4),
        frees=("attention_chunk_size",),
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM", _deepseek_v3, _NO_WINDOWS | _DEEPSEEK_ROUTING, (Layout(), _FUSED)
    ),
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM", _glm4_moe_lite, _NO_WINDOWS | _DEEPSEEK_ROUTING, (Layout(), _FUSED)
    ),
}
