"""The families. Each is the few fields of a `Spec`, and the few names, in which it differs from the rest."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from samebits.checkpoint.names import FUSED, Layout
from samebits.checkpoint.options import need_option
from samebits.models.spec import Latent, LayerSpec, Mixture

Fields = dict[str, Any]


def _alike(c: Any, **options: Any) -> tuple[LayerSpec, ...]:
    return (LayerSpec(**options),) * c.num_hidden_layers


def _windowed_by_type(c: Any) -> tuple[LayerSpec, ...]:
    windows = {"full_attention": None, "sliding_attention": c.sliding_window}
    for kind in c.layer_types:
        need_option("layer_types", kind, windows)
    if "sliding_attention" in c.layer_types and c.sliding_window is None:
        raise ValueError("layer_types has 'sliding_attention', which needs use_sliding_window and a window")
    return tuple(LayerSpec(windows[kind]) for kind in c.layer_types)


def _routed(layers: Iterable[LayerSpec], chosen: Callable[[int], bool]) -> tuple[LayerSpec, ...]:
    return tuple(layer._replace(routed=chosen(index)) for index, layer in enumerate(layers))


def _attention_bias(c: Any) -> Fields:
    return {"qkv_bias": c.attention_bias, "out_bias": c.attention_bias}


def _number(c: Any, name: str) -> Any:
    """An option that transformers lets be None, 0 or negative, and that has no meaning then."""
    value = getattr(c, name)
    if value is None or not 0 < value < math.inf:
        raise ValueError(f"the config's {name} is {value}; it must be a positive finite number")
    return value


def _mixture(c: Any, width: int, **options: Any) -> Mixture:
    return Mixture(_number(c, "num_local_experts"), _number(c, "num_experts_per_tok"), width, **options)


def _llama(c: Any) -> Fields:
    return {"layers": _alike(c), **_attention_bias(c), "mlp_bias": c.mlp_bias}


def _mistral(c: Any) -> Fields:
    return {"layers": _alike(c, window=c.sliding_window)}


def _qwen2(c: Any) -> Fields:
    return {"layers": _windowed_by_type(c), "qkv_bias": True}


def _qwen3(c: Any) -> Fields:
    return {"layers": _windowed_by_type(c), **_attention_bias(c), "head_norms": "learned"}


def _granite_moe(c: Any) -> Fields:
    # The residual stream is held divided by its multiplier, so each block adds its output as it is. A norm
    # gives the same result on that stream once its eps is divided likewise.
    residual = _number(c, "residual_multiplier")
    return {
        "layers": _alike(c, routed=True),
        **_attention_bias(c),
        "norm_eps": c.rms_norm_eps / residual**2,
        "embedding_scale": _number(c, "embedding_multiplier") / residual,
        "attention_scale": float(_number(c, "attention_multiplier")),
        "logit_scale": 1 / _number(c, "logits_scaling"),
        "mixture": _mixture(c, c.intermediate_size),
    }


def _mixtral(c: Any) -> Fields:
    return {
        "layers": _alike(c, window=c.sliding_window, routed=True),
        "mixture": _mixture(c, c.intermediate_size),
    }


def _qwen3_moe(c: Any) -> Fields:
    return {
        "layers": _routed(
            _alike(c, window=c.sliding_window),
            lambda index: index not in c.mlp_only_layers and (index + 1) % c.decoder_sparse_step == 0,
        ),
        **_attention_bias(c),
        "head_norms": "learned",
        "mixture": _mixture(c, c.moe_intermediate_size, renormalize=c.norm_topk_prob),
    }


def _gpt_oss(c: Any) -> Fields:
    return {
        "layers": _routed(_windowed_by_type(c), lambda _: True),
        **_attention_bias(c),
        "sinks": True,
        "activation": "swiglu_oss",
        "mixture": _mixture(c, c.intermediate_size, bias=True),
    }


def _llama4(c: Any) -> Fields:
    chunks = {"full_attention": None, "chunked_attention": c.attention_chunk_size}
    for kind in c.layer_types:
        need_option("layer_types", kind, chunks)
    if len(c.no_rope_layers) < c.num_hidden_layers:
        raise ValueError(
            f"the config's no_rope_layers is {c.no_rope_layers}; it needs an entry for each layer"
        )
    if c.use_qk_norm:
        # Llama4 normalises heads after RoPE. Doing so before is the same, unless RoPE also scales them.
        need_option(
            "rope_type, with use_qk_norm,", c.rope_parameters["rope_type"], ("default", "linear", "llama3")
        )
    # Despite its name, no_rope_layers has a 1 for each layer that does use RoPE.
    layers = (
        LayerSpec(chunk=chunks[kind], rope=bool(rope))
        for kind, rope in zip(c.layer_types, c.no_rope_layers, strict=False)
    )
    return {
        "layers": _routed(layers, lambda index: index in c.moe_layers),
        **_attention_bias(c),
        "mlp": c.intermediate_size_mlp,
        "rope_style": "gptj",
        "head_norms": "unit" if c.use_qk_norm else None,
        "temperature": (c.floor_scale, c.attn_scale) if c.attn_temperature_tuning else None,
        "mixture": _mixture(
            c, c.intermediate_size, shared=1, score="sigmoid", renormalize=False, weigh="input"
        ),
    }


def _deepseek_scale(c: Any) -> float:
    """YaRN's correction of the scores is in their scale, so that it also reaches the columns not turned."""
    rope = c.rope_parameters
    stretch = 1 if rope["rope_type"] == "default" else max(rope["factor"] or 1, 1)
    correction = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(stretch)
    return correction**2 / math.sqrt(c.qk_head_dim)


def _deepseek_v3(c: Any) -> Fields:
    need_option("num_key_value_heads", c.num_key_value_heads, [c.num_attention_heads])
    return {
        "layers": _routed(_alike(c), lambda index: index >= (c.first_k_dense_replace or 0)),
        **_attention_bias(c),
        "kv_heads": 1,
        "head_dim": c.kv_lora_rank + c.qk_rope_head_dim,
        "rope_style": "gptj" if c.rope_interleave else "neox",
        "attention_scale": _deepseek_scale(c),
        # The two inner norms do not follow rms_norm_eps.
        "latent": Latent(c.kv_lora_rank, c.q_lora_rank, c.qk_nope_head_dim, _number(c, "v_head_dim"), 1e-6),
        "mixture": _mixture(
            c,
            c.moe_intermediate_size,
            shared=c.n_shared_experts,
            score="sigmoid",
            renormalize=bool(c.norm_topk_prob),
            groups=_number(c, "n_group"),
            keep_groups=_number(c, "topk_group"),
            scale=_number(c, "routed_scaling_factor"),
            choice_bias=True,
        ),
    }


class Family(NamedTuple):
    architecture: str
    fields: Callable[[Any], Fields]
    fixed: Mapping[str, tuple[Any, ...]] = {}  # options that it does not read, and their harmless values
    layouts: tuple[Layout, ...] = (Layout(),)  # that of the Hub's checkpoints first
    frees: tuple[str, ...] = ()  # options that it reads, and other families refuse


_NO_LAYER_TYPES = {"layer_types": (None,)}
_NO_WINDOWS = {"sliding_window": (None,), **_NO_LAYER_TYPES}
_FUSED = Layout(experts=FUSED)
_LLAMA4 = Layout("feed_forward", "router", shared="shared_expert")

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, _NO_WINDOWS),
    "mistral": Family("MistralForCausalLM", _mistral, _NO_LAYER_TYPES),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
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
        "DeepseekV3ForCausalLM",
        _deepseek_v3,
        {
            **_NO_WINDOWS,
            "scoring_func": ("sigmoid", None),
            "topk_method": ("noaux_tc", None),
            "moe_layer_freq": (1, None),
        },
        (Layout(), _FUSED),
    ),
}
