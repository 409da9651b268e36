"""Our kernels in a loaded model's linear, norm, head and expert layers.

The layers keep their classes, parameters and collectives. Any that is not taken over here stays on the
invariant kernels of vLLM.
"""

from collections import Counter
from types import MethodType
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from samebits.integrations.vllm.operands import OPS, PDL, as_norm, as_projection
from samebits.operands import HALVES
from samebits.ops.experts.op import experts

# By vLLM's names. Its "swigluoai" interleaves gate and up rows, where ours has the gate rows first.
ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
EXPERT_WEIGHTS = ("w13_weight", "w2_weight")


class LinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return OPS.project(x, as_projection(layer, bias))


def is_plain(layer: Any) -> bool:
    """Whether a linear layer or a head is a 16-bit matrix and no more."""
    method = type(getattr(layer, "quant_method", None))
    unquantized = method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
    return unquantized and layer.weight.dtype in HALVES and layer.weight.dim() == 2


def is_our_linear(layer: Any) -> bool:
    """A LoRA wrapper shows its base layer's attributes as its own, but is no `LinearBase`."""
    return isinstance(layer, LinearBase) and isinstance(layer.quant_method, LinearMethod)


def _take_linear(layer: Any) -> bool:
    if is_plain(layer):
        layer.quant_method = LinearMethod()
    return is_our_linear(layer)


def _norm(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    if residual is None:
        return OPS.normalize(x, as_norm(norm))
    total = (x + residual).to(x.dtype)
    return OPS.normalize(total, as_norm(norm)), total


def _take_norm(norm: Any) -> bool:
    usual = type(norm).forward_cuda is RMSNorm.forward_cuda and norm.variance_size_override is None
    if taken := usual and norm.has_weight:
        norm._forward_method = MethodType(_norm, norm)
    return taken


def _head(processor: Any, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: Any) -> torch.Tensor:
    if is_plain(lm_head) and hidden_states.dtype == lm_head.weight.dtype:
        head = as_projection(lm_head, embedding_bias)
        return OPS.project(hidden_states, head, out_dtype=processor.head_dtype)
    return LogitsProcessor._apply_head(processor, lm_head, hidden_states, embedding_bias)


def _take_head(processor: Any) -> bool:
    if taken := type(processor)._apply_head is LogitsProcessor._apply_head:
        processor._apply_head = MethodType(_head, processor)
    return taken


def _experts(
    layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
) -> torch.Tensor:
    """vLLM's runner routes the tokens, runs any `shared` experts, and hides all this from torch.compile."""
    biased = layer.moe_config.has_bias
    gate_up, down = (as_projection(layer, name=name).weight for name in EXPERT_WEIGHTS)
    return experts(
        x,
        gate_up,
        down,
        topk_weights,
        # A padding row has ids of -1.
        topk_ids.clamp(min=0),
        gate_up_bias=layer.w13_bias if biased else None,
        down_bias=layer.w2_bias if biased else None,
        activation=ACTIVATIONS[layer.activation.value],
        weigh="input" if layer.apply_router_weight_on_input else "output",
        pdl=PDL,
    )


def has_our_experts(layer: Any) -> bool:
    return getattr(layer.quant_method, "_forward_method", None) is _experts


def _take_experts(layer: Any) -> bool:
    method, parallel = layer.quant_method, layer.moe_config.moe_parallel_config
    taken = (
        type(method) is UnquantizedFusedMoEMethod
        # The other backends rearrange the weights.
        and method.unquantized_backend is UnquantizedMoeBackend.TRITON
        and layer.w13_weight.dtype in HALVES
        and layer.activation.value in ACTIVATIONS
        and (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta) == (None, None, None)
        and not (parallel.use_ep or parallel.dp_size > 1 or parallel.pcp_size > 1)
        # Experts with no weights of their own have ids that are not rows of the weights.
        and len(layer.w13_weight) == layer.global_num_experts
    )
    if taken:
        method._forward_method = _experts
    return taken


_KINDS = {
    "linear": (LinearBase, _take_linear),
    "norm": (RMSNorm, _take_norm),
    "head": (LogitsProcessor, _take_head),
    "experts": (RoutedExperts, _take_experts),
}


def take_over(model: torch.nn.Module) -> tuple[Counter[str], Counter[str]]:
    """Returns how many layers of each kind are now ours, and how many are left to vLLM."""
    ours: Counter[str] = Counter()
    theirs: Counter[str] = Counter()
    for module in model.modules():
        for kind, (cls, take) in _KINDS.items():
            if isinstance(module, cls):
                (ours if take(module) else theirs)[kind] += 1
    return ours, theirs
