"""Decoder layers of known families, run with RoPE, SwiGLU and the residual inside the kernels beside them.

A family is known by the exact classes of its layer and attention, whose arithmetic this file repeats. Any
projection that is quantised, adapted or followed by a collective is still called as a module.
"""

from functools import partial
from types import MethodType
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from samebits.integrations.vllm.backend import Impl
from samebits.integrations.vllm.calls import project
from samebits.integrations.vllm.layers import LinearMethod
from samebits.operands import Norm, Rope

# vLLM runs some families from transformers' code, and others from its own.
_TRANSFORMERS = {"llama": "Llama", "qwen2": "Qwen2"}
_NATIVE = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
_FAMILIES = {
    **{f"transformers.models.{file}.modeling_{file}": name for file, name in _TRANSFORMERS.items()},
    **{f"vllm.model_executor.models.{file}": name for file, name in _NATIVE.items()},
}


def _is(module: Any, part: str) -> bool:
    """Whether this is a known family's class for `part`."""
    family = _FAMILIES.get(type(module).__module__)
    return family is not None and type(module).__name__ == family + part


def _is_ours(projection: Any) -> bool:
    """A LoRA wrapper shows its base layer's attributes as its own, but is no `LinearBase`."""
    return isinstance(projection, LinearBase) and isinstance(projection.quant_method, LinearMethod)


def _add(hidden: torch.Tensor, projection: Any, x: torch.Tensor) -> torch.Tensor:
    if _is_ours(projection) and projection.tp_size == 1:
        return project(x, projection.weight, projection.bias, residual=hidden)
    return hidden + _call(projection, x)


def _call(projection: Any, x: torch.Tensor) -> torch.Tensor:
    out = projection(x)
    return out[0] if isinstance(out, tuple) else out


def _add_attention(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    block = layer.self_attn
    attn = block.attn
    qkv = _call(block.qkv_proj, layer.input_layernorm(hidden))
    kv_width = attn.num_kv_heads * attn.head_size
    q, k, v = qkv.split([attn.num_heads * attn.head_size, kv_width, kv_width], -1)
    return _add(hidden, block.o_proj, attn(q, k, v))


def _transformers_forward(layer: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """transformers has one sequence of all the step's tokens, and adds each block's output at once."""
    hidden = _add_attention(layer, hidden_states[0])
    x = layer.post_attention_layernorm(hidden)
    if layer.fuses_mlp:
        return _add(hidden, layer.mlp.down_proj, _gated(layer.mlp, x))[None]
    return (hidden + layer.mlp(x))[None]


def _native_forward(
    layer: Any,
    positions: torch.Tensor,
    hidden_states: torch.Tensor,
    residual: torch.Tensor | None,
    **unused: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's layers leave the last sum to the next one."""
    hidden = _add_attention(layer, hidden_states if residual is None else hidden_states + residual)
    x, mlp = layer.post_attention_layernorm(hidden), _mlp(layer)
    return _call(mlp.down_proj, _gated(mlp, x)) if layer.fuses_mlp else mlp(x), hidden


def _mlp(layer: Any) -> Any:
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def _gated(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    return project(x, mlp.gate_up_proj.weight, mlp.gate_up_proj.bias, "swiglu")


def _table(rotary: Any, positions: int, device: torch.device) -> torch.Tensor | None:
    """The cosines and sines of a rotary embedding, if all that it does is look them up by position."""
    if _is(rotary, "RotaryEmbedding"):
        return Rope.make_table(rotary.inv_freq.to(device), positions, rotary.attention_scaling)
    if isinstance(rotary, RotaryEmbedding) and type(rotary).forward_cuda is RotaryEmbedding.forward_cuda:
        return rotary.cos_sin_cache[:positions].to(device, torch.float32)
    return None


def _rope(table: torch.Tensor, style: str, norms: list[Any]) -> Rope:
    """Made at each call, since reloading the weights may replace a norm's parameter."""
    q_norm, k_norm = (norm and Norm(norm.weight.data, norm.variance_epsilon) for norm in norms)
    return Rope(table, style, q_norm, k_norm)


def _can_fuse(layer: Any) -> bool:
    if not (_is(layer, "DecoderLayer") and _is(layer.self_attn, "Attention")):
        return False
    block = layer.self_attn
    return (
        hasattr(block, "qkv_proj")
        and isinstance(block.attn.impl, Impl)
        and block.attn.impl.stores
        # Two options of Mistral's.
        and not getattr(block, "do_llama_4_scaling", False)
        and getattr(layer, "ada_rms_norm_t_cond", None) is None
    )


def fuse(model: Any, config: Any) -> int:
    """Fuse the decoder layers of a model that `take_over` has been through, and return how many."""
    # A token's position is taken to be its place in its sequence, which images can upset.
    if config.is_multimodal_model:
        return 0
    shared = next((module for module in model.modules() if _is(module, "RotaryEmbedding")), None)
    tables: dict[Any, torch.Tensor | None] = {}
    count = 0
    for layer in filter(_can_fuse, list(model.modules())):
        block, mlp = layer.self_attn, _mlp(layer)
        native = hasattr(block, "rotary_emb")
        rotary = block.rotary_emb if native else shared
        if rotary not in tables:
            tables[rotary] = _table(rotary, config.max_model_len, layer.input_layernorm.weight.device)
        if (table := tables[rotary]) is None:
            continue
        style = "neox" if getattr(rotary, "is_neox_style", True) else "gptj"
        norms = [getattr(block, name, None) for name in ("q_norm", "k_norm")]
        block.attn.impl.rope = partial(_rope, table, style, norms)
        layer.fuses_mlp = (
            _is(mlp, "MLP")
            and _is_ours(getattr(mlp, "gate_up_proj", None))
            and config.hf_text_config.hidden_act == "silu"
        )
        layer.forward = MethodType(_native_forward if native else _transformers_forward, layer)
        count += 1
    return count
