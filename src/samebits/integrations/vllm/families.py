"""The fused families, whose decoder layers run the engine's block and whose head is the engine's.

A family is known by the exact classes of its decoder, layers and attention, since a subclass may change the
arithmetic.
"""

from types import MethodType
from typing import Any

import torch

from samebits.checkpoint.config import read_spec
from samebits.integrations.vllm.backend import Impl
from samebits.integrations.vllm.context import LayerContext, is_plain_mixture, mlp_of
from samebits.integrations.vllm.layers import is_plain
from samebits.integrations.vllm.operands import OPS, as_norm, as_projection
from samebits.models.spec import Projection, RopeSpec, Spec

# By `model_type`, what each family's class names start with.
_PREFIXES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
# vLLM runs some families from transformers' code, and others from its own.
_FILES = {
    **{f"transformers.models.{name}.modeling_{name}": name for name in ("llama", "qwen2")},
    **{f"vllm.model_executor.models.{name}": name for name in _PREFIXES if name != "qwen2"},
}
# The classes have told us the architecture, and vLLM's attention layers keep their own windows.
_IGNORED_OPTIONS = ("architectures", "layer_types", "sliding_window", "use_sliding_window")


class NotFusedError(Exception):
    """Why a model's decoder layers stay vLLM's."""


def _is(module: Any, part: str) -> bool:
    """Whether this is a fused family's class for `part`."""
    family = _FILES.get(type(module).__module__)
    return family is not None and type(module).__name__ == _PREFIXES[family] + part


def _check_layer(layer: Any) -> None:
    attention = getattr(layer, "self_attn", None)
    if not (_is(layer, "DecoderLayer") and _is(attention, "Attention") and hasattr(attention, "qkv_proj")):
        raise NotFusedError(f"its {type(layer).__name__} is not that of a fused family")
    if not isinstance(layer.self_attn.attn.impl, Impl):
        raise NotFusedError("its attention runs on another backend")
    if getattr(attention, "do_llama_4_scaling", False) or getattr(layer, "ada_rms_norm_t_cond", None):
        raise NotFusedError("its config has llama_4_scaling or ada_rms_norm_t_cond")
    rotary = getattr(attention, "rotary_emb", None)
    if rotary is not None and not (rotary.is_neox_style and rotary.rotary_dim == rotary.head_size):
        raise NotFusedError("its RoPE does not pair the two halves of a head")


def _read_spec(decoder: Any, model_config: Any) -> Spec:
    # A token's position is taken to be its place in its sequence, which images can upset.
    if model_config.is_multimodal_model or model_config.uses_mrope:
        raise NotFusedError("it is multimodal")
    config = {k: v for k, v in model_config.hf_text_config.to_dict().items() if k not in _IGNORED_OPTIONS}
    try:
        return read_spec(config | {"model_type": _FILES[type(decoder).__module__]})
    except ValueError as error:
        raise NotFusedError(str(error)) from error


def _transformers_forward(layer: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """transformers has one sequence of all the step's tokens."""
    return layer.samebits.forward(hidden_states[0])[None]


def _native_forward(
    layer: Any,
    positions: torch.Tensor,
    hidden_states: torch.Tensor,
    residual: torch.Tensor | None,
    **unused: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """vLLM's layers hand on two terms for the next one to add. The block has already added them."""
    hidden = layer.samebits.forward(hidden_states if residual is None else hidden_states + residual)
    return hidden, torch.zeros_like(hidden) if layer.ends_pipeline_stage else None


def _native_final_norm(norm: Any, hidden: torch.Tensor, residual: None) -> tuple[torch.Tensor, None]:
    return OPS.normalize(hidden, as_norm(norm)), None


def _no_position_embeddings(*args: Any, **kwargs: Any) -> None:
    """transformers would launch kernels at every step for cosines and sines that the block never reads."""


def _logits(
    processor: Any, hidden_states: torch.Tensor, lm_head: Any, bias: Any, skip_gather: bool = False
) -> torch.Tensor:
    """The rows that pad vLLM's vocabulary are left out, since their number would change `linear`'s sums."""
    rows, head = slice(processor.org_vocab_size), as_projection(lm_head, bias)
    # A head that has such rows is never packed.
    if isinstance(head.weight, torch.Tensor):
        head = Projection(head.weight[rows], None if head.bias is None else head.bias[rows])
    return OPS.project(hidden_states, head, out_dtype=processor.head_dtype)


def _fuse_head(model: Any, vllm_config: Any) -> None:
    head: Any = getattr(model, "lm_head", None)
    processor = getattr(model, "logits_processor", None)
    if processor is None or vllm_config.lora_config or not (is_plain(head) and head.tp_size == 1):
        return
    if getattr(vllm_config.model_config.hf_config, "head_dtype", None) is None:
        processor.head_dtype = torch.float32
    processor._get_logits = MethodType(_logits, processor)


def find_layers(model: Any, vllm_config: Any) -> tuple[Any, dict[int, Any], Spec]:
    """The decoder, its layers by index, and its spec. Raises `NotFusedError` if the block does not fit."""
    decoder = next((module for module in model.modules() if _is(module, "Model")), None)
    if decoder is None:
        raise NotFusedError("it is not of a fused family")
    # The other layers belong to other stages of a pipeline.
    layers = {index: layer for index, layer in enumerate(decoder.layers) if list(layer.children())}
    for layer in layers.values():
        _check_layer(layer)
    return decoder, layers, _read_spec(decoder, vllm_config.model_config)


def fuse(model: Any, vllm_config: Any) -> list[Any]:
    """Put the block in every decoder layer of a model that `take_over` has been through, and return those.

    Raises `NotFusedError`, with nothing changed, if the block does not fit the model.
    """
    decoder, layers, spec = find_layers(model, vllm_config)
    native = type(decoder).__module__.startswith("vllm.")
    first = next(iter(layers.values()))

    # vLLM finds a mixture by counting the calls in a step, so either it runs them all or we do. It is also
    # vLLM's router that records the experts for `enable_return_routed_experts`.
    mixtures = [mlp_of(layer) for index, layer in layers.items() if spec.layers[index].mlp.mixture]
    routes = all(map(is_plain_mixture, mixtures)) and not vllm_config.aux_output_config.enabled
    rope = spec.layers[0].mixer.rope
    assert isinstance(rope, RopeSpec)
    table = rope.table(vllm_config.model_config.max_model_len, first.input_layernorm.weight.device)
    config = vllm_config.model_config.hf_text_config
    for index, layer in layers.items():
        layer.samebits = LayerContext(layer, index, spec.layers[index], table, routes)
        backend = layer.self_attn.attn.impl
        backend.rope = layer.samebits.rope
        # vLLM's Qwen3 drops a window that only some layers have, and its cache keeps all their keys.
        if getattr(config, "layer_types", None) and config.layer_types[index] == "sliding_attention":
            backend.window = config.sliding_window
        layer.ends_pipeline_stage = index == max(layers) < len(spec.layers) - 1
        layer.forward = MethodType(_native_forward if native else _transformers_forward, layer)
    if native:
        decoder.norm.forward = MethodType(_native_final_norm, decoder.norm)
    else:
        decoder.rotary_emb.forward = _no_position_embeddings
    _fuse_head(model, vllm_config)
    return list(layers.values())
