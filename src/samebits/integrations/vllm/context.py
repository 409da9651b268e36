"""One of vLLM's decoder layers as the weights and the context of our block.

A part that runs on vLLM's kernels, has a LoRA adapter or ends in a collective is called as vLLM's module.
"""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ColumnParallelLinear

from samebits.integrations.vllm.layers import EXPERT_WEIGHTS, has_our_experts, is_our_linear
from samebits.integrations.vllm.operands import PDL, as_norm, as_projection
from samebits.models.layers.attention import AttentionSpec, AttentionWeights
from samebits.models.layers.block import block
from samebits.models.layers.context import Context
from samebits.models.layers.mixture import MixtureSpec, MixtureWeights
from samebits.models.layers.mlp import MlpSpec, MlpWeights
from samebits.models.spec import FeedForwardSpec, Layer, LayerSpec, Projection
from samebits.operands import Norm, Rope


class ModuleMlpSpec:
    """An MLP or a mixture whose weights are a module of vLLM's, which runs it."""

    mixture: ClassVar[None] = None

    def experts_of(self, weights: Any) -> None:
        return None

    def forward(
        self, weights: Any, hidden: torch.Tensor, norm: Norm | None, context: Context, layer: int
    ) -> torch.Tensor:
        assert norm is not None
        return hidden + weights(context.normalize(hidden, norm))

    def activation_bytes(self, hidden: int) -> int:
        raise NotImplementedError("vLLM measures the memory of its own modules")


def mlp_of(layer: Any) -> Any:
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def linears_of(layer: Any) -> dict[tuple[str, str], Any]:
    """A layer's dense projections, by the fields of `Layer` that lead to each."""
    found = {("mixer", "qkv"): layer.self_attn.qkv_proj, ("mixer", "out"): layer.self_attn.o_proj}
    if hasattr(mlp := mlp_of(layer), "gate_up_proj"):
        found |= {("mlp", "gate_up"): mlp.gate_up_proj, ("mlp", "down"): mlp.down_proj}
    return found


def _is_one_linear(module: Any) -> bool:
    """Whether calling the module is our `linear` on its weight, with no collective."""
    if not is_our_linear(module):
        return False
    return module.tp_size == 1 or (isinstance(module, ColumnParallelLinear) and not module.gather_output)


def is_plain_mixture(mlp: Any) -> bool:
    """Whether our ops can run all of a mixture from its parameters: on one GPU, in 16 bits."""
    return (
        isinstance(mlp.experts, MoERunner)
        and has_our_experts(mlp.experts.routed_experts)
        and mlp.experts.moe_config.tp_size == 1
        and mlp.experts.shared_experts is None
        and _is_one_linear(mlp.gate)
    )


def _projection(module: Any) -> Any:
    return as_projection(module, module.bias) if _is_one_linear(module) else module


def _call(module: Any, x: torch.Tensor) -> torch.Tensor:
    out = module(x)
    return out[0] if isinstance(out, tuple) else out


class LayerContext(Context):
    """Layer number `index` of a model. With `routes`, a mixture's routing and experts are the block's."""

    def __init__(self, layer: Any, index: int, spec: LayerSpec, table: torch.Tensor, routes: bool) -> None:
        super().__init__(PDL)
        assert isinstance(spec.mixer, AttentionSpec)
        self.layer, self.index, self.table = layer, index, table
        attention = layer.self_attn.attn
        # Under tensor parallelism, a GPU has only its share of the heads.
        mixer = replace(spec.mixer, heads=attention.num_heads, kv_heads=attention.num_kv_heads)
        ours = routes if spec.mlp.mixture else _is_one_linear(getattr(mlp_of(layer), "gate_up_proj", None))
        mlp: FeedForwardSpec = spec.mlp if ours else ModuleMlpSpec()
        self.spec = LayerSpec(mixer, mlp)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weights = Layer(
            as_norm(self.layer.input_layernorm),
            self._attention_weights(),
            as_norm(self.layer.post_attention_layernorm),
            self._mlp_weights(),
        )
        return block(self.spec, weights, hidden, self, self.index)

    def rope(self) -> Rope:
        """For the attention backend, which rotates the queries and keys that `attend` hands it."""
        return self.spec.mixer.make_rope(self._attention_weights(), self.table)

    def _attention_weights(self) -> AttentionWeights:
        module = self.layer.self_attn
        q_norm, k_norm = getattr(module, "q_norm", None), getattr(module, "k_norm", None)
        return AttentionWeights(
            _projection(module.qkv_proj),
            _projection(module.o_proj),
            None if q_norm is None else as_norm(q_norm),
            None if k_norm is None else as_norm(k_norm),
        )

    def _mlp_weights(self) -> Any:
        module = mlp_of(self.layer)
        if isinstance(self.spec.mlp, MlpSpec):
            return MlpWeights(_projection(module.gate_up_proj), _projection(module.down_proj))
        if isinstance(self.spec.mlp, MixtureSpec):
            experts = module.experts.routed_experts
            gate_up, down = (as_projection(experts, name=name) for name in EXPERT_WEIGHTS)
            return MixtureWeights(_projection(module.gate), gate_up, down)
        return module

    def project(self, x: torch.Tensor, projection: Any, **fused: Any) -> torch.Tensor:
        if isinstance(projection, Projection):
            return super().project(x, projection, **fused)
        # Only the QKV projection can be a module here, and these families fuse only a norm into it.
        return _call(projection, self.normalize(x, fused["norm"]))

    def add_projection(self, hidden: torch.Tensor, x: torch.Tensor, projection: Any) -> torch.Tensor:
        if isinstance(projection, Projection):
            return super().add_projection(hidden, x, projection)
        return hidden + _call(projection, x)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """vLLM's attention layer has the scale, the window and the cache, and ends a piecewise graph."""
        return self.layer.self_attn.attn(q, k, v).view(q.shape)
