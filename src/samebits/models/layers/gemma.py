"""Gemma 4's feed-forward half of a layer, and the per-layer embeddings that it may read."""

from dataclasses import dataclass

import torch

from samebits.models.layers.context import Context, Ops
from samebits.models.layers.mixture import MixtureSpec, MixtureWeights
from samebits.models.layers.mlp import MlpSpec, MlpWeights
from samebits.models.spec import Projection
from samebits.operands import Norm
from samebits.ops.experts.scaling import scale_routes
from samebits.ops.gate import gelu_gate


@dataclass(frozen=True, eq=False)
class BranchWeights:
    """A mixture that runs beside the MLP. Each has a norm on its result, and then they are added."""

    router_norm: Norm
    experts_norm: Norm
    experts: MixtureWeights
    expert_scales: torch.Tensor
    after_mlp: Norm
    after_experts: Norm


@dataclass(frozen=True, eq=False)
class PerLayerWeights:
    """They add the layer's own embedding of each token to the residual stream, through a gate."""

    gate: Projection
    out: Projection
    out_norm: Norm


@dataclass(frozen=True, eq=False)
class GemmaWeights(MlpWeights):
    scale: torch.Tensor | None = None  # [1], on the whole residual stream
    branch: BranchWeights | None = None
    per_layer: PerLayerWeights | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        routers = self.branch.experts.projections if self.branch else ()
        own = (self.per_layer.gate, self.per_layer.out) if self.per_layer else ()
        return self.gate_up, self.down, *routers, *own


@dataclass(frozen=True)
class GemmaSpec:
    mlp: MlpSpec
    mixture: MixtureSpec | None

    def experts_of(self, weights: GemmaWeights) -> MixtureWeights | None:
        return weights.branch.experts if weights.branch else None

    def activation_bytes(self, hidden: int) -> int:
        routed = self.mixture.activation_bytes(hidden) + 6 * hidden if self.mixture else 0
        return self.mlp.activation_bytes(hidden) + routed

    def forward(
        self, weights: GemmaWeights, hidden: torch.Tensor, norm: Norm | None, context: Context, layer: int
    ) -> torch.Tensor:
        assert weights.out_norm is not None and weights.scale is not None
        gated = context.project(hidden, weights.gate_up, norm=norm, activation=self.mlp.activation)
        result, own = context.project(gated, weights.down), weights.per_layer
        if branch := weights.branch:
            dense = context.normalize_scratch(result, branch.after_mlp)
            result = context.add_normalized(
                dense, self._routed(branch, hidden, context), branch.after_experts
            )
        if own is None:
            return context.add_normalized(hidden, result, weights.out_norm, weights.scale)
        assert context.per_layer_inputs is not None
        hidden = context.add_normalized(hidden, result, weights.out_norm)
        gate = context.project(hidden, own.gate, out_dtype=torch.float32)
        gated = gelu_gate(context.per_layer_inputs[:, layer, None], gate[:, None], context.pdl)
        return context.add_normalized(
            hidden, context.project(gated[:, 0], own.out), own.out_norm, weights.scale
        )

    def _routed(self, weights: BranchWeights, hidden: torch.Tensor, ops: Ops) -> torch.Tensor:
        assert self.mixture is not None
        routes = self.mixture.choose_experts(weights.experts, ops.normalize(hidden, weights.router_norm), ops)
        scaled = scale_routes(routes.weights, routes.ids, weights.expert_scales, ops.pdl, ops.in_place)
        routes = routes._replace(weights=scaled)
        return self.mixture.add_experts(
            weights.experts, None, ops.normalize(hidden, weights.experts_norm), routes, ops
        )


def per_layer_inputs(
    own: torch.Tensor, embedded: torch.Tensor, projection: Projection, norm: Norm, ops: Ops
) -> torch.Tensor:
    """What the layers read, [T, layers, width], from the tokens' embeddings for them and their usual ones."""
    projected = ops.project(embedded, projection).unflatten(1, (-1, len(norm.weight)))
    return (ops.normalize(projected, norm) + own.reshape(projected.shape)) * 0.5**0.5
