"""The mixture of experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from samebits.models.layers.context import Context, Ops
from samebits.models.layers.mlp import MlpWeights, add_mlp
from samebits.models.spec import Projection
from samebits.operands import Norm
from samebits.ops.experts.op import experts
from samebits.ops.experts.routing import route
from samebits.ops.gate import sigmoid_gate


class Routes(NamedTuple):
    logits: torch.Tensor  # float32 [T, experts]. With a shared gate, all three have one more column.
    weights: torch.Tensor  # [T, active]
    ids: torch.Tensor  # [T, active]


@dataclass(frozen=True, eq=False)
class MixtureWeights:
    router: Projection
    gate_up: Projection
    down: Projection
    shared: int = 0  # how many of the last experts are shared, so that the router does not score them
    choice_bias: torch.Tensor | None = None
    shared_mlp: MlpWeights | None = None  # the shared experts, if they are not stored like the routed ones

    @property
    def projections(self) -> tuple[Projection, ...]:
        """Those that every token goes through as a plain `linear`."""
        return self.router, *(self.shared_mlp.projections if self.shared_mlp else ())


@dataclass(frozen=True)
class MixtureSpec:
    """The fields from `activation` to `weigh` are keywords of `route` and `experts`."""

    experts: int
    active: int  # how many of them a token is routed to
    width: int
    activation: str = "swiglu"
    shared: int = 0  # further experts, which every token goes through
    score: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    keep_groups: int = 1
    scale: float = 1.0
    weigh: str = "output"
    bias: bool = False  # in the router and the experts
    choice_bias: bool = False  # added to the scores to choose experts, but not to weigh them
    shared_gate: bool = False  # the router has a further row, whose sigmoid weighs the one shared expert

    @property
    def mixture(self) -> "MixtureSpec":
        return self

    def experts_of(self, weights: MixtureWeights) -> MixtureWeights:
        return weights

    def activation_bytes(self, hidden: int) -> int:
        # Each visit to an expert has its gated row and a float32 output.
        visit = 3 * self.width + 4 * hidden + 32
        return hidden + 4 * self.experts + (self.active + self.shared) * visit

    def forward(
        self, weights: MixtureWeights, hidden: torch.Tensor, norm: Norm | None, context: Context, layer: int
    ) -> torch.Tensor:
        assert norm is not None
        x = context.normalize(hidden, norm)
        routes, apart = self.choose_experts(weights, x, context), weights.shared_mlp
        if apart is None:
            return self.add_experts(weights, hidden, x, routes, context)
        chosen = Routes(routes.logits, routes.weights[:, : self.active], routes.ids[:, : self.active])
        hidden = self.add_experts(weights, hidden, x, chosen, context)
        if not self.shared_gate:
            return add_mlp(hidden, x, None, apart, self.activation, context)
        middle = context.project(x, apart.gate_up, activation=self.activation)[:, None]
        weighed = sigmoid_gate(middle, routes.logits[:, None, -1:].expand_as(middle), context.pdl)
        return context.add_projection(hidden, weighed[:, 0], apart.down)

    def choose_experts(self, weights: MixtureWeights, x: torch.Tensor, ops: Ops) -> Routes:
        return self.route(weights.router, weights.choice_bias, x, ops)

    def route(
        self, router: Projection, choice_bias: torch.Tensor | None, x: torch.Tensor, ops: Ops
    ) -> Routes:
        logits = ops.project(x, router, out_dtype=torch.float32)
        chosen = route(
            logits,
            self.active,
            score=self.score,
            renormalize=self.renormalize,
            bias=choice_bias,
            groups=self.groups,
            keep_groups=self.keep_groups,
            scale=self.scale,
            shared_gate=self.shared_gate,
            pdl=ops.pdl,
        )
        return Routes(logits, *chosen)

    def add_experts(
        self, weights: MixtureWeights, hidden: torch.Tensor | None, x: torch.Tensor, routes: Routes, ops: Ops
    ) -> torch.Tensor:
        gate_up, down = weights.gate_up, weights.down
        assert gate_up.x_scale is None or isinstance(gate_up.x_scale, str)
        return experts(
            x,
            gate_up.weight,
            down.weight,
            routes.weights,
            routes.ids,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            activation=self.activation,
            shared=0 if self.shared_gate else weights.shared,
            weigh=self.weigh,
            x_scale=gate_up.x_scale,
            residual=hidden,
            out=hidden if ops.in_place else None,
            pdl=ops.pdl,
        )
